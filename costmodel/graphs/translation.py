"""Replaces the library calls that we cover with kernel nodes."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from typing import Any

from costmodel.graphs.graph import Buffer, Graph, LibraryNode, Node, View
from costmodel.graphs.node_builder import NodeBuilder, NotCovered
from costmodel.graphs.operators import OPERATORS
from costmodel.graphs.padding import with_padding_absorbed
from costmodel.tasks.limits import MAX_AXES

_signature = cache(inspect.signature)


def call_key(node: LibraryNode) -> str:
    """A text that is equal for calls that differ only in their data."""

    def described(view: View) -> Any:
        return view.shape, [view.offset.factor(index) for index in view.indices], view.buffer.dtype

    call = node.with_views(described)
    return repr((node.function, call.arguments, call.keywords))


def accepts(function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """False for a call with an option that our version of an operator lacks, such as a rounding mode."""
    try:
        _signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def translate(graph: Graph, covers: Callable[[Buffer], bool], library: Collection[str] = ()) -> Graph:
    """Rewrites a traced graph in place, and returns it.

    Args:
        covers: whether our kernels can write a buffer, given its device and dtype.
        library: the `call_key` of each call that must stay with PyTorch.
    """
    used = graph.returned | graph.readers().keys()
    writers = graph.writers()
    nodes: list[Node] = []
    outputs = {}  # each kernel's, by the buffer that PyTorch wrote
    for node in graph.nodes:
        assert isinstance(node, LibraryNode)
        result = _kernel_result(node, used)
        if result is None or not covers(result.buffer) or (library and call_key(node) in library):
            nodes.append(node)
            continue
        try:
            nodes += _lowered(node, with_padding_absorbed(node, writers), result)
            outputs[result.buffer] = nodes[-1].writes[0]
        except NotCovered:
            nodes.append(node)
    graph.nodes = nodes
    for traced, output in outputs.items():
        if output is not traced:  # see `NodeBuilder.split`
            graph.redirect(traced, output, partial(_same_offsets, output))
    graph.drop_unused()
    return graph


def _kernel_result(node: LibraryNode, used: Collection[Buffer]) -> View | None:
    """The one tensor that a kernel would write for this call, or None if no kernel can stand in for it."""
    if node.label not in OPERATORS or not node.pure:
        return None
    result, *others = node.results
    if result is None or any(other and other.buffer in used for other in others):
        return None
    if result.buffer.static:  # work on weights alone runs once, so it is not worth a kernel
        return None
    if not result.is_whole or not result.size or len(result.shape) > MAX_AXES:
        return None
    return result


def _lowered(origin: LibraryNode, node: LibraryNode, result: View) -> list[Node]:
    kind, lowering = OPERATORS[node.label]
    builder = NodeBuilder(result)
    if kind in ("elementwise", "softmax"):
        builder.operands = tuple(node.views)
    if not accepts(lowering, (builder, *node.arguments), node.keywords):
        raise NotCovered
    value = lowering(builder, *node.arguments, **node.keywords)
    return [*builder.prologue, builder.node(value, kind, [origin])]


def _same_offsets(buffer: Buffer, view: View) -> View:
    return View.from_offset(buffer, view.indices, view.offset)
