"""Runs a tuned C program on a caller's arrays."""

import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from collectors.builder import Binary
from collectors.cpu.launcher import CpuLauncher
from collectors.program import Launch, Pointer, Scratch
from costmodel.kernels.parameters import Parameter

LINE_BYTES = 64


class CpuBackend:
    def __init__(self, binary: Binary, launch: Launch, parameters: Sequence[Parameter]) -> None:
        self._launcher = CpuLauncher(binary, launch)
        slots = {a.buffer: slot for slot, a in enumerate(launch.arguments) if isinstance(a, Pointer)}
        self._steps = [(slots[at], parameter, parameter.role) for at, parameter in enumerate(parameters)]
        self._per_thread = threading.local()  # calls release the GIL, so they can overlap

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        packed = getattr(self._per_thread, "packed", None) or self._first_call()
        given, results, alive, copied_back = iter(arrays), [], [], []
        for slot, parameter, role in self._steps:
            if role == "input" or role == "inout":
                original = next(given)
                array = view = original if isinstance(original, np.ndarray) else original.numpy(force=True)
                flags = view.flags
                if not (flags.c_contiguous and flags.aligned):
                    array = view.copy()
                if role == "inout":
                    if not flags.writeable:
                        raise ValueError(f"{parameter.name} is read-only, but the kernel updates it")
                    results.append(original)
                    copied_back += [(view, array)] * (array is not view)
            else:
                array = (np.zeros if role == "accumulator" else np.empty)(parameter.shape, parameter.dtype)
                of_numpy = not arrays or isinstance(arrays[0], np.ndarray)
                results.append(array if of_numpy else sys.modules["torch"].from_numpy(array))
            packed[slot] = array.ctypes.data
            alive.append(array)
        self._launcher.entry(packed)
        for view, array in copied_back:
            view[...] = array
        return results

    def _first_call(self) -> Any:
        mine = self._per_thread
        mine.scratch = []

        def address(scratch: Scratch) -> int:
            mine.scratch.append(memory := np.zeros(scratch.size_bytes + LINE_BYTES, np.uint8))
            return memory.ctypes.data + -memory.ctypes.data % LINE_BYTES

        mine.packed = self._launcher.pack([0] * len(self._steps), address)
        return mine.packed
