"""Times CUDA graphs between events. A plain launch is never timed, since a stall on the host would count."""

from collections.abc import Callable, Sequence
from typing import Literal

import cupy as cp
import numpy as np

from collectors.bench import REPLAYS, Replay
from collectors.builder import Binary
from collectors.cuda import driver
from collectors.cuda.launcher import load_function
from collectors.cuda.memory import fill, pointer_to
from collectors.device import Target

MIN_EVICTION_BYTES = 128 << 20
EVICTION_LOAD_BYTES = 16
EVICTION_THREADS = 512
BLOCKS_PER_SM = 8  # of the harness's kernels that sweep memory
HOLD_US = 40  # about what the eviction takes, and twice what the host needs to queue a replay
MAX_HOLD_US = 2000
HOLD_DECAY = 15 / 16

# What keeps the GPU busy while the host queues a replay.
LeadIn = Literal["evict", "hold", "earlier work"]
Enqueue = Callable[[], object]


class CudaTimer:
    """One stream, perhaps confined to some SMs, and the means to time graphs on it.

    The target's GPU must be the current device.
    """

    def __init__(self, target: Target, harness: Binary) -> None:
        self._target = target
        self._harness = harness
        if target.partition_sms:
            self.stream = cp.cuda.Stream.from_external(driver.ConfinedStream(target.ordinal, target.partition_sms))
        else:
            self.stream = cp.cuda.Stream(non_blocking=True)
        eviction_bytes = max(MIN_EVICTION_BYTES, 2 * target.device.l2_bytes)
        with self.stream:
            self._eviction_buffer = fill(cp.empty(eviction_bytes, np.uint8), 0, self.stream)
            self.word = cp.empty(4, np.uint8)  # where the harness's kernels leave their result
        self._evict = self.harness_launch(
            "evict",
            BLOCKS_PER_SM * target.device.units,
            EVICTION_THREADS,
            pointer_to(self._eviction_buffer),
            np.uint64(eviction_bytes // EVICTION_LOAD_BYTES).tobytes(),
            pointer_to(self.word),
        )
        self._events = [(cp.cuda.Event(), cp.cuda.Event()) for _ in range(REPLAYS + 1)]
        self._queued: list[tuple[int, bool]] = []  # each replay's launches, and whether it stalled
        self._extra_hold_us = 0  # grows while the host is too slow

    def harness_launch(self, name: str, blocks: int, threads: int, *arguments: bytes) -> Enqueue:
        function = load_function(self._harness.path, name, (threads,), 0, self._target.ordinal)
        return function.bind((blocks,), arguments, self.stream.ptr)

    def capture(self, launches: Sequence[Enqueue]) -> Enqueue:
        """The launches as one graph."""
        self.stream.begin_capture()
        try:
            for launch in launches:
                launch()
        finally:
            graph = self.stream.end_capture()
        graph.upload(self.stream)
        return lambda: graph.launch(self.stream)

    def queue(self, graph: Enqueue, launches: int, lead_in: LeadIn) -> None:
        """Queues one timed replay of a graph that holds so many launches."""
        if lead_in == "evict":
            self._evict()
            self._hold(self._extra_hold_us)
        elif lead_in == "hold":
            self._hold(self._extra_hold_us + HOLD_US)
        start, stop = self._events[len(self._queued)]
        start.record(self.stream)
        graph()
        stop.record(self.stream)
        # Until the GPU reaches `start`, nothing that the host did can lie between the two events.
        stalled = start.done
        self._queued.append((launches, stalled))
        if stalled and lead_in != "earlier work":
            self._extra_hold_us = min(2 * self._extra_hold_us + HOLD_US, MAX_HOLD_US)

    def collect(self) -> list[Replay]:
        """Waits for the queued replays."""
        self.stream.synchronize()
        replays = [
            Replay(1e3 * cp.cuda.get_elapsed_time(*events) / launches, stalled)
            for events, (launches, stalled) in zip(self._events, self._queued, strict=False)
        ]
        self._queued = []
        self._extra_hold_us = int(HOLD_DECAY * self._extra_hold_us)
        return replays

    def _hold(self, duration_us: int) -> None:
        if duration_us:
            cycles = np.uint64(duration_us * self._target.device.clock_mhz)
            self.harness_launch("hold", 1, 1, cycles.tobytes())()
