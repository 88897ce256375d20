"""Checksums of host memory, at the speed at which all threads can read it."""

import struct
from collections.abc import Iterable
from functools import cache

import numpy as np

from collectors.builder import Builder
from collectors.cpu.launcher import CpuLauncher
from collectors.device import Device
from collectors.program import Launch, Pointer, Source, Value
from costmodel.backends.cpu.isas import ISAS
from costmodel.kernels.family import device_code

CHUNK_BYTES = 16 << 10  # each has a checksum of its own, so that the keys stay in the L1 cache
MIN_CHUNKS_PER_THREAD = 16
KEYS = np.frombuffer(np.random.default_rng(0).bytes(CHUNK_BYTES), np.uint8)


class Checksum:
    """Call it for the checksum of some spans of memory, each given by its address and its size in bytes.

    A change of one 32-bit word always alters it. Any other change is missed with a chance of at most about 1 in 2^32.
    """

    def __init__(self, spans: Iterable[tuple[int, int]], device: Device) -> None:
        chunks = [
            (address + offset, min(CHUNK_BYTES, size_bytes - offset))
            for address, size_bytes in spans
            for offset in range(0, size_bytes, CHUNK_BYTES)
        ]
        self._chunks = np.array(chunks, np.int64)
        self._checksums = np.zeros((len(chunks), 2), np.uint64)
        threads = max(1, min(device.units, len(chunks) // MIN_CHUNKS_PER_THREAD))
        launch = Launch((Pointer(0), Pointer(1), Pointer(2), Value(struct.pack("2q", len(chunks), threads))))
        self._launcher = CpuLauncher(Builder().require(_source(device.isas[0])), launch)
        addresses = [array.ctypes.data for array in (self._chunks, KEYS, self._checksums)]
        self._arguments = self._launcher.pack(addresses, scratch=lambda _: 0)

    def __call__(self) -> bytes:
        self._launcher.entry(self._arguments)
        return self._checksums.tobytes()


@cache
def _source(isa: str) -> Source:
    return Source("c", device_code("cpu/checksum.c"), ISAS[isa].options)
