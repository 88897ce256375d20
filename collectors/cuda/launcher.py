"""Launches a compiled CUDA program through CuPy."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import cupy as cp
import numpy as np

from collectors.bench import LaunchError
from collectors.builder import Binary
from collectors.cuda.tensor_map import encode_tensor_map
from collectors.device import Target
from collectors.program import Argument, Launch, Pointer, Scratch, TensorMap, Value

CUDA_ERRORS = (cp.cuda.driver.CUDADriverError, cp.cuda.runtime.CUDARuntimeError)


class CudaLauncher:
    """Must be made and used with the target's GPU as the current device."""

    def __init__(self, binary: Binary, launch: Launch, target: Target) -> None:
        self._launch, self._grid = launch, launch.grid
        try:
            self._function, self.resident_blocks = _load(
                binary.path, binary.entry, int(np.prod(launch.block)), launch.shared_bytes, target.ordinal
            )
        except CUDA_ERRORS as error:
            raise LaunchError(str(error)) from None
        if launch.persistent:
            self._grid = (min(launch.grid[0], self.resident_blocks * target.device.units),)

    def bind(self, addresses: Sequence[int], scratch: Callable[[Scratch], int], stream: Any) -> Callable[[], None]:
        """A launch on these buffers that allocates nothing, so that it can be captured in a graph."""
        launch = self._launch
        try:
            arguments = tuple(_resolve(argument, addresses, scratch) for argument in launch.arguments)
        except ValueError as error:
            raise LaunchError(str(error)) from None

        def start() -> None:
            try:
                self._function(self._grid, launch.block, arguments, launch.shared_bytes, stream)
            except CUDA_ERRORS as error:
                raise LaunchError(str(error)) from None

        return start


@lru_cache(maxsize=4096)
def _load(path: str, entry: str, threads: int, shared_bytes: int, ordinal: int) -> tuple[Any, int]:
    """Keyed by the ordinal too, because a module belongs to the device that was current when it was loaded."""
    function = cp.RawModule(path=path).get_function(entry)
    if shared_bytes > function.max_dynamic_shared_size_bytes:
        function.max_dynamic_shared_size_bytes = shared_bytes
    resident = cp.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(function.kernel.ptr, threads, shared_bytes)
    return function.kernel, resident


def _resolve(argument: Argument, addresses: Sequence[int], scratch: Callable[[Scratch], int]) -> Any:
    match argument:
        case Pointer(buffer):
            return np.uint64(addresses[buffer])
        case Scratch():
            return np.uint64(scratch(argument))
        case Value(raw):
            return _by_value(raw)
        case TensorMap(buffer):
            return _tensor_map(argument, scratch(buffer) if isinstance(buffer, Scratch) else addresses[buffer])


@lru_cache(maxsize=4096)
def _tensor_map(view: TensorMap, address: int) -> np.ndarray:
    return _by_value(encode_tensor_map(address, view.shape, view.width, view.rows, view.window))


@lru_cache(maxsize=4096)
def _by_value(raw: bytes) -> np.ndarray:
    """CuPy passes a one-element array to a kernel by value."""
    return np.frombuffer(raw, np.dtype([("raw", np.uint8, (len(raw),))])).copy()
