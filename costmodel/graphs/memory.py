"""Places buffers in one arena, so that those never alive together share memory and stay in cache."""

import itertools
from collections.abc import Collection, Sequence

import torch

from costmodel.graphs.graph import Buffer, Graph, LibraryNode, Node
from costmodel.graphs.library_layouts import takes_spaced_rows
from costmodel.graphs.passes.layouts import reordered
from costmodel.kernels.plan import round_up
from costmodel.tasks.symbols import Point, hint

ALIGNMENT_BYTES = 1024


class ArenaSlots:
    """Gives each result of our own nodes a slot, unless it outlives the call. A slot's size follows from the shapes."""

    def __init__(self, graph: Graph, ours: Collection[Node]) -> None:
        self.slot_of: dict[Buffer, int] = {}
        self._sizes: list[set[int]] = []  # in bytes, of the buffers that take turns in each slot
        nodes = graph.call_nodes
        last_reader = {buffer: position for position, node in enumerate(nodes) for buffer in node.reads}
        escaping = graph.returned | set(graph.inputs.values())
        escaping.update(buffer for node in nodes if node not in ours and _needs_storage(node) for buffer in node.reads)
        free_from: list[int] = []  # of each slot: the first node that may write to it again
        for position, node in enumerate(nodes):
            if node not in ours or (buffer := node.writes[0]) in escaping:
                continue
            slot = self._best_slot(buffer, [slot for slot, first in enumerate(free_from) if first <= position])
            if slot == len(free_from):
                free_from.append(0)
                self._sizes.append(set())
            self.slot_of[buffer] = slot
            self._sizes[slot].add(buffer.size_bytes)
            free_from[slot] = last_reader.get(buffer, position) + 1

    def starts(self, point: Point) -> list[int]:
        """The offset in bytes of each slot, and then the arena's size."""
        sizes = (round_up(max(map(point, sizes)), ALIGNMENT_BYTES) for sizes in self._sizes)
        return list(itertools.accumulate(sizes, initial=0))

    def tensor(self, buffer: Buffer, arena: torch.Tensor, starts: Sequence[int], point: Point) -> torch.Tensor:
        start = starts[self.slot_of[buffer]]
        return arena[start : start + point(buffer.size_bytes)].view(buffer.dtype)

    def _best_slot(self, buffer: Buffer, free: Sequence[int]) -> int:
        """The free slot that must grow least and then wastes least, or else a new one."""

        def misfit(slot: int) -> tuple[int, int]:
            spare_bytes = max(map(hint, self._sizes[slot])) - hint(buffer.size_bytes)
            return max(0, -spare_bytes), spare_bytes

        return min(free, key=misfit, default=len(self._sizes))


def _needs_storage(node: Node) -> bool:
    """Whether a node may address an argument's storage, hold on to it, or hand it on as its result."""
    return isinstance(node, LibraryNode) and (node.function is reordered or not takes_spaced_rows(node))
