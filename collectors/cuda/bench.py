"""Checks and times CUDA programs. Only graphs are timed, never plain launches."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal

import cupy as cp
import numpy as np

from collectors.bench import REPLAYS, Replay
from collectors.builder import Binary, Executable
from collectors.check_data import POISON_BYTE, Buffer, CheckData
from collectors.cuda import driver
from collectors.cuda.launcher import CUDA_ERRORS, CudaLauncher
from collectors.cuda.memory import ScratchPool, fill, upload
from collectors.cuda.nvml import ClockReader
from collectors.device import Target
from collectors.measurement import CacheMode, Clocks

LEAST_FILLER_BYTES = 128 << 20
HOLD_US = 40  # about what the eviction takes, and twice what the host needs to queue a replay
LONGEST_HOLD_US = 2000
NOT_PROBED = Replay(0, stalled=True)
COMPARISON = {"f": "f", "V": "bf", "i": "i", "u": "i"}  # by NumPy's kind of dtype

LeadIn = Literal["evict", "hold", "earlier work"]


class CudaTimer:
    """One stream, perhaps confined to some SMs, and the means to time graphs on it."""

    def __init__(self, target: Target, harness: Binary) -> None:
        self.device = target.device
        cp.cuda.Device(target.ordinal).use()
        self._filler = cp.empty(max(LEAST_FILLER_BYTES, 2 * self.device.l2_bytes), np.uint8)
        self.word = cp.empty(4, np.uint8)
        module = cp.RawModule(path=harness.path)
        self._function = cache(lambda name: module.get_function(name).kernel)
        if target.partition_sms:
            self.stream = cp.cuda.ExternalStream(driver.confined_stream(target.ordinal, target.partition_sms))
        else:
            self.stream = cp.cuda.Stream(non_blocking=True)
        self.stream.use()
        fill(self._filler, 0, self.stream)
        self._events = [(cp.cuda.Event(), cp.cuda.Event()) for _ in range(REPLAYS + 1)]
        self._queued: list[tuple[int, bool]] = []  # each replay's launches, and whether it stalled
        self._hold_us = 0

    def run(self, name: str, blocks: int, threads: int, *arguments: Any) -> None:
        self._function(name)((blocks,), (threads,), arguments, 0, self.stream)

    def graph(self, launches: Sequence[Callable[[], None]]) -> Callable[[], None]:
        self.stream.begin_capture()
        for launch in launches:
            launch()
        graph = self.stream.end_capture()
        graph.upload(self.stream)
        return lambda: graph.launch(self.stream)

    def queue(self, graph: Callable[[], None], launches: int, lead_in: LeadIn) -> None:
        """Queues one timed replay. Something must keep the GPU busy while the host does so, and `lead_in` says what."""
        if lead_in == "evict":
            count = np.uint64(self._filler.size // 16)
            self.run("evict", 8 * self.device.units, 512, self._filler, count, self.word)
        if hold_us := {"evict": self._hold_us, "hold": self._hold_us + HOLD_US, "earlier work": 0}[lead_in]:
            self.run("hold", 1, 1, np.uint64(hold_us * self.device.clock_mhz))
        start, stop = self._events[len(self._queued)]
        start.record(self.stream)
        graph()
        stop.record(self.stream)
        # Until the GPU reaches `start`, nothing that the host did can lie between the two events.
        self._queued.append((launches, stalled := start.done))
        if stalled and lead_in != "earlier work":
            self._hold_us = min(2 * self._hold_us + HOLD_US, LONGEST_HOLD_US)

    def collect(self) -> list[Replay]:
        """Waits for the queued replays."""
        self.stream.synchronize()
        queued, self._queued, self._hold_us = self._queued, [], self._hold_us * 15 // 16
        return [
            Replay(1e3 * cp.cuda.get_elapsed_time(*events) / launches, stalled)
            for events, (launches, stalled) in zip(self._events, queued, strict=False)
        ]


class CudaBench:
    faults: tuple[type[Exception], ...] = CUDA_ERRORS

    def __init__(self, target: Target, harness: Binary) -> None:
        self._target, self._timer = target, CudaTimer(target, harness)
        self._stream = self._timer.stream
        self._clocks = ClockReader(target.hardware)

        def probe() -> None:
            self._timer.run("probe", target.device.units, 128, np.float32(0.5), self._timer.word)

        probe()  # loads the function, which cannot happen during a capture
        self._probe, self._last_probe = self._timer.graph([probe]), NOT_PROBED

    def load(self, data: CheckData, cache: CacheMode) -> None:
        self._copies: list[list[Any]] = []
        self._initial: dict[Buffer, Any] = {}
        self._expected: dict[Buffer, Any] = {}
        self._buffers, self._cold, self._scratch = data.buffers, cache is CacheMode.COLD, ScratchPool(self._stream)
        self._initial = {b: upload(b.initial, self._stream) for b in self._buffers if b.initial is not None}
        self._expected = {b: upload(b.expected, self._stream) for b in self._buffers if b.expected is not None}
        self._copies = data.copies(cache, lambda buffer: self._fill(cp.empty(buffer.size_bytes, np.uint8), buffer))
        self._addresses = [[memory.data.ptr for memory in copy] for copy in self._copies]
        self._stream.synchronize()

    def select(self, program: Executable) -> int:
        steps = [(CudaLauncher(binary, launch, self._target), launch.once) for binary, launch in program.steps]
        for need in (need for _, launch in program.steps for need in launch.scratch if not need.zeroed):
            self._scratch.poison(need)
        self._first = [launcher.bind(self._addresses[0], self._scratch.address, self._stream) for launcher, _ in steps]
        self._launches = [
            launcher.bind(addresses, self._scratch.address, self._stream)
            for addresses in self._addresses
            for launcher, once in steps
            if not once
        ]
        self._graph: Callable[[], None] | None = None
        return steps[-1][0].resident_blocks

    def launch_once(self) -> None:
        for launch in self._first:
            launch()

    def take_error(self) -> float:
        errors, timer = [], self._timer
        for buffer, memory in zip(self._buffers, self._copies[0], strict=True):
            if buffer in self._expected:
                name = f"compare_{COMPARISON[buffer.dtype.kind]}{buffer.dtype.itemsize}"
                worst = fill(timer.word, 0, self._stream)
                timer.run(
                    name, 8 * timer.device.units, 256, memory, self._expected[buffer], np.uint64(buffer.size), worst
                )
                self._fill(memory, buffer)
                errors.append(float(worst.get().view(np.float32)[0]) / buffer.scale)
        return max(errors)

    def replay(self, count: int) -> list[Replay]:
        if self._graph is None:
            self._graph = self._timer.graph(self._launches)
            if not self._cold:
                self._graph()
        for _ in range(count):
            self._restore()
            self._timer.queue(self._graph, len(self._copies), "evict" if self._cold else "hold")
        self._timer.queue(self._probe, 1, "earlier work")  # which spares it a wait of its own
        *replays, self._last_probe = self._timer.collect()
        return replays

    def probe_us(self) -> float:
        probe, self._last_probe = self._last_probe, NOT_PROBED
        for _ in range(REPLAYS):
            if probe.stalled:
                self._timer.queue(self._probe, 1, "hold")
                (probe,) = self._timer.collect()
        return probe.launch_us

    def clocks(self) -> Clocks | None:
        return self._clocks.read()

    def _restore(self) -> None:
        for index, buffer in enumerate(self._buffers):
            if buffer.updated:
                for copy in self._copies:
                    self._fill(copy[index], buffer)

    def _fill(self, memory: Any, buffer: Buffer) -> Any:
        if buffer not in self._initial:
            return fill(memory, POISON_BYTE[buffer.dtype.kind], self._stream)
        memory.data.copy_from_device_async(self._initial[buffer].data, memory.nbytes, self._stream)
        return memory
