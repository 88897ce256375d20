"""Finds the routine for a call into PyTorch."""

from collections.abc import Collection, Mapping

from collectors.device import Device
from costmodel.graphs.graph import Buffer, Graph, LibraryNode, View
from costmodel.graphs.node_builder import NotCovered
from costmodel.graphs.routines.attention import attention_call
from costmodel.graphs.routines.copies import COPIES
from costmodel.graphs.routines.indexing import INDEXING
from costmodel.graphs.routines.interface import RoutineCall, Strided, Writer
from costmodel.graphs.routines.loops import loop_writer
from costmodel.graphs.routines.pointwise import POINTWISE
from costmodel.graphs.routines.scans import SCANS
from costmodel.graphs.translation import accepts

# By ATen's name.
WRITERS: Mapping[str, Writer] = {
    **{name: loop_writer(loops_of) for name, loops_of in (POINTWISE | COPIES | INDEXING | SCANS).items()},
    "fused_attention": attention_call,  # attention_calls.py puts it in the place of ATen's
}
# Their result is their first argument with some values changed. If the two lie at one address with the same strides,
# only those values are written, and none after a fault. No other argument may then share that memory.
UPDATES = frozenset({"copy", "index_copy", "index_put", "scatter", "select_scatter", "slice_scatter"})


def routine_calls(graph: Graph, device: Device) -> dict[LibraryNode, RoutineCall]:
    """The routine of each node that has one. Folded nodes run only once, so they need none."""
    if device.kind != "cpu":
        return {}
    used = graph.returned | graph.readers().keys()
    calls = {}
    for node in graph.nodes:
        if isinstance(node, LibraryNode) and not graph.is_folded(node) and _may_have_routine(node, used):
            try:
                calls[node] = _routine_call(graph, node, device)
            except NotCovered:
                continue
    return calls


def _may_have_routine(node: LibraryNode, used: Collection[Buffer]) -> bool:
    if node.label not in WRITERS or not node.pure or not node.results or node.results[0] is None:
        return False
    if any(other and other.buffer in used for other in node.results[1:]):
        return False
    return all(buffer.device.type == "cpu" for buffer in (*node.reads, *node.writes))


def _routine_call(graph: Graph, node: LibraryNode, device: Device) -> RoutineCall:
    def strided(view: View) -> Strided:
        strides, offset = graph.strides(view)
        return Strided(view.buffer, view.shape, tuple(strides), offset)

    result = node.results[0]
    assert result is not None
    call = node.with_views(strided)
    arguments = (device, strided(result), *call.arguments)
    if not accepts(WRITERS[node.label], arguments, call.keywords):
        raise NotCovered
    return WRITERS[node.label](*arguments, **call.keywords)
