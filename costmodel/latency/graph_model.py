"""The graph model, which corrects the kernels' plans by what it has learned from whole networks' times."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

from costmodel.devices.gpu import Gpu
from costmodel.kernels.library import Convolution
from costmodel.latency.folded_graph import SHAPE_FEATURES, FoldedGraph
from costmodel.latency.graph_network import UNKNOWN_WORD, GraphNetwork, Nodes
from costmodel.latency.launch_graph import LaunchGraph
from costmodel.latency.plan_times import PlanTimes
from costmodel.models.library.prediction import KernelPrediction
from costmodel.models.library.rates import Rates
from costmodel.models.network import seeded
from costmodel.models.provenance import Provenance
from costmodel.models.storage import State, read_description, write_model
from costmodel.models.weights_file import read_weights, write_weights
from costmodel.shipped import shipped

KIND = "network graph"
SOURCE = "graph model"  # of the rows that it has corrected
MEMBERS = 3
FEATURES = len(SHAPE_FEATURES) + 3  # with the shares of three parts in the planned time
HALF_DTYPES = {"float16", "bfloat16"}
# The factor by which a new GPU's overall speed may differ from its plans'. It is rounded from what
# `benchmarks/graph_model.py calibrate` finds.
DEVICE_SPREAD = 1.2


@dataclass(frozen=True, kw_only=True)
class GraphSettings:
    width: int = 48
    rounds: int = 1
    epochs: int = 15
    learning_rate: float = 6e-3
    shrinkage: float = 0.02  # the weight in the loss of the mean squared logarithm of the factors


@dataclass(frozen=True)
class PlannedGraph:
    """A forward pass on a GPU, with the times of each node."""

    graph: FoldedGraph
    gpu: Gpu
    times: PlanTimes


def is_like_training(graph: LaunchGraph, gpu: Gpu) -> bool:
    """Whether it convolves 16-bit images on NVIDIA's tensor cores, as the networks that the graph model saw do."""
    kernels = [launch.kernel for launch in graph.launches]
    dtypes = {each.dtype for each in kernels if isinstance(each, Convolution) and each.height > 1}
    return gpu.maker == "nvidia" and any(Rates(gpu, dtype).uses_tensor_cores for dtype in dtypes & HALF_DTYPES)


class GraphModel:
    """An ensemble of graph networks."""

    def __init__(self, settings: GraphSettings, words: Sequence[str]) -> None:
        self.settings = settings
        self.spread = 1.0  # the factor from a total to each end of its 90% interval, on a GPU that it has seen
        self.new_gpu_shift = 0.0  # is added to the logarithm of every factor on any other GPU
        self.provenance = Provenance()
        self._words = {word: UNKNOWN_WORD + 1 + position for position, word in enumerate(words)}
        self.members = torch.nn.ModuleList(
            GraphNetwork(1 + len(words), FEATURES, settings.width, settings.rounds) for _ in range(MEMBERS)
        )

    def nodes(self, planned: PlannedGraph) -> Nodes:
        graph, times = planned.graph, planned.times
        words = [(*own, gpu_word(planned.gpu)) for own in graph.words]
        parts_us = np.stack([times.serial_us, times.on_chip_us, times.memory_us], 1)
        shares = parts_us / times.estimate_us[:, None]
        return Nodes(
            words=torch.tensor([[self._words.get(word, UNKNOWN_WORD) for word in row] for row in words]),
            values=torch.from_numpy(np.hstack([graph.shapes, shares])).float(),
            estimate_us=torch.from_numpy(times.estimate_us).float(),
            least_us=torch.from_numpy(times.least_us).float(),
            counts=torch.from_numpy(graph.counts).float(),
            network=torch.zeros(len(words), dtype=torch.long),
            edges=torch.from_numpy(graph.edges),
        )

    @torch.no_grad()
    def times_us(self, planned: PlannedGraph) -> np.ndarray:
        """Three rows: the corrected time of each node, and the ends of its interval."""
        nodes = self.nodes(planned)
        shift = 0.0 if gpu_word(planned.gpu) in self._words else self.new_gpu_shift
        node_us = torch.stack([nodes.scaled_us(member(nodes) + shift) for member in self.members]).mean(0).numpy()
        spread = self.spread_on(planned.gpu)
        return np.stack([node_us, node_us / spread, node_us * spread], dtype=float)

    def spread_on(self, gpu: Gpu) -> float:
        """On a GPU that it has not seen, the error of the network and that of the GPU add up as independent ones."""
        if gpu_word(gpu) in self._words:
            return self.spread
        return float(np.exp(np.hypot(np.log(self.spread), np.log(DEVICE_SPREAD))))

    def corrected(
        self, launches: LaunchGraph, predictions: Sequence[KernelPrediction], gpu: Gpu
    ) -> list[KernelPrediction]:
        """Takes and returns a prediction for each launch. One of a kernel that was timed on this GPU stands."""
        graph = FoldedGraph.of(launches)
        node_us = self.times_us(PlannedGraph(graph, gpu, PlanTimes.of(graph.kernels, gpu)))
        launch_us = node_us.T[graph.node_of_launch].tolist()
        return [
            prediction
            if prediction.source == "model"
            else replace(prediction, time_us=time_us, low_us=low_us, high_us=high_us, source=SOURCE)
            for prediction, (time_us, low_us, high_us) in zip(predictions, launch_us, strict=True)
        ]

    def save(self, folder: Path) -> None:
        write_model(folder, KIND, self.provenance, self._save_weights)

    def _save_weights(self, folder: Path) -> State:
        return {
            "settings": asdict(self.settings),
            "words": list(self._words),
            "spread": self.spread,
            "new_gpu_shift": self.new_gpu_shift,
            "sha256": write_weights(folder, self.members),
        }

    @classmethod
    def load(cls, folder: Path) -> "GraphModel":
        description = read_description(folder)
        state = description.state
        with seeded(0):  # the caller's random numbers stay as they are
            model = cls(GraphSettings(**state["settings"]), state["words"])
        read_weights(folder, model.members, state["sha256"])
        model.spread = state["spread"]
        model.new_gpu_shift = state["new_gpu_shift"]
        model.provenance = description.provenance
        return model


def gpu_word(gpu: Gpu) -> str:
    return f"gpu={gpu.name}"


@cache
def shipped_graph_model() -> GraphModel:
    return GraphModel.load(shipped("datasets") / "models" / "networks" / "graph")
