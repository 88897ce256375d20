"""A CPU graph's kernels and routines as one table, which call_table.c runs with no Python between them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from collectors.builder import Executable
from collectors.program import Argument, Pointer, Scratch, Value
from costmodel.graphs.built import BuiltGraph, TaskVersions, Version, operand_keys
from costmodel.graphs.graph import Buffer, KernelNode, Node
from costmodel.graphs.memory import ALIGNMENT_BYTES, ArenaSlots
from costmodel.graphs.routines.interface import FAULT
from costmodel.kernels.codegen.frame import SymbolicSizes
from costmodel.kernels.plan import round_up
from costmodel.tasks.symbols import Point, is_symbolic

WORD_BYTES = 8


@dataclass(frozen=True)
class ScratchPlace:
    """A program's scratch starts where the arena's slots end, so all programs use the same memory."""

    earlier: tuple[int, ...]  # the sizes in bytes of what its program keeps before it
    size_bytes: int


@dataclass(frozen=True)
class Layout:
    """Where a table's places lie at one shape."""

    offsets: np.ndarray  # in bytes, of each place within the arena or within `constants`; 0 for the others
    constants: np.ndarray  # the words of all arguments that are passed by value
    slot_starts: list[int]
    arena_bytes: int


class CallTable:
    """The steps of a graph's own nodes, given a version of each task. It serves every shape that those do.

    Each address that a step needs has a numbered place. Its key is a `Binary`, a `Value`, a `ScratchPlace`, `FAULT`,
    or else a tensor's key in `Values`.
    """

    def __init__(self, built: BuiltGraph, slots: ArenaSlots, versions: Mapping[TaskVersions, Version]) -> None:
        self.places: dict[Hashable, int] = {FAULT: 0}
        self.spans: dict[Node, tuple[int, int]] = {}  # of each node's steps, in `words`
        self._slots = slots
        words: list[int] = []
        for node in built.graph.call_nodes:
            start = len(words)
            if isinstance(node, KernelNode):
                kernel = built.kernels[node]
                version = versions[kernel.programs]
                words += self._steps(version.computing, operand_keys(node, kernel, version))
            elif routine := built.routines.get(node):
                words += self._steps(routine.program, routine.buffers)
            self.spans[node] = start, len(words)
        self.words = np.array(words, np.int64)

        slot_at = {self.places[buffer]: slot for buffer, slot in slots.slot_of.items() if buffer in self.places}
        self._arena_indices = np.array(list(slot_at), np.int64)
        self._arena_slots = np.array(list(slot_at.values()), np.int64)
        self._scratch = [(place, key) for key, place in self.places.items() if isinstance(key, ScratchPlace)]
        self.in_arena = self._mask([*slot_at, *(place for place, _ in self._scratch)])
        self.in_constants = self._mask([place for key, place in self.places.items() if isinstance(key, Value)])
        self._lay_out_constants()

    def layout(self, point: Point) -> Layout:
        offsets = self._constant_offsets.copy()
        *slot_starts, slots_bytes = self._slots.starts(point)
        offsets[self._arena_indices] = np.array(slot_starts, np.int64)[self._arena_slots]
        arena_bytes = slots_bytes
        for place, scratch in self._scratch:
            start = slots_bytes + sum(round_up(point(size), ALIGNMENT_BYTES) for size in scratch.earlier)
            offsets[place] = start
            arena_bytes = max(arena_bytes, start + point(scratch.size_bytes))
        constants = self._constants
        if self._symbolic_sizes:
            constants = constants.copy()
            sizes = np.array(list(map(point, self._symbolic_sizes)), np.int64)
            constants[self._symbolic_words] = sizes[self._symbolic_choices]
        # A kernel may read a vector past the end of its scratch.
        return Layout(offsets, constants, slot_starts, arena_bytes + ALIGNMENT_BYTES)

    def tensor_places(self) -> dict[Hashable, int]:
        """The places of the tensors that lie outside the arena."""
        return {
            key: place
            for key, place in self.places.items()
            if isinstance(key, Buffer | tuple) and key not in self._slots.slot_of
        }

    def _steps(self, program: Executable, operands: Sequence[Hashable]) -> list[int]:
        scratch = [need for need in program.scratch if need != FAULT]
        sizes = tuple(need.size_bytes for need in scratch)

        def key(argument: Argument) -> Hashable:
            if isinstance(argument, Pointer):
                return operands[argument.buffer]
            if isinstance(argument, Scratch) and argument != FAULT:
                return ScratchPlace(sizes[: scratch.index(argument)], argument.size_bytes)
            return argument

        words = []
        for binary, launch in program.steps:
            keys = [binary, *map(key, launch.arguments)]
            entry, *arguments = (self.places.setdefault(part, len(self.places)) for part in keys)
            words += [entry, len(arguments), *arguments]
        return words

    def _mask(self, places: Sequence[int]) -> np.ndarray:
        mask = np.zeros(len(self.places), np.int64)
        mask[list(places)] = 1
        return mask

    def _lay_out_constants(self) -> None:
        raw = bytearray()
        self._constant_offsets = np.zeros(len(self.places), np.int64)
        self._symbolic_sizes: dict[int, int] = {}  # each distinct one, and its number
        words = []
        choices = []
        for key, place in self.places.items():
            if not isinstance(key, Value):
                continue
            self._constant_offsets[place] = len(raw)
            for word, size in enumerate(key.sizes if isinstance(key, SymbolicSizes) else (), len(raw) // WORD_BYTES):
                if is_symbolic(size):
                    words.append(word)
                    choices.append(self._symbolic_sizes.setdefault(size, len(self._symbolic_sizes)))
            raw += key.raw.ljust(round_up(len(key.raw), WORD_BYTES), b"\0")
        self._constants = np.frombuffer(raw, np.int64)
        self._symbolic_words = np.array(words, np.int64)
        self._symbolic_choices = np.array(choices, np.int64)
