"""Device memory as plain bytes. Only copies and fills are used, so CuPy never has a kernel of its own to compile."""

from collections.abc import Sequence
from typing import Any

import cupy as cp
import numpy as np

from collectors.cuda.function import address_argument
from collectors.program import Scratch

MIN_SCRATCH_BYTES = 16


def upload(array: np.ndarray, stream: Any) -> Any:
    memory = cp.empty(array.nbytes, np.uint8)
    memory.set(np.ascontiguousarray(array).reshape(-1).view(np.uint8), stream)
    stream.synchronize()  # the host array may be a temporary
    return memory


def fill(memory: Any, byte: int, stream: Any) -> Any:
    memory.data.memset_async(byte, memory.nbytes, stream)
    return memory


def pointer_to(memory: Any) -> bytes:
    """As a kernel's argument."""
    return address_argument(memory.data.ptr)


class ScratchPool:
    """The working memory of the programs that are measured on one stream."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._memory: dict[tuple[str, bool], Any] = {}

    def reserve(self, needs: Sequence[Scratch]) -> dict[Scratch, Any]:
        """The memory for each need. It stays valid while it is held, even if the pool has to grow."""
        for need in needs:
            key = need.name, need.zeroed
            if key not in self._memory or self._memory[key].nbytes < need.size_bytes:
                self._memory[key] = fill(cp.empty(max(need.size_bytes, MIN_SCRATCH_BYTES), np.uint8), 0, self._stream)
        return {need: self._memory[need.name, need.zeroed] for need in needs}
