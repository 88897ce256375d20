"""Checks and times C programs."""

import ctypes
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from collectors.bench import Replay
from collectors.builder import Binary, Executable
from collectors.check_data import POISON_BYTE, Buffer, CheckData, relative_error
from collectors.cpu.launcher import CpuLauncher
from collectors.cpu.memory import GuardedMemory
from collectors.device import Target
from collectors.measurement import CacheMode
from collectors.program import Scratch

STALL_SHARE = 0.05  # of a replay, spent waiting for a core


class CpuBench:
    faults: tuple[type[Exception], ...] = ()  # a fault on a CPU is a signal

    def __init__(self, target: Target, harness: Binary) -> None:
        self._threads = target.device.units
        self._harness = ctypes.CDLL(harness.path)
        self._harness.probe_us.restype = self._harness.replay_us.restype = ctypes.c_double
        pointer = ctypes.c_void_p
        self._harness.replay_us.argtypes = [pointer, pointer, ctypes.c_int, pointer, ctypes.c_long, ctypes.c_int]
        self._filler = np.ones(4 * target.device.l2_bytes, np.uint8)

    def load(self, data: CheckData, cache: CacheMode) -> None:
        self._copies: list[list[GuardedMemory]] = []
        self._scratch: dict[Scratch, GuardedMemory] = {}
        self._buffers, self._cold = data.buffers, cache is CacheMode.COLD
        self._copies = data.copies(cache, _allocate)

    def prepare(self, program: Executable) -> None:
        """The host is the device, so nothing can be done ahead."""

    def select(self, program: Executable) -> None:
        self._launchers = [CpuLauncher(binary, launch) for binary, launch in program.steps]
        self._scratch = {need: self._scratch_memory(need) for _, launch in program.steps for need in launch.scratch}
        self._calls = [
            [
                (
                    launcher.entry,
                    launcher.pack([m.address for m in copy], lambda need: self._scratch[need].address),
                    launch.once,
                )
                for launcher, (_, launch) in zip(self._launchers, program.steps, strict=True)
            ]
            for copy in self._copies
        ]

    def launch_once(self) -> None:
        for entry, packed, _ in self._calls[0]:
            entry(packed)

    def take_error(self) -> float:
        errors = [0.0 if memory.margins_intact() else np.inf for memory in self._scratch.values()]
        for buffer, memory in zip(self._buffers, self._copies[0], strict=True):
            if buffer.expected is not None:
                got = memory.bytes.view(buffer.dtype)
                errors.append(relative_error(got, buffer) if memory.margins_intact() else np.inf)
                _fill(memory, buffer)
        return max(errors)

    def replay(self, count: int, meanwhile: Callable[[], None] = lambda: None) -> list[Replay]:
        if not self._cold:
            self._replay()
        return [self._replay() for _ in range(count)]

    def probe_us(self) -> float:
        return float(self._harness.probe_us(self._threads))

    def clocks(self, *, fresh: bool = False) -> None:
        return None

    def _replay(self) -> Replay:
        for copy in self._copies:
            for buffer, memory in zip(self._buffers, copy, strict=True):
                if buffer.updated:
                    _fill(memory, buffer)
        timed = [(entry, packed) for calls in self._calls for entry, packed, once in calls if not once]
        addresses = ctypes.c_void_p * len(timed)
        entries = addresses(*(ctypes.cast(entry, ctypes.c_void_p) for entry, _ in timed))
        arguments = addresses(*(ctypes.addressof(packed) for _, packed in timed))
        filler = self._filler.ctypes.data, self._filler.size if self._cold else 0
        queued_us, cpu_s = _queued_us(), time.process_time()
        total_us = self._harness.replay_us(entries, arguments, len(timed), *filler, self._threads)
        idle_us = total_us - 1e6 * (time.process_time() - cpu_s)  # stopped, or swapped out
        return Replay(total_us / len(self._calls), max(_queued_us() - queued_us, idle_us) > STALL_SHARE * total_us + 20)

    def _scratch_memory(self, need: Scratch) -> GuardedMemory:
        # Exactly the size asked for, so that a program which needs more than it declares is caught.
        memory = self._scratch.get(need) or GuardedMemory(need.size_bytes)
        if not need.zeroed:
            memory.bytes[:] = POISON_BYTE["f"]
        return memory


def _allocate(buffer: Buffer) -> GuardedMemory:
    memory = GuardedMemory(buffer.size_bytes)
    _fill(memory, buffer)
    if buffer.expected is None:
        memory.make_read_only()
    return memory


def _fill(memory: GuardedMemory, buffer: Buffer) -> None:
    memory.bytes[:] = (
        POISON_BYTE[buffer.dtype.kind] if buffer.initial is None else buffer.initial.ravel().view(np.uint8)
    )


def _queued_us() -> float:
    """How long this process's threads have been ready to run without a core."""
    total_ns = 0
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # the thread has ended, or this kernel keeps no such count
            total_ns += int((thread / "schedstat").read_bytes().split()[1])
    return total_ns / 1e3
