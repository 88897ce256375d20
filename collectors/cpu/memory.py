"""Memory between guard pages, so that a program which strays from its buffers crashes instead of passing."""

import ctypes
import math
import mmap
from contextlib import suppress

import numpy as np

ALIGNMENT = 64
CANARY = 0xFB
# NumPy asks for huge pages from this size on too, so kernels are timed on memory like their callers'.
MIN_HUGE_PAGE_BYTES = 4 << 20
PROT_NONE = 0

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class GuardedMemory:
    """A buffer that ends as near to the upper guard page as its alignment allows. Canaries fill both margins.

    | guard page | margin | bytes | margin | guard page |
    """

    def __init__(self, size_bytes: int) -> None:
        page = mmap.PAGESIZE
        usable_bytes = math.ceil(max(size_bytes, 1) / page) * page
        mapping = mmap.mmap(-1, page + usable_bytes + page, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if size_bytes >= MIN_HUGE_PAGE_BYTES:
            with suppress(OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(mapping, np.uint8)
        self._pages = whole[page:-page]
        start = (usable_bytes - size_bytes) // ALIGNMENT * ALIGNMENT
        end = start + size_bytes
        self.bytes = self._pages[start:end]
        self.address: int = self._pages.ctypes.data + start
        self._margins = (self._pages[:start], self._pages[end:])
        for margin in self._margins:
            margin[:] = CANARY
        for guard in (whole[:page], whole[-page:]):
            _mprotect(guard.ctypes.data, page, PROT_NONE)

    def make_read_only(self) -> None:
        _mprotect(self._pages.ctypes.data, self._pages.size, mmap.PROT_READ)

    def margins_intact(self) -> bool:
        """Whether the bytes between the buffer and its guard pages are unwritten."""
        return all((margin == CANARY).all() for margin in self._margins)
