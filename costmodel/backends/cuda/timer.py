"""Times calls that queue work on PyTorch's current stream, by the method of the records."""

import statistics
from collections.abc import Sequence
from functools import cache

import cupy as cp
import torch

from collectors.bench import REPLAYS
from collectors.builder import Builder
from collectors.collector import harness_source
from collectors.cuda.bench import CudaTimer
from collectors.device import Target
from costmodel.backends.timing import Call, Sampler


class GraphTimer:
    """Captures the calls in a CUDA graph, and replays it between two events with L2 emptied first."""

    def __init__(self, target: Target) -> None:
        previous = cp.cuda.get_current_stream()
        self._timer = CudaTimer(target, Builder().require(harness_source(target.device)))
        previous.use()
        self._stream = torch.cuda.ExternalStream(self._timer.stream.ptr, target.ordinal)

    def sampler(self, calls: Sequence[Call]) -> Sampler:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            calls[0]()  # lets cuDNN choose its algorithm, which it cannot do during a capture
            graph.capture_begin()
            results = [call() for call in calls]  # kept, so that each call writes memory of its own
            graph.capture_end()

        def sample() -> float:
            for _ in range(REPLAYS):
                self._timer.queue(replay, len(results), "evict")
            replays = self._timer.collect()
            undisturbed = [replay for replay in replays if not replay.stalled]
            return statistics.median(replay.launch_us for replay in undisturbed or replays)

        def replay() -> None:
            cp.cuda.runtime.graphLaunch(graph.raw_cuda_graph_exec(), self._timer.stream.ptr)

        return sample


@cache
def graph_timer(target: Target) -> GraphTimer:
    return GraphTimer(target)
