"""Finds the arithmetic that must round exactly as PyTorch's does."""

from costmodel.graphs.graph import Buffer, Graph, LibraryNode
from costmodel.graphs.routines.pointwise import POINTWISE


def truncated_buffers(graph: Graph) -> set[Buffer]:
    """The results of the pointwise calls that lead up to a cast to integers, which are left to routines.

    A formula's logarithm or fused multiply-add may differ in the last place. Just below a whole number that changes
    the integer, such as the bucket of a relative position in T5.
    """
    found: set[Buffer] = set()
    for node in reversed(graph.nodes):
        if not isinstance(node, LibraryNode) or not node.writes:
            continue
        result = node.writes[0]
        truncates = node.label == "_to_copy" and not result.dtype.is_floating_point
        if truncates or (result in found and node.label in POINTWISE):
            found.update(buffer for buffer in node.reads if buffer.dtype.is_floating_point)
        if node.label not in POINTWISE:
            found.discard(result)
    return found
