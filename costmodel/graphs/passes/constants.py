"""Passes that compute something once."""

from collections.abc import Hashable

from costmodel.graphs.graph import Graph, KernelNode, Node
from costmodel.tasks.printer import canonical


def fold_constants(graph: Graph) -> None:
    """Runs what depends on frozen weights alone when they change, and not at each call."""
    graph.fold(*(buffer for node in graph.nodes for buffer in node.writes if buffer.static))


def share_subexpressions(graph: Graph) -> None:
    """Makes the readers of a node read an earlier node that computes the same."""
    first: dict[Hashable, Node] = {}
    returned = graph.returned
    for position in range(len(graph.nodes)):
        node = graph.nodes[position]  # redirecting replaces the later nodes
        if not returned.isdisjoint(node.writes):  # two outputs must not become one tensor
            continue
        twin = first.setdefault(_computation(graph, node), node)
        if twin is node:
            continue
        for old, new in zip(node.writes, twin.writes, strict=True):
            graph.redirect(old, new)
            if old in graph.folded:
                graph.fold(new)


def _computation(graph: Graph, node: Node) -> Hashable:
    """A key that is equal for nodes that write the same bytes."""
    layouts = tuple((buffer.shape, graph.orders.get(buffer)) for buffer in node.writes)
    if isinstance(node, KernelNode):
        formula, inputs = graph.formula(node)
        return canonical(formula), tuple(inputs), layouts
    if not node.pure:
        return node
    call = node.with_views(lambda view: (view.buffer.name, *view.indices, *view.subscripts))
    written_at = tuple(view and view.subscripts for view in node.results)  # a routine may write in any layout
    return node.function, repr((call.arguments, call.keywords)), layouts, written_at
