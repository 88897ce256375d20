"""Device memory as plain bytes. Only copies and fills are used, so CuPy never has a kernel of its own to compile."""

from typing import Any

import cupy as cp
import numpy as np

from collectors.check_data import POISON_BYTE
from collectors.program import Scratch


def upload(array: np.ndarray, stream: Any) -> Any:
    memory = cp.empty(array.nbytes, np.uint8)
    memory.set(np.ascontiguousarray(array).reshape(-1).view(np.uint8), stream)
    stream.synchronize()  # the host array may be a temporary
    return memory


def fill(memory: Any, byte: int, stream: Any) -> Any:
    memory.data.memset_async(byte, memory.nbytes, stream)
    return memory


class ScratchPool:
    """The working memory of one stream. Two launches that may overlap need a pool each."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._memory: dict[str, Any] = {}

    def address(self, scratch: Scratch) -> int:
        memory = self._memory.get(scratch.name)
        if memory is None or memory.nbytes < scratch.size_bytes:
            memory = self._memory[scratch.name] = fill(cp.empty(max(scratch.size_bytes, 16), np.uint8), 0, self._stream)
        return int(memory.data.ptr)

    def poison(self, scratch: Scratch) -> None:
        """So that what an earlier program left there cannot make a wrong one look right."""
        self.address(scratch)
        fill(self._memory[scratch.name], POISON_BYTE["f"], self._stream)
