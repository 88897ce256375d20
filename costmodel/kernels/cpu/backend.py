"""Runs a tuned C program on a caller's arrays."""

import sys
import threading
from collections.abc import Sequence
from ctypes import addressof, c_char
from typing import Any

import numpy as np

from collectors.builder import Binary
from collectors.cpu.launcher import CpuLauncher
from collectors.program import Launch, Pointer, Scratch
from costmodel.kernels.parameters import Parameter

LINE_BYTES = 64

from_buffer: Any = c_char.from_buffer


class CpuBackend:
    def __init__(self, binary: Binary, launch: Launch, parameters: Sequence[Parameter]) -> None:
        self._launcher = CpuLauncher(binary, launch)
        slots = {a.buffer: slot for slot, a in enumerate(launch.arguments) if isinstance(a, Pointer)}
        self._steps = [(slots[at], p.role, p, p.dtype.alignment) for at, p in enumerate(parameters)]
        self._per_thread = threading.local()  # calls release the GIL, so they can overlap

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        packed = getattr(self._per_thread, "packed", None) or self._first_call()
        given, results, copies = iter(arrays), [], []
        for slot, role, parameter, alignment in self._steps:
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
                array = (np.empty if role == "output" else np.zeros)(parameter.shape, parameter.dtype)
                address = addressof(from_buffer(array))
                of_numpy = not arrays or isinstance(arrays[0], np.ndarray)
                results.append(array if of_numpy else sys.modules["torch"].from_numpy(array))
            packed[slot] = address
        self._launcher.entry(packed)
        for role, view, dense in copies:
            if role == "inout":
                view[...] = dense
        return results

    def _first_call(self) -> Any:
        mine = self._per_thread
        mine.scratch = []

        def address(scratch: Scratch) -> int:
            mine.scratch.append(memory := np.zeros(scratch.size_bytes + LINE_BYTES, np.uint8))
            return memory.ctypes.data + -memory.ctypes.data % LINE_BYTES

        mine.packed = self._launcher.pack([0] * len(self._steps), address)
        return mine.packed


def _address(array: Any) -> int:
    """0 unless it is plainly dense. NumPy's own `ctypes.data` takes as long as a small kernel."""
    if not isinstance(array, np.ndarray):
        return array.data_ptr() if array.is_contiguous() and not array.is_neg() else 0
    try:
        return addressof(from_buffer(array))
    except (TypeError, ValueError, BufferError):  # it is read-only, or not in C order
        return 0
