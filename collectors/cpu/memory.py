"""Memory between guard pages, so that a program which strays from its buffers crashes instead of passing."""

import ctypes
import mmap
from contextlib import suppress

import numpy as np

ALIGNMENT = 64
CANARY = 0xFB
HUGE_PAGES_FROM = 4 << 20  # where NumPy asks for them too, so that kernels are timed on memory like their callers'

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class GuardedMemory:
    def __init__(self, size_bytes: int) -> None:
        page = mmap.PAGESIZE
        inner = -(-max(size_bytes, 1) // page) * page
        mapping = mmap.mmap(-1, inner + 2 * page, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if size_bytes >= HUGE_PAGES_FROM:
            with suppress(OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(mapping, np.uint8)
        self._pages = whole[page:-page]
        start = (inner - size_bytes) // ALIGNMENT * ALIGNMENT
        self.bytes = self._pages[start : start + size_bytes]
        self.address: int = self._pages.ctypes.data + start
        self._margins = self._pages[:start], self._pages[start + size_bytes :]
        for margin in self._margins:
            margin[:] = CANARY
        for guard in (whole[:page], whole[-page:]):
            _mprotect(guard.ctypes.data, page, 0)

    def make_read_only(self) -> None:
        _mprotect(self._pages.ctypes.data, self._pages.size, mmap.PROT_READ)

    def margins_intact(self) -> bool:
        """Whether the bytes between the buffer and its guard pages are unwritten."""
        return all((margin == CANARY).all() for margin in self._margins)
