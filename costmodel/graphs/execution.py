"""Runs a graph whose kernels are built."""

import ctypes
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from collectors.builder import Executable
from collectors.device import Target
from costmodel.graphs.graph import Buffer, Graph, KernelNode, LibraryNode, Node, View
from costmodel.graphs.launching import Workspace, current_stream
from costmodel.graphs.memory import arena_offsets
from costmodel.kernels.freezing import split
from costmodel.programs import catalog
from costmodel.tasks.operators import Operator

MOST_BINDINGS = 128  # one graph serves every layer of a network that breaks between its layers
SAMPLED_VALUES = 8
ALIGNMENT = 16  # of a GPU's wide loads

Values = dict[Any, torch.Tensor]  # each starts at its buffer's first value, whatever its shape
Step = Callable[[Values], None]


@dataclass(frozen=True)
class Built:
    task: Operator
    inputs: list[Buffer]
    program: Executable


class Binding:
    """All that follows from one set of weights. Each call checks it, so the loops over them stay out of Python."""

    def __init__(self, weights: list[torch.Tensor], values: Values) -> None:
        self.values = values
        self._storages = [StorageWeakRef(weight.untyped_storage()) for weight in weights]
        self._counted = [not weight.is_inference() for weight in weights]
        self._samples = [_first_values(weight) for weight in weights if weight.is_cpu and weight.numel()]
        self._bound_state = self._state(weights)

    @property
    def expired(self) -> bool:
        return any(map(StorageWeakRef.expired, self._storages))

    def holds_for(self, weights: list[torch.Tensor]) -> bool:
        """They must lie at the addresses that it was made for."""
        return not self.expired and self._state(weights) == self._bound_state

    def _state(self, weights: list[torch.Tensor]) -> tuple[list[int], bytes]:
        """PyTorch counts no write through `.data`, so on a CPU some values are read too."""
        return list(map(attrgetter("_version"), compress(weights, self._counted))), b"".join(self._samples)


class Execution:
    def __init__(self, graph: Graph, built: Mapping[Node, Built], target: Target, place: torch.device) -> None:
        self._graph, self._built, self._target, self._place = graph, built, target, place
        self._weights = [at for at, buffer in graph.inputs.items() if buffer.static]
        self._halves = {node: split(catalog.parameters(b.task), b.program) for node, b in built.items()}
        self._each_call = [node for node in graph.nodes if not node.writes or not graph.folded.issuperset(node.writes)]
        self._prepares = len(self._each_call) < len(graph.nodes) or any(
            early.steps for (_, early), _ in self._halves.values()
        )
        self._outputs = [self._viewer(output) if isinstance(output, View) else None for output in graph.outputs]
        self._bindings: OrderedDict[tuple[int, ...], Binding] = OrderedDict()
        self._streams: dict[int, tuple[Values, list[Step]]] = {}
        self._lock = threading.Lock()  # calls share buffers

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        values: Values = {buffer: arguments[at] for at, buffer in self._graph.inputs.items()}
        if self._place.type == "cuda":
            values |= {buffer: _aligned(tensor) for buffer, tensor in values.items() if tensor.data_ptr() % ALIGNMENT}
        values |= self._graph.constants
        with self._lock, torch.no_grad(), torch._C._DisableAutocast():
            if (stream := current_stream(self._place)) not in self._streams:
                self._streams[stream] = self._steps()
            arena, steps = self._streams[stream]
            values |= arena | (self._bound([arguments[at] for at in self._weights], values) if self._prepares else {})
            for step in steps:
                step(values)
        return [
            output if not viewer else viewer(values).clone() if self._is_kept(output.buffer) else viewer(values)
            for output, viewer in zip(self._graph.outputs, self._outputs, strict=True)
        ]

    def _is_kept(self, buffer: Buffer) -> bool:
        return buffer in self._graph.folded or buffer in self._graph.constants

    def _bound(self, weights: list[torch.Tensor], given: Values) -> Values:
        binding = self._bindings.get(key := tuple(map(torch.Tensor.data_ptr, weights)))
        if binding is None or not binding.holds_for(weights):
            for stale in [other for other, kept in self._bindings.items() if other == key or kept.expired]:
                del self._bindings[stale]
            binding = self._bindings[key] = Binding(weights, self._prepare(dict(given)))
            if len(self._bindings) > MOST_BINDINGS:
                self._bindings.popitem(last=False)
        return binding.values

    def _prepare(self, values: Values) -> Values:
        workspace = Workspace(self._target, self._place, [early for (_, early), _ in self._halves.values()])
        kept = {buffer for node in self._each_call for buffer in node.reads} | self._graph.returned
        early = [node for node in self._graph.nodes if node not in self._each_call]
        for node, finished in zip(early, _last_reads(early, kept), strict=True):
            assert isinstance(node, LibraryNode)
            self._library_step(node, finished)(values)
        prepared: Values = {buffer: values[buffer] for buffer in self._graph.folded & kept}
        for node, ((parameters, program), _) in self._halves.items():
            frozen = [values[self._built[node].inputs[at]] for at in sorted(self._built[node].task.frozen)]
            outputs = [torch.empty(p.shape, dtype=torch.uint8, device=self._place) for p in parameters[len(frozen) :]]
            workspace.launcher(program)(*(tensor.data_ptr() for tensor in frozen + outputs))
            prepared |= {(node, at): output for at, output in enumerate(outputs)}
        return prepared

    def _steps(self) -> tuple[Values, list[Step]]:
        workspace = Workspace(self._target, self._place, [late for _, (_, late) in self._halves.values()])
        offsets, size_bytes = (
            arena_offsets(self._each_call, self._graph.returned) if self._graph.reuses_buffers else ({}, 0)
        )
        memory = torch.empty(size_bytes, dtype=torch.uint8, device=self._place)
        arena: Values = {
            buffer: memory[at : at + buffer.size_bytes].view(buffer.dtype) for buffer, at in offsets.items()
        }
        return arena, [
            self._kernel_step(node, workspace, node.output in arena, finished)
            if isinstance(node, KernelNode)
            else self._library_step(node, finished)
            for node, finished in zip(self._each_call, _last_reads(self._each_call, self._graph.returned), strict=True)
        ]

    def _kernel_step(self, node: KernelNode, workspace: Workspace, in_arena: bool, finished: list[Buffer]) -> Step:
        (parameters, program), output = self._halves[node][1], node.output
        keys: list[Any] = [*self._built[node].inputs, output]
        keys += [(node, at) for at in range(len(parameters) - len(keys))]
        launch = workspace.launcher(program)

        def step(values: Values) -> None:
            if not in_arena:
                values[output] = torch.empty(output.shape, dtype=output.dtype, device=output.device)
            launch(*[values[key].data_ptr() for key in keys])
            for buffer in finished:
                del values[buffer]

        return step

    def _library_step(self, node: LibraryNode, finished: list[Buffer]) -> Step:
        viewers = {view: self._viewer(view) for view in node.views}
        wanted = [
            (view.buffer, view.shape, tuple(self._graph.strides(view)[0])) if view else None for view in node.results
        ]

        def step(values: Values) -> None:
            given = node.with_views(lambda view: viewers[view](values))
            result = node.function(*given.arguments, **given.keywords)
            for place, tensor in zip(wanted, result if isinstance(result, list | tuple) else [result], strict=True):
                if place:
                    buffer, shape, strides = place
                    if any(size > 1 and a != b for size, a, b in zip(shape, strides, tensor.stride(), strict=True)):
                        tensor = tensor.new_empty_strided(shape, strides).copy_(tensor)
                    values[buffer] = tensor
            for buffer in finished:
                del values[buffer]

        return step

    def _viewer(self, view: View) -> Callable[[Values], torch.Tensor]:
        buffer, shape, (strides, offset) = view.buffer, view.shape, self._graph.strides(view)
        return lambda values: (base := values[buffer]).as_strided(shape, strides, base.storage_offset() + offset)


def _last_reads(nodes: Sequence[Node], kept: set[Buffer]) -> list[list[Buffer]]:
    last = {buffer: at for at, node in enumerate(nodes) for buffer in node.reads if buffer not in kept}
    finished: list[list[Buffer]] = [[] for _ in nodes]
    for buffer, at in last.items():
        finished[at].append(buffer)
    return finished


def _first_values(weight: torch.Tensor) -> Any:
    """A view of their bytes that does not keep the weight alive."""
    count = min(SAMPLED_VALUES if weight.is_contiguous() else 1, weight.numel())
    return (ctypes.c_char * (count * weight.itemsize)).from_address(weight.data_ptr())


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).clone()
