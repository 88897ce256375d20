"""Folds and packs a graph's frozen weights, once for each set of them."""

import threading
import zlib
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch

from collectors.targets import find_targets
from costmodel.graphs.built import BuiltGraph, BuiltKernel, Version, packed_keys
from costmodel.graphs.graph import Buffer, KernelNode, LibraryNode
from costmodel.graphs.host_memory import Slabs
from costmodel.graphs.launching import Workspace
from costmodel.graphs.steps import Values, flat, last_reads, library_step
from costmodel.graphs.weight_watch import ContentWatch, Lifetimes, VersionWatch, WeightWatch

MAX_BINDINGS = 128  # one graph serves every layer of a network that breaks between its layers
MIN_SHARED_BYTES = 64 << 10
GPU_ALIGNMENT_BYTES = 16  # of a GPU's wide loads

_shared: WeakValueDictionary[Hashable, torch.Tensor] = WeakValueDictionary()
_sharing = threading.Lock()


@dataclass(frozen=True, eq=False)
class Binding:
    """The folded and packed tensors that follow from one set of weights."""

    values: Values
    watch: WeightWatch
    lifetimes: Lifetimes
    addresses: Mapping[int, int]  # of the weights, by their positions


Bindings = OrderedDict[tuple[int, ...], Binding]  # by the weights' addresses


class Preparation:
    """It serves the versions that the graph's kernels have when it is made."""

    def __init__(self, built: BuiltGraph) -> None:
        self._built = built
        graph = built.graph
        self._folded_nodes = [node for node in graph.nodes if graph.is_folded(node)]
        self._packings = list(self._distinct_packings())
        prepared_from = {buffer for node in self._folded_nodes for buffer in node.reads}
        prepared_from.update(buffer for _, kernel, _ in self._packings for buffer in _frozen_inputs(kernel))
        self._weight_positions = sorted(graph.weights.positions)
        self._watched_positions = [position for position, buffer in graph.inputs.items() if buffer in prepared_from]

    def binding(self, bindings: Bindings, arguments: Sequence[Any]) -> Binding:
        """What is derived from these arguments' weights. It is the same object until they move or change."""
        weights = list(map(arguments.__getitem__, self._weight_positions))
        addresses = tuple(map(torch.Tensor.data_ptr, weights))
        watched = list(map(arguments.__getitem__, self._watched_positions))
        binding = bindings.get(addresses)
        if binding is not None and not binding.lifetimes.expired and not binding.watch.has_changed(watched):
            return binding
        for stale in [key for key, other in bindings.items() if key == addresses or other.lifetimes.expired]:
            del bindings[stale]
        watch = self._watch(watched)
        by_position = dict(zip(self._weight_positions, addresses, strict=True))
        binding = bindings[addresses] = Binding(self.prepared(arguments), watch, Lifetimes(weights), by_position)
        if len(bindings) > MAX_BINDINGS:
            bindings.popitem(last=False)
        return binding

    def inputs(self, arguments: Sequence[Any]) -> Values:
        graph = self._built.graph
        values = Values({buffer: arguments[position] for position, buffer in graph.inputs.items()})
        if self._built.device.type == "cuda":
            for buffer, tensor in values.items():
                if tensor.is_cuda and tensor.data_ptr() % GPU_ALIGNMENT_BYTES:
                    values[buffer] = flat(buffer, tensor).clone()
        values.update(graph.constants)
        return values

    @torch.no_grad()
    def prepared(self, arguments: Sequence[Any]) -> Values:
        """Runs the folded nodes and packs the kernels' frozen operands."""
        if not self._folded_nodes and not self._packings:
            return Values()
        built = self._built
        values = self.inputs(arguments)
        given = {tensor.untyped_storage()._cdata for tensor in values.values()}
        read_at_calls = self._read_at_calls()
        kept = read_at_calls | {buffer for _, kernel, _ in self._packings for buffer in _frozen_inputs(kernel)}
        for node, dead in zip(self._folded_nodes, last_reads(self._folded_nodes, kept), strict=True):
            assert isinstance(node, LibraryNode)
            with torch._C._DisableAutocast():
                library_step(built.graph, node, dead)(values)
        prepared = Values()
        unique = partial(_unique, Slabs())
        for buffer in built.graph.folded & read_at_calls:
            tensor = values[buffer]
            prepared[buffer] = tensor if tensor.untyped_storage()._cdata in given else unique(flat(buffer, tensor))

        workspace = Workspace(built.target, built.device, [version.packing[1] for _, _, version in self._packings])
        for node, kernel, version in self._packings:
            parameters, program = version.packing
            frozen = [values[buffer] for buffer in _frozen_inputs(kernel)]
            packed = [
                torch.zeros(parameter.shape, dtype=torch.uint8, device=built.device)
                for parameter in parameters[len(frozen) :]
            ]
            workspace.launcher(program)(*(tensor.data_ptr() for tensor in frozen + packed))
            prepared.update(zip(packed_keys(node, version), map(unique, packed), strict=True))
        return prepared

    def _distinct_packings(self) -> Iterator[tuple[KernelNode, BuiltKernel, Version]]:
        for node, kernel in self._built.kernels.items():
            for version in {version.layout: version for version in kernel.programs.versions}.values():
                if version.packed_count:
                    yield node, kernel, version

    def _read_at_calls(self) -> set[Buffer]:
        """A folded weight that only packing reads is not among them, and so is not kept."""
        graph = self._built.graph
        buffers = graph.returned
        for node in graph.nodes:
            if isinstance(node, KernelNode):
                kernel = self._built.kernels[node]
                for version in kernel.programs.versions:
                    buffers.update(buffer for position, buffer in enumerate(kernel.inputs) if version.reads(position))
            elif not graph.is_folded(node):
                buffers.update(node.reads)
        return buffers

    def _watch(self, weights: Sequence[torch.Tensor]) -> WeightWatch:
        built = self._built
        if built.graph.weights.promised or not weights:
            return VersionWatch(weights)
        # A graph on a GPU may also have some weights on the host.
        host = built.target if built.device.type == "cpu" else find_targets("cpu:1")[0]
        return ContentWatch(weights, host.device)


def _frozen_inputs(kernel: BuiltKernel) -> list[Buffer]:
    return [kernel.inputs[position] for position in sorted(kernel.programs.task.frozen)]


def _unique(slabs: Slabs, tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of one axis as it is kept: once, however many graphs hold the same bytes.

    Dynamo makes several graphs of one network, such as one for the prompt and one for each later token.
    """
    if not tensor.is_cpu or tensor.nbytes < MIN_SHARED_BYTES:
        return tensor
    content = tensor.view(torch.uint8)
    key = tensor.dtype, tensor.nbytes, zlib.crc32(content.numpy().data)
    with _sharing:
        kept = _shared.get(key)
        if kept is None or not torch.equal(kept.view(torch.uint8), content):
            kept = _shared[key] = slabs.copy(tensor)
    return kept
