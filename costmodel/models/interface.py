"""What every cost model does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from collectors.device import Device
from collectors.files import typed_path
from collectors.progress import Progress, silent
from costmodel.data.groups import Group
from costmodel.kernels.schedule import Schedule
from costmodel.models.curves import Watch
from costmodel.models.errors import ModelError
from costmodel.models.provenance import Provenance
from costmodel.models.storage import State, write_model
from costmodel.models.validation import ANY_FAMILY, Intervals, assign_folds, fit_intervals, validation_split
from costmodel.tasks.operators import Task

RANKING_NOTE = "It only ranks, so it has no intervals."


@dataclass(frozen=True)
class Run:
    """How one training run is seeded, watched and resumed."""

    seed: int = 0
    progress: Progress = silent
    checkpoint: Path | None = None  # a file that a neural model writes after each epoch, and resumes from
    watch: Watch | None = None  # is told of each point of the learning curves


class CostModel(ABC):
    """Predicts the latencies of a task's schedules. For a model that only ranks them, see `RankingModel`.

    A subclass defines `predict`; `fit` if it learns; and `save_weights` and `load_weights` if it is to be stored.

    Example:
        class SmallTilesFirst(costmodel.CostModel):
            def predict(self, task, device, schedules):
                return np.array([schedule["bm"] * schedule["bn"] for schedule in schedules], float)

        costmodel.tune("linear-8x2048x1536", device="h100", model=SmallTilesFirst())
    """

    provenance = Provenance()
    predicts_latency: bool = True  # if not, only the order of what `predict` returns means anything

    @property
    def kind(self) -> str:
        """The name under which the model is stored. For a user's model it is the import path of the class."""
        return f"{type(self).__module__}.{type(self).__name__}"

    @abstractmethod
    def predict(self, task: Task, device: Device, schedules: Sequence[Schedule]) -> np.ndarray:
        """Returns the latency of each schedule of the task on the device, in microseconds."""

    def fit(self, groups: Sequence[Group], seed: int = 0) -> None:  # noqa: B027
        """Learns from scratch.

        Args:
            groups: The measurements. Each has a `task`, a `device`, `schedules` and their `latency_us`.
            seed: For whatever is random in training.
        """

    def interval(self, schedules: Sequence[Schedule], predicted_us: np.ndarray) -> np.ndarray:
        """Returns the 90% interval of each prediction: a row of low ends, and a row of high ends.

        They are NaN for a model that was never calibrated.

        Args:
            schedules: As given to `predict`.
            predicted_us: What `predict` returned.
        """
        by_family = self.provenance.intervals if self.predicts_latency else {}
        pooled = by_family.get(ANY_FAMILY, [np.nan, np.nan])
        factors = [by_family.get(schedule.family, pooled) for schedule in schedules]
        return predicted_us * np.reshape(factors, (-1, 2)).T

    def save(self, folder: Path | str) -> None:
        """Writes the model into a folder, which `costmodel.load_model` opens. It replaces only one of its own kind."""
        write_model(typed_path(folder), self.kind, self.provenance, self.save_weights)

    def save_weights(self, folder: Path) -> State:
        """Writes the weights into the folder, and returns what `load_weights` needs besides, which must be JSON."""
        raise ModelError(f"{self.kind} cannot be saved, since it does not define save_weights")

    @classmethod
    def load_weights(cls, folder: Path, state: State) -> "CostModel":
        """Returns the model whose `save_weights` wrote the folder's files and returned `state`."""
        raise ModelError(f"{cls.__name__} does not define load_weights")

    def _train(self, groups: Sequence[Group], run: Run) -> Provenance:
        """Fits twice: without one fold, whose errors give the intervals, and then on everything.

        Our own models override this, since they validate while they train.
        """
        folds = assign_folds(groups)
        intervals: Intervals = {}
        if not self.predicts_latency:
            self.fit(groups, run.seed)
            return Provenance().after(groups, run.seed, RANKING_NOTE, intervals)
        if folds.by:
            training, held_out = validation_split(groups, folds)
            self.fit(training, run.seed)
            intervals = held_out_intervals(self, held_out)
        self.fit(groups, run.seed)
        return Provenance().after(groups, run.seed, folds.note, intervals)


class RankingModel(CostModel):
    """A cost model that gives each schedule a score, and no time. It is trained, scored and searched with as any other.

    A subclass defines `score` in place of `predict`.

    Example:
        class LargeTilesFirst(costmodel.RankingModel):
            def score(self, task, device, schedules):
                return [schedule["bm"] * schedule["bn"] for schedule in schedules]
    """

    predicts_latency = False

    @abstractmethod
    def score(self, task: Task, device: Device, schedules: Sequence[Schedule]) -> ArrayLike:
        """Returns a number for each schedule, which is higher for a faster one. It may have any scale and sign."""

    def predict(self, task: Task, device: Device, schedules: Sequence[Schedule]) -> np.ndarray:
        """Returns positive numbers that are lower for a higher score. They are not times."""
        return costs_of(np.asarray(self.score(task, device, schedules), float))


def costs_of(scores: np.ndarray) -> np.ndarray:
    """Stand-ins for times, in the scores' order. No finite score overflows, and `scores_of` gives it back."""
    return np.exp(-np.arcsinh(scores))


def scores_of(costs: np.ndarray) -> np.ndarray:
    return np.sinh(-np.log(costs))


def require_latencies(model: CostModel) -> CostModel:
    if not model.predicts_latency:
        raise ModelError(f"the {model.kind} model only ranks schedules, and this needs a model that predicts times")
    return model


def fit_model(model: CostModel, groups: Sequence[Group], run: Run | None = None) -> CostModel:
    """Trains the model in place, calibrates its intervals, records what it has seen, and returns it."""
    if not groups:
        raise ModelError("there are no measurements to train on")
    model.provenance = model._train(groups, run or Run())
    return model


def held_out_intervals(model: CostModel, held_out: Sequence[Group]) -> Intervals:
    """The intervals that follow from the model's errors on programs that it has not seen."""
    predicted_us = [model.predict(group.task, group.device, group.schedules) for group in held_out]
    return fit_intervals(held_out, np.concatenate(predicted_us))
