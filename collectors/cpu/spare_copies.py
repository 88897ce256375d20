"""Copies of what a program prepares once, such as packed weights, so that no cold launch finds them in its cache."""

from collections.abc import Mapping

import numpy as np

from collectors.cpu.memory import ALIGNMENT, GuardedMemory
from collectors.program import Scratch


class SpareCopies:
    """Launches take turns on the originals and on as many copies as fit in `size_bytes`.

    That size overflows the cores' private caches, so whatever is too large to be copied evicts itself.
    """

    def __init__(self, size_bytes: int) -> None:
        self._memory = GuardedMemory(size_bytes)
        self._places: list[tuple[GuardedMemory, int]] = []  # each copy's original, and its offset

    def lay_out(self, originals: Mapping[Scratch, GuardedMemory], launches: int) -> list[dict[Scratch, int]]:
        """For each launch, the addresses that stand in for the originals'."""
        turns: list[dict[Scratch, int]] = [{}]
        self._places = []
        lengths = {need: -(-need.size_bytes // ALIGNMENT) * ALIGNMENT for need in originals}
        offset = 0
        while len(turns) < launches and offset + sum(lengths.values()) <= self._memory.bytes.size:
            turns.append({})
            for need, original in originals.items():
                turns[-1][need] = self._memory.address + offset
                self._places.append((original, offset))
                offset += lengths[need]
        return [turns[launch % len(turns)] for launch in range(launches)]

    def fill(self) -> None:
        for original, offset in self._places:
            np.copyto(self._memory.bytes[offset : offset + original.bytes.size], original.bytes)
