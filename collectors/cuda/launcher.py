"""Launches one step of a built CUDA program."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path

import cupy as cp

from collectors.bench import LaunchError
from collectors.builder import Binary
from collectors.cuda.function import Function, address_argument
from collectors.cuda.tensor_map import encode_tensor_map
from collectors.device import Target
from collectors.program import Argument, Launch, Pointer, Scratch, TensorMap, Value

CUDA_ERRORS = (cp.cuda.driver.CUDADriverError, cp.cuda.runtime.CUDARuntimeError)
MAX_LOADED_FUNCTIONS = 16384
MAX_CACHED_TENSOR_MAPS = 4096


class CudaLauncher:
    def __init__(self, binary: Binary, launch: Launch, target: Target) -> None:
        self._launch = launch
        self._ordinal = target.ordinal
        try:
            self._function = load_function(binary.path, binary.entry, launch.block, launch.shared_bytes, target.ordinal)
        except CUDA_ERRORS as error:
            raise LaunchError(str(error)) from None
        self.resident_blocks = self._function.resident_blocks
        self._grid = launch.grid
        if launch.persistent:
            self._grid = (min(launch.grid[0], self.resident_blocks * target.device.units),)

    def bind(self, addresses: Sequence[int], scratch: Callable[[Scratch], int], stream: int) -> Callable[[], None]:
        try:
            arguments = [self._pack(argument, addresses, scratch) for argument in self._launch.arguments]
        except ValueError as error:
            raise LaunchError(str(error)) from None
        return self._function.bind(self._grid, arguments, stream, dependent=self._launch.dependent)

    def _pack(self, argument: Argument, addresses: Sequence[int], scratch: Callable[[Scratch], int]) -> bytes:
        match argument:
            case Pointer(buffer):
                return address_argument(addresses[buffer])
            case Scratch():
                return address_argument(scratch(argument))
            case Value(raw):
                return raw
            case TensorMap(buffer):
                address = scratch(buffer) if isinstance(buffer, Scratch) else addresses[buffer]
                return _tensor_map(argument, address, self._ordinal)


@lru_cache(MAX_LOADED_FUNCTIONS)
def load_function(path: str, entry: str, block: tuple[int, ...], shared_bytes: int, ordinal: int) -> Function:
    """A path in the compile cache names its contents, so it is a safe key."""
    return Function(Path(path), entry, block, shared_bytes, ordinal)


@lru_cache(MAX_CACHED_TENSOR_MAPS)
def _tensor_map(view: TensorMap, address: int, ordinal: int) -> bytes:
    with cp.cuda.Device(ordinal) as device:
        device.use()  # the encoder needs a context, which a new thread lacks
        return encode_tensor_map(address, view.shape, view.width, view.rows, view.window)
