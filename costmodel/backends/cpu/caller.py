"""Runs a tuned C program on a caller's arrays."""

import math
import threading
from collections.abc import Callable, Sequence
from ctypes import addressof, c_char
from typing import Any, NamedTuple

import numpy as np

from collectors.builder import Executable
from collectors.cpu.launcher import CpuLauncher
from collectors.program import Pointer
from costmodel.backends.cpu.isas import LINE_BYTES
from costmodel.kernels.arrays import as_numpy, as_torch
from costmodel.kernels.parameters import Parameter

ALIGNED_FROM_BYTES = 1 << 16  # for a smaller output, aligning it takes longer than it saves

from_buffer: Any = c_char.from_buffer


class StepCall(NamedTuple):
    """One step's entry point, with one thread's arguments."""

    entry: Callable[[Any], None]
    arguments: Any  # a C array of addresses
    slots: list[tuple[int, int]]  # for each pointer among them, its position and its buffer


class CpuCaller:
    """All that can be settled in advance is, since a small kernel takes only a few microseconds."""

    def __init__(self, program: Executable, parameters: Sequence[Parameter]) -> None:
        self._steps = [(CpuLauncher(binary, launch), launch) for binary, launch in program.steps]
        self._parameters = [
            (parameter, parameter.given, math.prod(parameter.shape) * parameter.dtype.itemsize)
            for parameter in parameters
        ]
        self._per_thread = threading.local()  # calls release the GIL, so they can overlap

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        given = iter(arrays)
        results = []
        addresses = []
        copies = []  # of arrays that a kernel cannot take as they are
        for parameter, is_given, size_bytes in self._parameters:
            if is_given:
                array = next(given)
                address = _address(array)
                if not address or address % parameter.dtype.alignment:
                    view, dense = _dense_copy(parameter, array)
                    copies.append((parameter, view, dense))
                    address = dense.ctypes.data
                if parameter.role == "inout":
                    results.append(array)
            else:
                allocate = np.empty if parameter.role == "output" else np.zeros
                if size_bytes < ALIGNED_FROM_BYTES:
                    array = allocate(parameter.shape, parameter.dtype)
                else:
                    array = aligned_bytes(size_bytes, allocate).view(parameter.dtype).reshape(parameter.shape)
                address = _address(array)
                returns_numpy = not arrays or isinstance(arrays[0], np.ndarray)
                results.append(array if returns_numpy else as_torch(array))
            addresses.append(address)
        for entry, arguments, slots in getattr(self._per_thread, "calls", None) or self._prepare_thread():
            for slot, buffer in slots:
                arguments[slot] = addresses[buffer]
            entry(arguments)
        for parameter, view, dense in copies:
            if parameter.role == "inout":
                view[...] = dense
        return results

    def _prepare_thread(self) -> list[StepCall]:
        """Gives this thread its own scratch and arguments."""
        needs = {need for _, launch in self._steps for need in launch.scratch}
        scratch = {need: aligned_bytes(need.size_bytes, np.zeros) for need in needs}
        calls = []
        for launcher, launch in self._steps:
            arguments = launcher.pack([0] * len(self._parameters), lambda need: scratch[need].ctypes.data)
            slots = [(slot, given.buffer) for slot, given in enumerate(launch.arguments) if isinstance(given, Pointer)]
            calls.append(StepCall(launcher.entry, arguments, slots))
        self._per_thread.scratch = scratch
        self._per_thread.calls = calls
        return calls


def _dense_copy(parameter: Parameter, array: Any) -> tuple[np.ndarray, np.ndarray]:
    """The array as NumPy sees it, and its values in C order and aligned."""
    view = as_numpy(array)
    if parameter.role == "inout" and not view.flags.writeable:
        raise ValueError(f"{parameter.name} is read-only, but the kernel updates it")
    return view, np.require(view, requirements=["C", "A"])


def aligned_bytes(size_bytes: int, allocate: Callable[..., np.ndarray] = np.empty) -> np.ndarray:
    """They start on a cache line, as NumPy's own do not, so that no vector straddles two."""
    memory = allocate(size_bytes + LINE_BYTES, np.uint8)
    start = -addressof(from_buffer(memory)) % LINE_BYTES
    return memory[start : start + size_bytes]


def _address(array: Any) -> int:
    """0 unless it is plainly dense. NumPy's own `ctypes.data` takes as long as a small kernel."""
    if not isinstance(array, np.ndarray):
        return array.data_ptr() if array.is_contiguous() and not array.is_neg() else 0
    if array.dtype.kind == "V":  # bfloat16, which the buffer protocol has no code for
        array = array.view(np.int16)
    try:
        return addressof(from_buffer(array))
    except (TypeError, ValueError, BufferError):  # it is read-only, or not in C order
        return 0
