"""Runs a graph whose kernels are built."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from collectors.builder import Executable
from collectors.device import Target
from collectors.targets import find_targets
from costmodel.graphs.graph import Buffer, Graph, KernelNode, LibraryNode, Node, SameTensor, View
from costmodel.graphs.launching import Workspace
from costmodel.graphs.memory import arena_offsets
from costmodel.graphs.routines.interface import FAULT
from costmodel.graphs.steps import Step, Values, checked_step, flat, kernel_step, last_reads, library_step, viewer
from costmodel.graphs.streams import current_stream, is_capturing
from costmodel.graphs.weight_watch import ContentWatch, VersionWatch, WeightWatch
from costmodel.kernels.frozen_steps import split
from costmodel.programs import catalog
from costmodel.tasks.operators import Operator

MAX_BINDINGS = 128  # one graph serves every layer of a network that breaks between its layers
GPU_ALIGNMENT_BYTES = 16  # of a GPU's wide loads


@dataclass(frozen=True)
class Built:
    """A kernel node's task, the buffer of each of the task's inputs, and its built program."""

    task: Operator
    inputs: list[Buffer]
    program: Executable


@dataclass(frozen=True)
class BuiltRoutine:
    buffers: Sequence[Buffer]
    program: Executable


@dataclass(frozen=True, eq=False)
class Binding:
    """The folded and packed tensors that follow from one set of weights."""

    values: Values
    watch: WeightWatch
    storages: list[StorageWeakRef]  # of the weights

    @property
    def expired(self) -> bool:
        return any(map(StorageWeakRef.expired, self.storages))


@dataclass(eq=False)
class Lane:
    """The memory that the calls on one stream share. Calls on different streams may overlap, so each has its own."""

    arena: Values
    steps: list[Step]
    bindings: OrderedDict[tuple[int, ...], Binding] = field(default_factory=OrderedDict)  # by the weights' addresses
    lock: threading.Lock = field(default_factory=threading.Lock)  # threads on one stream take turns


class Execution:
    """Runs a graph by plain launches. Call it with the traced function's arguments, to get its flattened outputs."""

    def __init__(
        self,
        graph: Graph,
        built: Mapping[Node, Built],
        target: Target,
        device: torch.device,
        routines: Mapping[LibraryNode, BuiltRoutine] | None = None,
    ) -> None:
        self.graph = graph
        self.routines = routines or {}
        self.device = device
        self._built = built
        self._target = target
        self._packing = {}  # the half of each kernel's program that reads frozen weights alone
        self._computing = {}  # and the half that runs at each call
        for node, kernel in built.items():
            self._packing[node], self._computing[node] = split(catalog.parameters(kernel.task), kernel.program)
        self._folded_nodes = [node for node in graph.nodes if graph.is_folded(node)]
        self._call_nodes = [node for node in graph.nodes if not graph.is_folded(node)]
        self._prepares = bool(self._folded_nodes) or any(program.steps for _, program in self._packing.values())
        self._weight_positions = sorted(graph.weights.positions)
        prepared_from = self._prepared_from()
        self._watched_positions = [position for position, buffer in graph.inputs.items() if buffer in prepared_from]
        self._viewers = [viewer(graph, output) if isinstance(output, View) else None for output in graph.outputs]
        returned = graph.returned
        self._returned_inputs = [(position, buffer) for position, buffer in graph.inputs.items() if buffer in returned]
        self._shared_outputs = returned & (graph.folded | graph.constants.keys())
        self._lanes: dict[int, Lane] = {}

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        with torch.no_grad(), torch._C._DisableAutocast():
            if is_capturing(self.device):
                # The caller's graph may replay at any time, on any stream, or never. So it shares nothing with other
                # calls: it allocates its own arena, zeroes its own counters and packs the weights at each replay.
                values = self.run(self._new_lane(), self._prepare(arguments), arguments)
            else:
                lane = self.lane()
                with lane.lock:
                    values = self.run(lane, self.binding(lane, arguments).values, arguments)
            return self.outputs(values, arguments)

    def lane(self) -> Lane:
        """The current stream's lane."""
        stream = current_stream(self.device)
        if stream not in self._lanes:
            self._lanes.setdefault(stream, self._new_lane())
        return self._lanes[stream]

    def binding(self, lane: Lane, arguments: Sequence[Any]) -> Binding:
        """What is derived from these arguments' weights. It is the same object until they move or change."""
        weights = [arguments[position] for position in self._weight_positions]
        addresses = tuple(map(torch.Tensor.data_ptr, weights))
        watched = [arguments[position] for position in self._watched_positions]
        binding = lane.bindings.get(addresses)
        if binding is not None and not binding.watch.has_changed(watched):
            return binding
        for stale in [key for key, other in lane.bindings.items() if key == addresses or other.expired]:
            del lane.bindings[stale]
        watch = self._watch(watched)
        storages = [StorageWeakRef(weight.untyped_storage()) for weight in weights]
        binding = lane.bindings[addresses] = Binding(self._prepare(arguments), watch, storages)
        if len(lane.bindings) > MAX_BINDINGS:
            lane.bindings.popitem(last=False)
        return binding

    def run(self, lane: Lane, prepared: Values, arguments: Sequence[Any]) -> Values:
        """Queues one call's steps on the current stream, and returns the tensors that are left."""
        values = self._inputs(arguments)
        values |= lane.arena
        values |= prepared
        for step in lane.steps:
            step(values)
        for buffer in self._shared_outputs:  # the caller may write to what it gets
            values[buffer] = flat(buffer, values[buffer]).clone()
        return values

    def outputs(self, values: Values, arguments: Sequence[Any]) -> list[Any]:
        """The call's outputs. One that is a view of an input is a view of the caller's own tensor."""
        for position, buffer in self._returned_inputs:
            values[buffer] = arguments[position]
        outputs: list[Any] = []
        for output, tensor_of in zip(self.graph.outputs, self._viewers, strict=True):
            if isinstance(output, SameTensor):
                outputs.append((arguments if output.among == "argument" else outputs)[output.position])
            elif tensor_of:
                # Autograd restricts what may later be done to a view that was made without gradients.
                outputs.append(tensor_of(values).detach())
            else:
                outputs.append(output)
        return outputs

    def _watch(self, weights: Sequence[torch.Tensor]) -> WeightWatch:
        if self.graph.weights.promised or not weights:
            return VersionWatch(weights)
        # A graph on a GPU may also have some weights on the host.
        host = self._target if self.device.type == "cpu" else find_targets("cpu:1")[0]
        return ContentWatch(weights, host.device)

    def _prepared_from(self) -> set[Buffer]:
        """The buffers that folding and packing read."""
        buffers = {buffer for node in self._folded_nodes for buffer in node.reads}
        for node, (_, program) in self._packing.items():
            if program.steps:
                kernel = self._built[node]
                buffers.update(kernel.inputs[position] for position in kernel.task.frozen)
        return buffers

    def _inputs(self, arguments: Sequence[Any]) -> Values:
        values: Values = {buffer: arguments[position] for position, buffer in self.graph.inputs.items()}
        if self.device.type == "cuda":
            for buffer, tensor in values.items():
                if tensor.is_cuda and tensor.data_ptr() % GPU_ALIGNMENT_BYTES:
                    values[buffer] = flat(buffer, tensor).clone()
        values |= self.graph.constants
        return values

    def _prepare(self, arguments: Sequence[Any]) -> Values:
        """Runs the folded nodes and packs the kernels' frozen operands."""
        if not self._prepares:
            return {}
        values = self._inputs(arguments)
        kept = {buffer for node in self._call_nodes for buffer in node.reads} | self.graph.returned
        for node, dead in zip(self._folded_nodes, last_reads(self._folded_nodes, kept), strict=True):
            assert isinstance(node, LibraryNode)
            library_step(self.graph, node, dead)(values)
        prepared: Values = {buffer: values[buffer] for buffer in self.graph.folded & kept}
        workspace = Workspace(self._target, self.device, [program for _, program in self._packing.values()])
        for node, (parameters, program) in self._packing.items():
            kernel = self._built[node]
            frozen = [values[kernel.inputs[position]] for position in sorted(kernel.task.frozen)]
            packed = [
                torch.empty(parameter.shape, dtype=torch.uint8, device=self.device)
                for parameter in parameters[len(frozen) :]
            ]
            workspace.launcher(program)(*(tensor.data_ptr() for tensor in frozen + packed))
            prepared |= {(node, position): tensor for position, tensor in enumerate(packed)}
        return prepared

    def _new_lane(self) -> Lane:
        programs = [program for _, program in self._computing.values()]
        programs += [routine.program for routine in self.routines.values()]
        workspace = Workspace(self._target, self.device, programs)
        arena = self._new_arena() if self.graph.reuses_buffers else {}
        steps = []
        for node, dead in zip(self._call_nodes, last_reads(self._call_nodes, self.graph.returned), strict=True):
            if isinstance(node, KernelNode):
                parameters, program = self._computing[node]
                keys: list[Any] = [*self._built[node].inputs, node.output]
                keys += [(node, position) for position in range(len(parameters) - len(keys))]
                allocated = None if node.output in arena else node.output
                steps.append(kernel_step(workspace.launcher(program), keys, allocated, dead))
            elif routine := self.routines.get(node):
                step = kernel_step(workspace.launcher(routine.program), routine.buffers, node.writes[0], [])
                steps.append(checked_step(step, workspace.memory(FAULT), library_step(self.graph, node, []), dead))
            else:
                steps.append(library_step(self.graph, node, dead))
        return Lane(arena, steps)

    def _new_arena(self) -> Values:
        offsets, size_bytes = arena_offsets(self._call_nodes, self.graph.returned)
        memory = torch.empty(size_bytes, dtype=torch.uint8, device=self.device)
        return {
            buffer: memory[offset : offset + buffer.size_bytes].view(buffer.dtype) for buffer, offset in offsets.items()
        }
