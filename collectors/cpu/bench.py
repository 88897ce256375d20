"""Checks and times C programs."""

import ctypes
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from collectors.bench import Replay
from collectors.builder import Binary, Executable
from collectors.check_data import POISON_BYTE, Buffer, CheckData, relative_error
from collectors.cpu.launcher import CpuLauncher
from collectors.cpu.memory import GuardedMemory
from collectors.cpu.spare_copies import SpareCopies
from collectors.device import Target
from collectors.measurement import CacheMode
from collectors.program import Scratch

# A replay counts as stalled if it spent more than this share of its time, plus the margin, without a core.
STALL_SHARE = 0.05
STALL_MARGIN_US = 20  # for the clocks, which are not read at the same moment
EVICTION_L2_SIZES = 4  # each thread reads so many times its L2 cache, to empty it
SPARE_L2_SIZES = 2  # the copies of packed weights may take so many times all threads' L2 caches


class BoundLaunch(NamedTuple):
    entry: Any  # the C function
    arguments: ctypes.Array[ctypes.c_void_p]
    is_timed: bool


class CpuBench:
    faults: tuple[type[Exception], ...] = ()  # a fault on a CPU is a signal

    def __init__(self, target: Target, harness: Binary) -> None:
        self._threads = target.device.units
        self._harness = _load_harness(harness)
        self._eviction_buffer = np.ones(EVICTION_L2_SIZES * target.device.l2_bytes, np.uint8)
        self._spares = SpareCopies(SPARE_L2_SIZES * self._threads * target.device.l2_bytes)

    def load(self, data: CheckData, cache: CacheMode) -> None:
        self._copies: list[list[GuardedMemory]] = []  # frees the last task's before the next are allocated
        self._scratch: dict[Scratch, GuardedMemory] = {}
        self._buffers = data.buffers
        self._cold = cache is CacheMode.COLD
        self._copies = data.copies(cache, _allocate)

    def prepare(self, program: Executable) -> None:
        """The host is the device, so nothing can be done ahead."""

    def select(self, program: Executable) -> None:
        # They are kept, because the packed arguments point into them.
        self._launchers = [CpuLauncher(binary, launch) for binary, launch in program.steps]
        self._scratch = {need: self._scratch_memory(need) for need in program.scratch}
        prepared = {need: self._scratch[need] for need in program.prepared if self._cold}
        spares = self._spares.lay_out(prepared, len(self._copies))
        self._launches = [self._bind(program, *own) for own in zip(self._copies, spares, strict=True)]

    def launch_once(self) -> None:
        for launch in self._launches[0]:
            launch.entry(launch.arguments)
        self._spares.fill()

    def take_error(self) -> float:
        errors = [0.0 if memory.margins_intact() else np.inf for memory in self._scratch.values()]
        for buffer, memory in zip(self._buffers, self._copies[0], strict=True):
            if buffer.expected is not None:
                got = memory.bytes.view(buffer.dtype)
                errors.append(relative_error(got, buffer) if memory.margins_intact() else np.inf)
                _reset(memory, buffer)
        return max(errors)

    def replay(self, count: int, meanwhile: Callable[[], None] = lambda: None) -> list[Replay]:
        if not self._cold:
            self._replay()
        return [self._replay() for _ in range(count)]

    def probe_us(self) -> float:
        return float(self._harness.probe_us(self._threads))

    def clocks(self, *, fresh: bool = False) -> None:
        return None

    def _bind(self, program: Executable, buffers: list[GuardedMemory], spares: dict[Scratch, int]) -> list[BoundLaunch]:
        addresses = [memory.address for memory in buffers]
        scratch = {need: memory.address for need, memory in self._scratch.items()} | spares
        bound = []
        for launcher, (_, launch) in zip(self._launchers, program.steps, strict=True):
            arguments = launcher.pack(addresses, scratch.__getitem__)
            bound.append(BoundLaunch(launcher.entry, arguments, is_timed=not launch.once))
        return bound

    def _replay(self) -> Replay:
        """Runs the program once on each copy of the buffers.

        The median launch counts. The mean would carry every interrupt, and the waking of the threads for the first.
        """
        self._restore_updated_buffers()
        timed = [launch for launches in self._launches for launch in launches if launch.is_timed]
        pointers = ctypes.c_void_p * len(timed)
        entries = pointers(*(ctypes.cast(launch.entry, ctypes.c_void_p) for launch in timed))
        arguments = pointers(*(ctypes.addressof(launch.arguments) for launch in timed))
        eviction_address = self._eviction_buffer.ctypes.data
        eviction_bytes = self._eviction_buffer.size if self._cold else 0
        launch_us = (ctypes.c_double * len(self._copies))()
        steps = len(timed) // len(launch_us)

        queued_before_us = _queued_us()
        cpu_before_s = time.process_time()
        self._harness.replay(
            entries, arguments, steps, len(launch_us), launch_us, eviction_address, eviction_bytes, self._threads
        )
        wall_us = sum(launch_us)
        idle_us = wall_us - 1e6 * (time.process_time() - cpu_before_s)  # stopped, or swapped out
        queued_us = _queued_us() - queued_before_us

        stalled = max(queued_us, idle_us) > STALL_SHARE * wall_us + STALL_MARGIN_US
        return Replay(statistics.median(launch_us), stalled)

    def _restore_updated_buffers(self) -> None:
        for copy in self._copies:
            for buffer, memory in zip(self._buffers, copy, strict=True):
                if buffer.updated:
                    _reset(memory, buffer)

    def _scratch_memory(self, need: Scratch) -> GuardedMemory:
        # Exactly the size asked for, so that a program which needs more than it declares is caught.
        memory = self._scratch.get(need) or GuardedMemory(need.size_bytes)
        if not need.zeroed:
            memory.bytes[:] = POISON_BYTE["f"]
        return memory


def _load_harness(harness: Binary) -> ctypes.CDLL:
    """Loads harness.c, and declares its two functions."""
    library = ctypes.CDLL(harness.path)
    pointer = ctypes.c_void_p
    library.probe_us.restype = ctypes.c_double
    count = ctypes.c_int
    library.replay.restype = None
    library.replay.argtypes = [pointer, pointer, count, count, pointer, pointer, ctypes.c_long, count]
    return library


def _allocate(buffer: Buffer) -> GuardedMemory:
    memory = GuardedMemory(buffer.size_bytes)
    _reset(memory, buffer)
    if buffer.expected is None:
        memory.make_read_only()
    return memory


def _reset(memory: GuardedMemory, buffer: Buffer) -> None:
    """Gives a buffer its initial values, or poisons it if it has none."""
    if buffer.initial is None:
        memory.bytes[:] = POISON_BYTE[buffer.dtype.kind]
    else:
        memory.bytes[:] = buffer.initial.ravel().view(np.uint8)


def _queued_us() -> float:
    """How long this process's threads have been ready to run without a core."""
    total_ns = 0
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # the thread has ended, or this kernel keeps no such count
            _running_ns, queued_ns, _turns = (thread / "schedstat").read_bytes().split()
            total_ns += int(queued_ns)
    return total_ns / 1e3
