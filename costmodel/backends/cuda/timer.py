"""Times calls that queue work on PyTorch's current stream, by the method of the records."""

import statistics
import threading
from collections.abc import Sequence
from functools import cache

import cupy as cp
import torch

from collectors.bench import REPLAYS
from collectors.builder import Builder
from collectors.cuda.timer import CudaTimer
from collectors.device import Target
from collectors.platforms import platform_of
from costmodel.backends.timing import Call, Sampler


class GraphTimer:
    """Captures the calls in a CUDA graph, and replays it between two events with L2 emptied first."""

    def __init__(self, target: Target) -> None:
        harness = Builder().require(platform_of(target.device).harness(target.device))
        self._device = torch.device("cuda", target.ordinal)
        with torch.cuda.device(self._device):
            self._timer = CudaTimer(target, harness)
        self._stream = torch.cuda.ExternalStream(self._timer.stream.ptr, self._device)
        self._lock = threading.Lock()  # all users share the stream and its events

    def sampler(self, calls: Sequence[Call]) -> Sampler:
        graph = torch.cuda.CUDAGraph()
        with self._lock, torch.cuda.device(self._device):
            torch.cuda.synchronize()  # the calls' inputs may still be written on another stream
            with torch.cuda.stream(self._stream):
                calls[0]()  # lets cuDNN choose its algorithm, which it cannot do during a capture
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    results = [call() for call in calls]  # held, so that each call writes memory of its own
                finally:
                    graph.capture_end()
            self._stream.synchronize()

        def replay() -> None:
            cp.cuda.runtime.graphLaunch(graph.raw_cuda_graph_exec(), self._timer.stream.ptr)

        def sample(_keep_alive: object = calls) -> float:
            with self._lock, torch.cuda.device(self._device):
                for _ in range(REPLAYS):
                    self._timer.queue(replay, len(results), "evict")
                replays = self._timer.collect()
            undisturbed = [replay for replay in replays if not replay.stalled]
            return statistics.median(replay.launch_us for replay in undisturbed or replays)

        return sample


@cache
def graph_timer(target: Target) -> GraphTimer:
    return GraphTimer(target)
