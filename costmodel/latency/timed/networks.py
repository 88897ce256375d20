"""A whole network's measured time, beside what is estimated for each of its launches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from costmodel.devices.gpu import Gpu
from costmodel.kernels.library import LibraryKernel
from costmodel.latency.folded_graph import FoldedGraph
from costmodel.latency.graph_model import PlannedGraph
from costmodel.latency.kernel_times import kernel_predictions
from costmodel.latency.launch_graph import LaunchGraph
from costmodel.latency.operations import READ_BACK, EagerTrace
from costmodel.latency.plan_times import PlanTimes
from costmodel.latency.timeline import idle_times_us, with_waits_us
from costmodel.models.library.model import LibraryModelLike


class Timing(NamedTuple):
    """A row of a table of whole networks."""

    name: str
    architecture: str
    gpu: Gpu
    measured_us: float
    graph: FoldedGraph
    issue_us: np.ndarray  # the host's time before each launch

    @classmethod
    def of(cls, name: str, architecture: str, gpu: Gpu, measured_us: float, trace: EagerTrace) -> "Timing":
        launches = LaunchGraph.of(trace)
        return cls(name, architecture, gpu, measured_us, FoldedGraph.of(launches), launches.issue_us)

    def idle_us(self, node_us: np.ndarray) -> np.ndarray:
        """How long the GPU waits for the host before each launch, if the nodes take so long."""
        nodes = self.graph.node_of_launch
        reads_back = np.array([launch.operator == READ_BACK for launch in self.graph.launches])
        return idle_times_us(self.issue_us, node_us[nodes], reads_back[nodes].tolist())

    def totals_us(self, node_us: np.ndarray) -> np.ndarray:
        """The total and the ends of its interval, from the same three for each node."""
        return with_waits_us(node_us[:, self.graph.node_of_launch], self.idle_us(node_us[0])).sum(1)


@dataclass(frozen=True)
class TimedNetwork:
    timing: Timing
    planned: PlannedGraph
    idle_us: float  # if the kernels take as long as planned


def plan_networks(timings: Sequence[Timing]) -> list[TimedNetwork]:
    networks = {}
    for gpu, kernels, rows_by_position in _shared_kernels(timings):
        shared = PlanTimes.of(kernels, gpu)
        for position, rows in rows_by_position.items():
            timing = timings[position]
            times = shared.only(rows)
            planned = PlannedGraph(timing.graph, gpu, times)
            networks[position] = TimedNetwork(timing, planned, timing.idle_us(times.estimate_us).sum())
    return [networks[position] for position in range(len(timings))]


def predict_nodes(timings: Sequence[Timing], model: LibraryModelLike) -> list[np.ndarray]:
    """For each network, three rows by a model of kernels: its nodes' times, and the ends of their intervals."""
    times_us: dict[int, np.ndarray] = {}
    for gpu, kernels, rows_by_position in _shared_kernels(timings):
        predictions = kernel_predictions(kernels, gpu, model)
        shared_us = np.array([(each.time_us, each.low_us, each.high_us) for each in predictions]).T
        times_us |= {position: shared_us[:, rows] for position, rows in rows_by_position.items()}
    return [times_us[position] for position in range(len(timings))]


def _shared_kernels(timings: Sequence[Timing]) -> Iterator[tuple[Gpu, list[LibraryKernel], dict[int, list[int]]]]:
    """Networks share many kernels. Yields each GPU, its distinct kernels, and which of them each timing has."""
    for gpu in {timing.gpu.name: timing.gpu for timing in timings}.values():
        rows: dict[LibraryKernel, int] = {}
        rows_by_position = {
            position: [rows.setdefault(kernel, len(rows)) for kernel in timing.graph.kernels]
            for position, timing in enumerate(timings)
            if timing.gpu.name == gpu.name
        }
        yield gpu, list(rows), rows_by_position
