"""A neural model and trees, averaged. They err on different programs, so the blend has fewer false favourites."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from collectors.device import Device
from costmodel.data.groups import Group
from costmodel.kernels.schedule import Schedule
from costmodel.models.errors import ModelError
from costmodel.models.features import PlannedSchedules
from costmodel.models.interface import CostModel, Run, fit_model
from costmodel.models.neural import NeuralModel
from costmodel.models.provenance import Provenance
from costmodel.models.registry import model_class
from costmodel.models.storage import State
from costmodel.models.trees import Trees
from costmodel.tasks.operators import Task

NETWORKS = ("mlp", "transformer", "gnn")


class Blend(CostModel):
    """Predicts the geometric mean of its two members' times.

    Args:
        network: The kind of its neural model.
        trees: The most trees to grow.
        **settings: The neural model's.
    """

    kind = "blend"

    def __init__(self, network: str = "transformer", trees: int = Trees.trees, **settings: Any) -> None:
        self.neural = _neural_class(network)(**settings)
        self.trees = Trees(trees=trees)

    @classmethod
    def of(cls, neural: NeuralModel, trees: Trees) -> Self:
        """The blend of two models that were trained on the same programs."""
        blend = cls(neural.kind)
        blend.neural = neural
        blend.trees = trees
        blend.provenance = blend._joint_provenance()
        return blend

    def predict(self, task: Task, device: Device, schedules: Sequence[Schedule]) -> np.ndarray:
        planned = PlannedSchedules(task, device, schedules)
        return np.sqrt(self.neural.predict(task, device, planned) * self.trees.predict(task, device, planned))

    def fit(self, groups: Sequence[Group], seed: int = 0) -> None:
        fit_model(self, groups, Run(seed))

    def save_weights(self, folder: Path) -> State:
        return {
            "network": self.neural.kind,
            "neural": self.neural.save_weights(folder),
            "trees": self.trees.save_weights(folder),
        }

    @classmethod
    def load_weights(cls, folder: Path, state: State) -> Self:
        neural = _neural_class(state["network"]).load_weights(folder, state["neural"])
        return cls.of(neural, Trees.load_weights(folder, state["trees"]))

    def neural_member(self) -> NeuralModel:
        """The member that a transfer adapts, since trees cannot be fine-tuned."""
        if not self.neural.provenance.id:  # a saved blend stores one provenance for both members
            self.neural.provenance = self.provenance
        return self.neural

    def _train(self, groups: Sequence[Group], run: Run) -> Provenance:
        fit_model(self.neural, groups, run)
        fit_model(self.trees, groups, replace(run, watch=None))  # the curves are the neural model's
        return self._joint_provenance()

    def _joint_provenance(self) -> Provenance:
        """In log time the blend's error is the mean of its members', so its intervals are the mean of theirs."""
        neural = self.neural.provenance
        trees = self.trees.provenance
        intervals = {
            family: np.sqrt(np.multiply(ends, trees.intervals.get(family, ends))).tolist()
            for family, ends in neural.intervals.items()
        }
        note = f"The {self.neural.kind}: {neural.note} The trees: {trees.note}"
        return replace(neural, id=neural.id + trees.id, note=note, intervals=intervals)


def _neural_class(kind: str) -> type[NeuralModel]:
    if kind not in NETWORKS:
        raise ModelError(f"network is {kind!r}, but must be one of {', '.join(NETWORKS)}")
    found = model_class(kind)
    assert issubclass(found, NeuralModel)
    return found
