"""A forward pass as the kernels that it launches, joined by the tensors that pass between them."""

from dataclasses import dataclass, replace

import numpy as np

from costmodel.kernels.library import Gemm
from costmodel.latency.lowering import Launch, launches_of
from costmodel.latency.operations import READ_BACK, Call, EagerTrace
from costmodel.latency.timeline import idle_times_us, issue_times_us


@dataclass(frozen=True)
class LaunchGraph:
    """Each field has an entry for each launch, in the order in which they run. It holds for any GPU."""

    launches: list[Launch]
    calls: list[Call]
    producers: list[tuple[int, ...]]  # the positions of the launches that wrote its inputs
    issue_us: np.ndarray  # the host's time since the launch before

    @classmethod
    def of(cls, trace: EagerTrace) -> "LaunchGraph":
        launches: list[Launch] = []
        calls = []
        producers = []
        last_launches: dict[int, int] = {}  # of each call that has any
        for position, call in enumerate(trace.calls):
            sources = tuple(last_launches[producer] for producer in call.producers if producer in last_launches)
            for launch in launches_of(call.operation):
                last_launches[position] = len(launches)
                launches.append(launch)
                calls.append(call)
                producers.append(sources)
                sources = (last_launches[position],)
        return cls(launches, calls, producers, issue_times_us(trace.calls))

    def idle_us(self, gpu_us: np.ndarray) -> np.ndarray:
        """How long the GPU waits for the host before each launch, if the launches take `gpu_us`."""
        return idle_times_us(self.issue_us, gpu_us, [launch.operator == READ_BACK for launch in self.launches])

    def with_tfloat32_products(self) -> "LaunchGraph":
        """As after `torch.set_float32_matmul_precision("high")`."""
        launches = [
            replace(launch, kernel=replace(launch.kernel, dtype="tfloat32"))
            if isinstance(launch.kernel, Gemm) and launch.kernel.dtype == "float32"
            else launch
            for launch in self.launches
        ]
        return replace(self, launches=launches)
