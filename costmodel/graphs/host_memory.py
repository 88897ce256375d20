"""Memory in huge pages for what a CPU graph streams through, since each new small page stalls the prefetcher."""

import ctypes
import mmap
from contextlib import suppress

import torch

from costmodel.kernels.plan import round_up

HUGE_PAGE_BYTES = 2 << 20
SLAB_BYTES = 64 << 20  # only what is written takes memory
LINE_BYTES = 64

_idle_arenas: list[torch.Tensor] = []


def huge_pages(size_bytes: int) -> torch.Tensor:
    """Bytes that start on a huge page, and that are in such pages where the system allows."""
    memory = mmap.mmap(-1, round_up(size_bytes, HUGE_PAGE_BYTES) + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    with suppress(OSError):  # the kernel was built without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    start = -whole.data_ptr() % HUGE_PAGE_BYTES
    return whole[start : start + size_bytes]


class Slabs:
    """Keeps tensors one after another, so that small ones also share huge pages. A slab lives as long as any in it."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Of a tensor with one axis."""
        if tensor.nbytes > len(self._free):
            self._free = huge_pages(max(SLAB_BYTES, tensor.nbytes))
        kept = self._free[: tensor.nbytes].view(tensor.dtype).copy_(tensor)
        self._free = self._free[round_up(tensor.nbytes, LINE_BYTES) :]
        return kept


class HostArena:
    """Lends memory for one call on the CPU. All graphs and shapes share it, but calls that overlap do not."""

    def __init__(self, size_bytes: int) -> None:
        try:
            arena = _idle_arenas.pop()
        except IndexError:
            arena = None
        if arena is None or arena.nbytes < size_bytes:
            arena = huge_pages(round_up(size_bytes, HUGE_PAGE_BYTES))
        self._arena = arena

    def __enter__(self) -> torch.Tensor:
        return self._arena

    def __exit__(self, *_: object) -> None:
        _idle_arenas.append(self._arena)


def release_freed_memory() -> None:
    """Compiling runs the network in PyTorch, and glibc would keep the memory that this used for good."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
