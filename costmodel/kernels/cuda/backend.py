"""Runs a tuned CUDA program on a caller's arrays, on the caller's current stream."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cupy as cp
import numpy as np

from collectors.builder import Binary
from collectors.cuda.launcher import CudaLauncher
from collectors.cuda.memory import ScratchPool, fill, upload
from collectors.device import Target
from collectors.program import Launch
from costmodel.kernels.callable import Library, library_of
from costmodel.kernels.parameters import Parameter

ALIGNMENT = 16  # of cp.async and TMA


class CudaBackend:
    def __init__(self, binary: Binary, launch: Launch, target: Target) -> None:
        self._ordinal = target.ordinal
        with cp.cuda.Device(self._ordinal):
            self._launcher = CudaLauncher(binary, launch, target)
        self._streams: dict[int, tuple[Any, ScratchPool]] = {}  # split-K on two streams needs a workspace each

    def run(self, parameters: Sequence[Parameter], arrays: Sequence[Any], library: Library) -> list[Any]:
        if len(libraries := {library_of(array) for array in arrays} - {"numpy"}) > 1:
            raise TypeError("torch and CuPy arrays may be on different streams; pass arrays of one library")
        with cp.cuda.Device(self._ordinal):
            stream, scratch = self._current_stream("torch" in libraries)
            with _current(stream):
                given = iter(arrays)
                originals = [next(given) if parameter.given else None for parameter in parameters]
                dense = [
                    _dense(array, stream) if parameter.given else self._allocate(parameter, library, stream)
                    for parameter, array in zip(parameters, originals, strict=True)
                ]
                self._launcher.bind([_address(array) for array in dense], scratch.address, stream)()
                return [
                    _deliver(parameter, original, array, library)
                    for parameter, original, array in zip(parameters, originals, dense, strict=True)
                    if parameter.written
                ]

    def _current_stream(self, of_torch: bool) -> tuple[Any, ScratchPool]:
        pointer = (
            sys.modules["torch"].cuda.current_stream(self._ordinal).cuda_stream
            if of_torch
            else cp.cuda.get_current_stream().ptr
        )
        if pointer not in self._streams:
            stream = cp.cuda.ExternalStream(pointer, self._ordinal)
            self._streams[pointer] = stream, ScratchPool(stream)
        return self._streams[pointer]

    def _allocate(self, parameter: Parameter, library: Library, stream: Any) -> Any:
        zeroed = parameter.role == "accumulator"
        if library == "torch":
            torch = sys.modules["torch"]
            dtype = getattr(torch, parameter.dtype.name)
            return (torch.zeros if zeroed else torch.empty)(
                parameter.shape, dtype=dtype, device=f"cuda:{self._ordinal}"
            )
        array = cp.empty(parameter.shape, parameter.dtype)
        return fill(array, 0, stream) if zeroed else array


@contextmanager
def _current(stream: Any) -> Iterator[None]:
    """Not `with stream`, which on leaving forgets a stream that the caller chose by `use()`."""
    previous = cp.cuda.get_current_stream()
    stream.use()
    try:
        yield
    finally:
        previous.use()


def _address(array: Any) -> int:
    return int(array.data_ptr() if library_of(array) == "torch" else array.data.ptr)


def _dense(array: Any, stream: Any) -> Any:
    if isinstance(array, np.ndarray):
        return upload(array, stream)
    if library_of(array) == "torch":
        array = array.detach().resolve_neg().contiguous()
        return array.clone() if _address(array) % ALIGNMENT else array
    return array if array.flags.c_contiguous and _address(array) % ALIGNMENT == 0 else array.copy(order="C")


def _deliver(parameter: Parameter, original: Any, array: Any, library: Library) -> Any:
    if original is None:
        return array.get() if library == "numpy" else array
    if isinstance(original, np.ndarray):
        original[...] = array.get().view(parameter.dtype).reshape(parameter.shape)
    elif _address(original) != _address(array):
        original[...] = array
    return original
