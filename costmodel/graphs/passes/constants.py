"""Passes that compute something once."""

from typing import Any

from costmodel.graphs.graph import Graph, KernelNode, Node
from costmodel.tasks.printer import canonical


def fold_constants(graph: Graph) -> None:
    """What depends on weights alone runs when they change, and not at each call."""
    graph.fold(*(buffer for node in graph.nodes for buffer in node.writes if buffer.static))


def share_subexpressions(graph: Graph) -> None:
    first: dict[Any, Node] = {}
    returned = graph.returned  # two outputs must not become one tensor
    for at in range(len(graph.nodes)):
        node = graph.nodes[at]
        if returned.isdisjoint(node.writes) and (twin := first.setdefault(meaning(graph, node), node)) is not node:
            for old, new in zip(node.writes, twin.writes, strict=True):
                graph.redirect(old, new)
                graph.fold(*[new] * (old in graph.folded))


def meaning(graph: Graph, node: Node) -> Any:
    """Equal for nodes that write the same bytes."""
    written = tuple((buffer.shape, graph.orders.get(buffer)) for buffer in node.writes)
    if isinstance(node, KernelNode):
        formula, inputs = graph.formula(node)
        return canonical(formula), tuple(inputs), written
    named = node.with_views(lambda view: (view.buffer.name, *view.indices, *view.subscripts))
    return (node.function, repr((named.arguments, named.keywords)), written) if node.pure else node
