"""Device memory and CuPy's pool, which hands a freed block out again at once, on the stream that allocated it."""

import weakref
from collections import defaultdict
from dataclasses import dataclass

from collectors.cpu.memory import GuardedMemory

from . import _capture
from ._contexts import runtime_device
from ._errors import CUDARuntimeError, CUresult
from ._streams import get_current_stream, synchronize_device

GARBAGE = 0x7B
MAX_GARBAGE_BYTES = 1 << 20  # touching all of a large block would take long

_blocks = []
_free_blocks = defaultdict(list)  # by device, stream and size


@dataclass(eq=False)
class Block:
    """What one cudaMalloc returned. It stays mapped after cudaFree, so that a late use is an error and no crash."""

    device: int
    memory: GuardedMemory
    is_released: bool = False

    def check_access(self, device):
        if self.is_released:
            raise CUDARuntimeError(CUresult.CUDA_ERROR_ILLEGAL_ADDRESS, "(the memory has been freed)")
        if device != self.device:
            detail = f"(GPU {device} uses memory of GPU {self.device})"
            raise CUDARuntimeError(CUresult.CUDA_ERROR_ILLEGAL_ADDRESS, detail)


class Allocation:
    """A block of the current device, which returns to the pool when the last array on it is gone."""

    def __init__(self, size_bytes):
        device = runtime_device()
        free = _free_blocks[device, get_current_stream().ptr, size_bytes]
        self.block = free.pop() if free else _malloc(device, size_bytes)
        weakref.finalize(self, free.append, self.block)


class MemoryPool:
    """Its methods concern the current device only."""

    def total_bytes(self):
        device = runtime_device()
        return sum(block.memory.bytes.size for block in _blocks if block.device == device and not block.is_released)

    def free_bytes(self):
        return sum(block.memory.bytes.size for free in self._free_lists() for block in free)

    def used_bytes(self):
        return self.total_bytes() - self.free_bytes()

    def free_all_blocks(self):
        for free in self._free_lists():
            while free:
                _capture.check_unsafe_call("cudaFree")
                synchronize_device()
                free.pop().is_released = True

    def _free_lists(self):
        return [free for (device, _, _), free in list(_free_blocks.items()) if device == runtime_device()]


def get_default_memory_pool():
    return MemoryPool()


def block_at(address):
    """None for a number that is no address on a GPU."""
    for block in _blocks:
        if 0 <= address - block.memory.address < block.memory.bytes.size:
            return block
    return None


def _malloc(device, size_bytes):
    _capture.check_unsafe_call("cudaMalloc")
    block = Block(device, GuardedMemory(size_bytes))
    block.memory.bytes[:MAX_GARBAGE_BYTES] = GARBAGE
    _blocks.append(block)
    return block
