"""Runs a tuned C program on a caller's arrays."""

import math
import sys
import threading
from collections.abc import Callable, Sequence
from ctypes import addressof, c_char
from typing import Any

import numpy as np

from collectors.builder import Executable
from collectors.cpu.launcher import CpuLauncher
from collectors.program import Pointer
from costmodel.kernels.parameters import Parameter

LINE_BYTES = 64
ALIGNED_FROM_BYTES = 1 << 16  # for a smaller output, aligning it takes longer than it saves

from_buffer: Any = c_char.from_buffer


class CpuCaller:
    def __init__(self, program: Executable, parameters: Sequence[Parameter]) -> None:
        self._launchers = [CpuLauncher(binary, launch) for binary, launch in program.steps]
        self._needs = {need for _, launch in program.steps for need in launch.scratch}
        self._parameters = [(p.role, p, p.dtype.alignment, math.prod(p.shape) * p.dtype.itemsize) for p in parameters]
        self._slots = [
            [(slot, a.buffer) for slot, a in enumerate(launch.arguments) if isinstance(a, Pointer)]
            for _, launch in program.steps
        ]
        self._per_thread = threading.local()  # calls release the GIL, so they can overlap

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        given, results, copies, addresses = iter(arrays), [], [], []
        for role, parameter, alignment, size_bytes in self._parameters:
            if role == "input" or role == "inout":
                array = next(given)
                address = _address(array)
                if not address or address % alignment:
                    view = array if isinstance(array, np.ndarray) else array.numpy(force=True)
                    if role == "inout" and not view.flags.writeable:
                        raise ValueError(f"{parameter.name} is read-only, but the kernel updates it")
                    dense = np.require(view, requirements=["C", "A"])
                    copies.append((role, view, dense))
                    address = dense.ctypes.data
                if role == "inout":
                    results.append(array)
            else:
                allocate = np.empty if role == "output" else np.zeros
                if size_bytes < ALIGNED_FROM_BYTES:
                    array = allocate(parameter.shape, parameter.dtype)
                else:
                    array = aligned_bytes(size_bytes, allocate).view(parameter.dtype).reshape(parameter.shape)
                address = addressof(from_buffer(array))
                of_numpy = not arrays or isinstance(arrays[0], np.ndarray)
                results.append(array if of_numpy else sys.modules["torch"].from_numpy(array))
            addresses.append(address)
        for entry, packed, slots in getattr(self._per_thread, "calls", None) or self._first_call():
            for slot, buffer in slots:
                packed[slot] = addresses[buffer]
            entry(packed)
        for role, view, dense in copies:
            if role == "inout":
                view[...] = dense
        return results

    def _first_call(self) -> list[Any]:
        mine = self._per_thread
        mine.scratch = {need: aligned_bytes(need.size_bytes, np.zeros) for need in self._needs}
        mine.calls = [
            (launcher.entry, launcher.pack([0] * len(self._parameters), lambda s: mine.scratch[s].ctypes.data), slots)
            for launcher, slots in zip(self._launchers, self._slots, strict=True)
        ]
        return mine.calls


def aligned_bytes(size_bytes: int, allocate: Callable[..., np.ndarray] = np.empty) -> np.ndarray:
    """They start on a cache line, as NumPy's own do not, so that no vector straddles two."""
    memory = allocate(size_bytes + LINE_BYTES, np.uint8)
    start = -addressof(from_buffer(memory)) % LINE_BYTES
    return memory[start : start + size_bytes]


def _address(array: Any) -> int:
    """0 unless it is plainly dense. NumPy's own `ctypes.data` takes as long as a small kernel."""
    if not isinstance(array, np.ndarray):
        return array.data_ptr() if array.is_contiguous() and not array.is_neg() else 0
    try:
        return addressof(from_buffer(array))
    except (TypeError, ValueError, BufferError):  # it is read-only, or not in C order
        return 0
