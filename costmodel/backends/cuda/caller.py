"""Runs a tuned CUDA program on a caller's arrays, on the caller's current stream."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import cupy as cp
import numpy as np

from collectors.builder import Executable
from collectors.cuda.capture import is_capturing, zeros_outside_capture
from collectors.cuda.launcher import CudaLauncher
from collectors.device import Target
from costmodel.backends.cuda.memory import CupyMemory, Memory, TorchMemory
from costmodel.kernels.arrays import library_of
from costmodel.kernels.parameters import Parameter

MAX_BINDINGS = 256  # allocators hand out the same addresses again and again
BYTE = np.dtype(np.uint8)


class CudaCaller:
    def __init__(self, program: Executable, parameters: Sequence[Parameter], target: Target) -> None:
        self._ordinal = target.ordinal
        self._parameters = parameters
        self._launchers = [CudaLauncher(binary, launch, target) for binary, launch in program.steps]
        self._needs = [need for need in program.scratch if need.size_bytes]
        self._written = [position for position, parameter in enumerate(parameters) if parameter.written]
        self._bound = lru_cache(MAX_BINDINGS)(self._bind)
        self._by_types: dict[tuple[type, ...], Callable[[Sequence[Any]], list[Any]]] = {}
        self._captured: list[Any] = []  # scratch that a graph uses, for as long as it may be replayed

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        types = tuple(map(type, arrays))
        if types not in self._by_types:
            self._by_types[types] = self._specialised([library_of(array) for array in arrays])
        if cp.cuda.runtime.getDevice() == self._ordinal:
            return self._by_types[types](arrays)
        with cp.cuda.Device(self._ordinal):
            return self._by_types[types](arrays)

    def _specialised(self, libraries: Sequence[str | None]) -> Callable[[Sequence[Any]], list[Any]]:
        """The call for arrays of these libraries. All that can be settled in advance is, since kernels are short."""
        if "torch" in libraries and "cupy" in libraries:
            raise TypeError("torch and CuPy arrays may be on different streams; pass arrays of one library")
        memory: Memory = TorchMemory(self._ordinal) if "torch" in libraries else CupyMemory()
        outputs = [
            (position, memory.allocator(parameter.shape, parameter.dtype, zeroed=parameter.role == "accumulator"))
            for position, parameter in enumerate(self._parameters)
            if not parameter.given
        ]
        returns_numpy = not libraries or libraries[0] == "numpy"
        copies_back = returns_numpy or any(parameter.role == "inout" for parameter in self._parameters)
        workspaces: dict[int, tuple[list[Any], list[int]]] = {}  # split-K on two streams needs one each

        def call(arrays: Sequence[Any]) -> list[Any]:
            buffers = list(map(memory.dense, arrays))
            for position, allocate in outputs:
                buffers.insert(position, allocate())
            stream = memory.stream()
            if not self._needs:
                scratch_addresses: Sequence[int] = []
            elif is_capturing(stream):
                _scratch, scratch_addresses = self._graph_workspace(memory)
            else:
                if stream not in workspaces:
                    workspaces[stream] = self._stream_workspace(memory)
                _scratch, scratch_addresses = workspaces[stream]
            for launch in self._bound(stream, *map(memory.address, buffers), *scratch_addresses):
                launch()
            if copies_back:
                return self._copy_back(arrays, buffers, memory, returns_numpy)
            return [buffers[position] for position in self._written]

        return call

    def _stream_workspace(self, memory: Memory) -> tuple[list[Any], list[int]]:
        scratch = [memory.allocator((need.size_bytes,), BYTE, zeroed=need.zeroed)() for need in self._needs]
        return scratch, list(map(memory.address, scratch))

    def _graph_workspace(self, memory: Memory) -> tuple[list[Any], list[int]]:
        """A captured call gets its own, since its graph may be replayed on any stream, beside other graphs."""
        scratch = []
        addresses = []
        for need in self._needs:
            if need.zeroed:  # split-K's counters, which each launch leaves at zero again
                scratch.append(zeros_outside_capture(need.size_bytes))
                addresses.append(scratch[-1].data.ptr)
            else:
                scratch.append(memory.allocator((need.size_bytes,), BYTE, zeroed=False)())
                addresses.append(memory.address(scratch[-1]))
            if need.zeroed or not memory.frees_into_graph:
                self._captured.append(scratch[-1])
        return scratch, addresses

    def _bind(self, stream: int, *addresses: int) -> list[Callable[[], None]]:
        scratch = dict(zip(self._needs, addresses[len(self._parameters) :], strict=True))
        return [launcher.bind(addresses, lambda need: scratch.get(need, 0), stream) for launcher in self._launchers]

    def _copy_back(self, arrays: Sequence[Any], buffers: list[Any], memory: Memory, returns_numpy: bool) -> list[Any]:
        """The results, where they are wanted on the host or in an array that had to be copied."""
        given = iter(arrays)
        results = []
        for parameter, buffer in zip(self._parameters, buffers, strict=True):
            original = next(given) if parameter.given else None
            if not parameter.written:
                continue
            if isinstance(original, np.ndarray) or (original is None and returns_numpy):
                buffer = memory.to_host(buffer).reshape(-1).view(parameter.dtype).reshape(parameter.shape)
            if original is not None and original is not buffer:
                original[...] = buffer
            results.append(buffer if original is None else original)
        return results
