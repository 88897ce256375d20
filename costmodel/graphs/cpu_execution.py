"""Runs a built graph on the CPU. Each stretch of nodes between two calls into PyTorch is one call into C."""

import ctypes
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from collectors.builder import Binary, Builder
from collectors.program import Source
from costmodel.graphs.built import BuiltGraph, Version
from costmodel.graphs.call_table import CallTable
from costmodel.graphs.graph import Buffer, LibraryNode, Node, View
from costmodel.graphs.host_memory import HostArena
from costmodel.graphs.memory import ArenaSlots
from costmodel.graphs.observing import current_observer
from costmodel.graphs.outputs import Outputs
from costmodel.graphs.preparation import Binding, Bindings, Preparation
from costmodel.graphs.routines.interface import FAULT
from costmodel.graphs.steps import Step, Values, getter, last_reads, library_call, library_step
from costmodel.kernels.family import device_code
from costmodel.tasks.symbols import Point

MAX_TABLES = 64  # for different choices of versions


@dataclass(frozen=True)
class Stretch:
    """Nodes of ours that follow one another, or else one call into PyTorch."""

    nodes: Sequence[Node]
    allocated: Sequence[Buffer]  # the results that have tensors of their own
    dead: Sequence[Buffer]
    library: Step | None


class CpuExecution:
    """Call it with the traced function's arguments, to get its flattened outputs. Calls may overlap.

    If the graph has symbols, `at` gives the function for other sizes than their hints.
    """

    def __init__(self, built: BuiltGraph) -> None:
        self.built = built
        graph = built.graph
        self.ours: set[Node] = {*built.kernels, *built.routines}
        self.slots = ArenaSlots(graph, self.ours)
        self.positions = {buffer: position for position, buffer in graph.inputs.items()}
        own = {node.writes[0] for node in self.ours} - self.slots.slot_of.keys() - self.positions.keys()
        whole_results = [view for view in graph.results if isinstance(view, View) and view.is_whole]
        # An output is allocated in its final form, unless another output is the same view.
        ready = {view.buffer: view for view in whole_results if view.buffer in own and graph.results.count(view) == 1}
        self.forms = {
            buffer: (ready[buffer].shape, graph.strides(ready[buffer])[0]) if buffer in ready else ([buffer.size], [1])
            for buffer in own
        }
        self.outputs = Outputs(graph, set(ready.values()))
        self.stretches = self._stretches(joined=True)
        self._tasks = list(dict.fromkeys(kernel.programs for kernel in built.kernels.values()))
        self._tables: dict[tuple[Version, ...], LoadedTable] = {}
        self._preparation = Preparation(built)
        self._bindings: Bindings = OrderedDict()
        self._lock = threading.Lock()

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        return self.at_hints(arguments)

    def at(self, point: Point) -> "ShapedExecution":
        with self._lock:
            versions = {programs: programs.nearest(point) for programs in self._tasks}
            if None in versions.values():
                versions = {key: found or self.built.add_version(key, point) for key, found in versions.items()}
                self._preparation = Preparation(self.built)
                self._bindings.clear()
            chosen = {programs: version for programs, version in versions.items() if version}
            key = tuple(chosen.values())
            if key not in self._tables:
                if len(self._tables) >= MAX_TABLES:
                    del self._tables[next(iter(self._tables))]
                self._tables[key] = LoadedTable(CallTable(self.built, self.slots, chosen), self)
            return ShapedExecution(self, self._tables[key], point)

    def binding(self, arguments: Sequence[Any]) -> Binding:
        with self._lock:
            return self._preparation.binding(self._bindings, arguments)

    @cached_property
    def single_nodes(self) -> list[Stretch]:
        return self._stretches(joined=False)

    @cached_property
    def at_hints(self) -> "ShapedExecution":
        return self.at(self.built.graph.hints)

    def _stretches(self, joined: bool) -> list[Stretch]:
        graph = self.built.graph
        nodes = graph.call_nodes
        dead_after = dict(zip(nodes, last_reads(nodes, graph.returned), strict=True))
        stretches = []
        for _, group in itertools.groupby(nodes, key=lambda node: (joined and node in self.ours) or node):
            members = list(group)
            first = members[0]
            dead = [buffer for node in members for buffer in dead_after[node]]
            if isinstance(first, LibraryNode) and first not in self.ours:
                stretches.append(Stretch(members, (), (), library_step(graph, first, dead)))
            else:
                allocated = [node.writes[0] for node in members if node.writes[0] in self.forms]
                stretches.append(Stretch(members, allocated, [b for b in dead if b not in self.slots.slot_of], None))
        return stretches


class LoadedTable:
    """A table with its binaries loaded, and its tensors sorted by where their addresses come from."""

    def __init__(self, table: CallTable, execution: CpuExecution) -> None:
        self.table = table
        self.words_address = table.words.ctypes.data
        self.entries = np.zeros(len(table.places), np.int64)
        for key, place in table.places.items():
            if isinstance(key, Binary):
                self.entries[place] = ctypes.cast(_entry(key.path, key.entry), ctypes.c_void_p).value or 0
        places = table.tensor_places()
        graph = execution.built.graph
        positions = {buffer: position for buffer, position in execution.positions.items() if buffer in places}
        self._weight_places = {positions[b]: places[b] for b in positions if positions[b] in graph.weights.positions}
        inputs = [buffer for buffer, position in positions.items() if position not in self._weight_places]
        constants = [buffer for buffer in graph.constants if buffer in places]
        self.argument_positions = [positions[buffer] for buffer in inputs]
        self.constants = [graph.constants[buffer] for buffer in constants]
        given = [*inputs, *constants]
        self.given_places = np.array([places[buffer] for buffer in given], np.int64)
        self._prepared: WeakKeyDictionary[Binding, np.ndarray] = WeakKeyDictionary()

    def prepared_addresses(self, binding: Binding) -> np.ndarray:
        """For each place, the address of its weight or of its folded or packed tensor, and else 0."""
        addresses = self._prepared.get(binding)
        if addresses is None:
            tensors = map(binding.values.get, self.table.places)
            addresses = np.array([0 if tensor is None else tensor.data_ptr() for tensor in tensors], np.int64)
            for position, place in self._weight_places.items():
                addresses[place] = binding.addresses[position]
            self._prepared[binding] = addresses
        return addresses


class ShapedExecution:
    """A graph at one shape. It holds no tensor."""

    def __init__(self, execution: CpuExecution, loaded: LoadedTable, point: Point) -> None:
        self.execution = execution
        self.loaded = loaded
        self.point = point
        self.layout = loaded.table.layout(point)
        constants = loaded.table.in_constants * self.layout.constants.ctypes.data
        self.addresses = loaded.entries + self.layout.offsets + constants
        self.forms = {
            buffer: (list(map(point, shape)), list(map(point, strides)))
            for buffer, (shape, strides) in execution.forms.items()
        }

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        execution = self.execution
        with HostArena(self.layout.arena_bytes) as arena:
            call = Call(self, arguments, execution.binding(arguments), arena)
            if observer := current_observer():
                for stretch in execution.single_nodes:
                    with observer(stretch.nodes[0]):
                        call.run(stretch)
            else:
                for stretch in execution.stretches:
                    call.run(stretch)
            execution.outputs.unshare(call)
            return execution.outputs(call, arguments)


class Call(Values):
    """The tensors of one call. Most buffers are only ever addresses, so a tensor is made when it is asked for."""

    def __init__(
        self, shaped: ShapedExecution, arguments: Sequence[Any], binding: Binding, arena: torch.Tensor
    ) -> None:
        self.point = shaped.point
        self._shaped = shaped
        self._arguments = arguments
        self._binding = binding
        self._arena = arena
        self._fault = ctypes.c_int()
        loaded = shaped.loaded
        self._table = loaded.table
        given = [*[arguments[position] for position in loaded.argument_positions], *loaded.constants]
        self._addresses = (
            shaped.addresses + loaded.prepared_addresses(binding) + self._table.in_arena * arena.data_ptr()
        )
        self._addresses[loaded.given_places] = list(map(torch.Tensor.data_ptr, given))
        self._addresses[self._table.places[FAULT]] = ctypes.addressof(self._fault)

    def __missing__(self, buffer: Any) -> torch.Tensor:
        execution = self._shaped.execution
        if buffer in execution.slots.slot_of:
            return execution.slots.tensor(buffer, self._arena, self._shaped.layout.slot_starts, self.point)
        if buffer in execution.positions:
            return self._arguments[execution.positions[buffer]]
        if buffer in self._binding.values:
            return self._binding.values[buffer]
        return execution.built.graph.constants[buffer]

    def run(self, stretch: Stretch) -> None:
        if stretch.library:
            with torch.no_grad(), torch._C._DisableAutocast():
                stretch.library(self)
            self._note_addresses(stretch.nodes[0].writes)
            return
        for buffer in stretch.allocated:
            self[buffer] = torch.empty_strided(*self._shaped.forms[buffer], dtype=buffer.dtype, device=buffer.device)
        self._note_addresses(stretch.allocated)
        spans = self._table.spans
        start, _ = spans[stretch.nodes[0]]
        _, end = spans[stretch.nodes[-1]]
        while start < end:
            start = _run_steps()(
                self._shaped.loaded.words_address, start, end, self._addresses.ctypes.data, self._fault
            )
            if self._fault.value:
                self._fault.value = 0
                self._run_in_pytorch(next(node for node in stretch.nodes if spans[node][1] == start))
        for buffer in stretch.dead:
            self.pop(buffer, None)

    def _note_addresses(self, buffers: Sequence[Hashable]) -> None:
        places = self._table.places
        for buffer in buffers:
            if buffer in places:
                self._addresses[places[buffer]] = self[buffer].data_ptr()

    def _run_in_pytorch(self, node: Node) -> None:
        """After a routine has found a fault, so that the error is PyTorch's own."""
        assert isinstance(node, LibraryNode)
        graph = self._shaped.execution.built.graph
        with torch.inference_mode(), torch._C._DisableAutocast():  # the arena may have been made in inference mode
            getter(graph, node.results[0])(self).copy_(library_call(graph, node)(self)[0])


@cache
def _entry(path: str, name: str) -> Any:
    return ctypes.CDLL(path)[name]


@cache
def _run_steps() -> Callable[..., int]:
    binary = Builder().require(Source("c", device_code("cpu/call_table.c"), entry="run_steps"))
    function = _entry(binary.path, binary.entry)
    function.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int)]
    function.restype = ctypes.c_long
    return function
