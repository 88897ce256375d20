"""Places buffers in one arena, so that those never alive together share memory and stay in cache."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from costmodel.graphs.graph import Buffer, KernelNode, LibraryNode, Node
from costmodel.graphs.library_layouts import takes_spaced_rows
from costmodel.graphs.passes.layouts import reordered

ALIGNMENT_BYTES = 1024


def arena_offsets(nodes: Sequence[Node], returned: Collection[Buffer]) -> tuple[dict[Buffer, int], int]:
    """The offset in bytes of each kernel output that can lie in the arena, and the arena's size."""
    last_reader = {buffer: position for position, node in enumerate(nodes) for buffer in node.reads}
    escaping = {*returned, *(buffer for node in nodes if _needs_own_storage(node) for buffer in node.reads)}
    offsets: dict[Buffer, int] = {}
    alive: list[Buffer] = []
    for position, node in enumerate(nodes):
        alive = [buffer for buffer in alive if last_reader[buffer] >= position]
        if isinstance(node, KernelNode) and node.output in last_reader and node.output not in escaping:
            offsets[node.output] = _first_gap(node.output.size_bytes, alive, offsets)
            alive.append(node.output)
    return offsets, max((offset + buffer.size_bytes for buffer, offset in offsets.items()), default=0)


def _needs_own_storage(node: Node) -> bool:
    """Whether a node may address an argument's storage, hold on to it, or hand it on as its result."""
    return isinstance(node, LibraryNode) and (node.function is reordered or not takes_spaced_rows(node))


def _first_gap(size_bytes: int, alive: Iterable[Buffer], offsets: Mapping[Buffer, int]) -> int:
    start = 0
    for buffer in sorted(alive, key=offsets.__getitem__):
        if start + size_bytes <= offsets[buffer]:
            break
        start = offsets[buffer] + math.ceil(buffer.size_bytes / ALIGNMENT_BYTES) * ALIGNMENT_BYTES
    return start
