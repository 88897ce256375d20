"""Runs a tuned CUDA program on a caller's arrays, on the caller's current stream."""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import cupy as cp
import numpy as np

from collectors.builder import Executable
from collectors.cuda.launcher import CudaLauncher
from collectors.cuda.memory import fill, upload
from collectors.device import Target
from costmodel.kernels.arrays import library_of
from costmodel.kernels.parameters import Parameter

ALIGNMENT = 16  # of cp.async and TMA
KEPT_BINDINGS = 64  # allocators hand out the same addresses again and again


class CupyMemory:
    """Also serves NumPy arrays."""

    def stream(self) -> tuple[int, bool]:
        """The current one, and whether it is being captured."""
        stream = cp.cuda.get_current_stream()
        return stream.ptr, bool(stream.ptr) and stream.is_capturing()

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype, zeroed: bool) -> Any:
        array = cp.empty(shape, dtype)
        return fill(array, 0, cp.cuda.get_current_stream()) if zeroed else array

    def dense(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return upload(array, cp.cuda.get_current_stream())
        return array if array.flags.c_contiguous and array.data.ptr % ALIGNMENT == 0 else array.copy(order="C")

    def address(self, array: Any) -> int:
        return array.data.ptr

    def to_host(self, array: Any) -> np.ndarray:
        return array.get()


class TorchMemory:
    """Only PyTorch's own allocator knows its streams and graphs."""

    def __init__(self, ordinal: int) -> None:
        self._torch = torch = sys.modules["torch"]
        self._ordinal, self._device = ordinal, torch.device("cuda", ordinal)
        self._dtype = lru_cache(lambda dtype: getattr(torch, dtype.name))

    def stream(self) -> tuple[int, bool]:
        # As Triton asks: the public call builds a Stream object, which takes microseconds.
        return self._torch._C._cuda_getCurrentRawStream(self._ordinal), self._torch.cuda.is_current_stream_capturing()

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype, zeroed: bool) -> Any:
        return (self._torch.zeros if zeroed else self._torch.empty)(
            shape, dtype=self._dtype(dtype), device=self._device
        )

    def dense(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            raw = self._torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))  # it may be bfloat16
            return raw.to(self._device)
        if array.is_contiguous() and not array.is_neg() and array.data_ptr() % ALIGNMENT == 0:
            return array
        return array.detach().resolve_neg().clone(memory_format=self._torch.contiguous_format)

    def address(self, array: Any) -> int:
        return array.data_ptr()

    def to_host(self, array: Any) -> np.ndarray:
        return array.reshape(-1).view(self._torch.uint8).numpy(force=True)


class CudaCaller:
    def __init__(self, program: Executable, parameters: Sequence[Parameter], target: Target) -> None:
        self._ordinal, self._parameters, self._cupy = target.ordinal, parameters, CupyMemory()
        with cp.cuda.Device(self._ordinal):
            self._launchers = [CudaLauncher(binary, launch, target) for binary, launch in program.steps]
        self._needs = list(dict.fromkeys(s for _, launch in program.steps for s in launch.scratch if s.size_bytes))
        self._workspaces: dict[tuple[Any, int], list[Any]] = {}  # split-K on two streams needs one each
        self._captured: list[Any] = []
        self._bound = lru_cache(KEPT_BINDINGS)(self._bind)

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        if cp.cuda.runtime.getDevice() == self._ordinal:
            return self._run(arrays)
        with cp.cuda.Device(self._ordinal):
            return self._run(arrays)

    def _run(self, arrays: Sequence[Any]) -> list[Any]:
        libraries = [library_of(array) for array in arrays]
        if "torch" in libraries and "cupy" in libraries:
            raise TypeError("torch and CuPy arrays may be on different streams; pass arrays of one library")
        memory = self._torch if "torch" in libraries else self._cupy
        (stream, capturing), given, dense, written = memory.stream(), iter(arrays), [], []
        for parameter in self._parameters:
            original = next(given) if parameter.given else None
            zeroed = parameter.role == "accumulator"
            dense.append(
                memory.allocate(parameter.shape, parameter.dtype, zeroed)
                if original is None
                else memory.dense(original)
            )
            if parameter.written:
                written.append((parameter, original, dense[-1]))
        if self._needs:
            dense += self._workspace(memory, stream, capturing)
        for launch in self._bound(stream, *map(memory.address, dense)):
            launch()
        results = []
        for parameter, original, array in written:
            if isinstance(original, np.ndarray) or (original is None and libraries[:1] in ([], ["numpy"])):
                array = memory.to_host(array).reshape(-1).view(parameter.dtype).reshape(parameter.shape)
            if original is not None and original is not array:
                original[...] = array
            results.append(array if original is None else original)
        return results

    def _workspace(self, memory: CupyMemory | TorchMemory, stream: int, capturing: bool) -> list[Any]:
        """A graph gets its own, since it may be replayed on any stream, beside other graphs."""
        if not capturing and (memory, stream) in self._workspaces:
            return self._workspaces[memory, stream]
        workspace = [memory.allocate((need.size_bytes,), np.dtype(np.uint8), need.zeroed) for need in self._needs]
        if not capturing:
            self._workspaces[memory, stream] = workspace
        elif memory is self._cupy:  # PyTorch keeps a graph's memory for it, and CuPy does not
            self._captured.append(workspace)
        return workspace

    def _bind(self, stream: int, *addresses: int) -> list[Callable[[], None]]:
        cp.cuda.Device(self._ordinal).use()  # a new thread has no context yet, and a TMA descriptor needs one
        scratch = dict(zip(self._needs, addresses[len(self._parameters) :], strict=True))
        external = cp.cuda.ExternalStream(stream, self._ordinal)
        return [launcher.bind(addresses, lambda need: scratch.get(need, 0), external) for launcher in self._launchers]

    @cached_property
    def _torch(self) -> TorchMemory:
        return TorchMemory(self._ordinal)
