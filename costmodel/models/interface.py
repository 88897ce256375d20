"""What every cost model does, and the folder that it is saved as."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from collectors.device import Device
from collectors.errors import UserError
from collectors.files import write_text
from collectors.progress import Progress, silent
from costmodel.data.groups import Group
from costmodel.kernels.schedule import Schedule
from costmodel.models.validation import ANY_FAMILY, Intervals, calibrate, folds, validation_split
from costmodel.tasks.operators import Task

FORMAT = 1
DESCRIPTION_FILE = "model.json"


class ModelError(UserError, ValueError):
    """A model cannot be found, read or trained."""


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What a model has seen, so that nothing it was trained on is reported as a test."""

    id: str = ""
    tasks: list[str] = field(default_factory=list)
    sizes: list[list[int]] = field(default_factory=list)  # of those tasks
    dtypes: list[str] = field(default_factory=list)
    families: list[str] = field(default_factory=list)
    devices: dict[str, str] = field(default_factory=dict)  # name: description
    programs: int = 0
    seed: int = 0
    note: str = ""
    intervals: Intervals = field(default_factory=dict)

    def after(self, groups: Sequence[Group], seed: int, note: str, intervals: Intervals) -> "Provenance":
        """Once these groups have been learned too."""
        return Provenance(
            id=uuid.uuid4().hex,
            tasks=sorted({*self.tasks, *(group.task.name for group in groups)}),
            sizes=sorted(map(list, {*map(tuple, self.sizes), *(group.task.extents for group in groups)})),
            dtypes=sorted({*self.dtypes, *(str(group.task.dtype) for group in groups)}),
            families=sorted({*self.families, *(schedule.family for group in groups for schedule in group.schedules)}),
            devices=self.devices | {group.device.name: group.device.json for group in groups},
            programs=self.programs + sum(len(group.schedules) for group in groups),
            seed=seed,
            note=note,
            intervals=intervals,
        )


@dataclass(frozen=True)
class Run:
    seed: int = 0
    progress: Progress = silent
    checkpoint: Path | None = None


class CostModel(ABC):
    """Predicts latencies. Ranking by them is what a search does, so there is no separate score.

    A subclass defines `predict`; `fit` if it learns; and `save_weights` and `load_weights` if it is to be stored.
    """

    provenance = Provenance()

    @abstractmethod
    def predict(self, task: Task, device: Device, schedules: Sequence[Schedule]) -> np.ndarray:
        """Microseconds for each schedule."""

    def fit(self, groups: Sequence[Group], seed: int = 0) -> None:  # noqa: B027
        """Learns from scratch. Each group has a `task`, a `device`, `schedules` and their `latency_us`."""

    def save_weights(self, folder: Path) -> dict[str, Any]:
        """Writes the weights, and returns what `load_weights` needs besides, which must be JSON."""
        raise ModelError(f"{self.kind} cannot be saved, since it does not define save_weights")

    @classmethod
    def load_weights(cls, folder: Path, state: dict[str, Any]) -> "CostModel":
        raise ModelError(f"{cls.__name__} does not define load_weights")

    @property
    def kind(self) -> str:
        return f"{type(self).__module__}.{type(self).__name__}"

    def interval(self, schedules: Sequence[Schedule], predicted_us: np.ndarray) -> np.ndarray:
        """The low and the high end of each prediction's 90% interval. NaN for a model that was never calibrated."""
        known = self.provenance.intervals
        usual = known.get(ANY_FAMILY, [np.nan, np.nan])
        return predicted_us * np.reshape([known.get(schedule.family, usual) for schedule in schedules], (-1, 2)).T

    def save(self, folder: Path | str) -> None:
        # The description comes last, so that a folder which has one is whole.
        Path(folder).mkdir(parents=True, exist_ok=True)
        state = self.save_weights(Path(folder))
        description = {"format": FORMAT, "kind": self.kind, "provenance": asdict(self.provenance), "state": state}
        write_text(Path(folder) / DESCRIPTION_FILE, json.dumps(description) + "\n")

    def _train(self, groups: Sequence[Group], run: Run) -> Provenance:
        """Fits twice: without some tasks, whose errors give the intervals, and then on all."""
        plan, intervals = folds(groups), {}
        if plan.by:
            train, held_out = validation_split(groups, plan)
            self.fit(train, run.seed)
            intervals = calibrate(held_out, [self.predict(g.task, g.device, g.schedules) for g in held_out])
        self.fit(groups, run.seed)
        return Provenance().after(groups, run.seed, plan.note, intervals)


def fit_model(model: CostModel, groups: Sequence[Group], run: Run | None = None) -> CostModel:
    """Trains it, calibrates it, and notes what it has seen."""
    if not groups:
        raise ModelError("there are no measurements to train on")
    model.provenance = model._train(groups, run or Run())
    return model


def require_positive(**settings: Any) -> None:
    for name, value in settings.items():
        whole = name != "learning_rate"
        if isinstance(value, bool) or not isinstance(value, int if whole else int | float) or not value > 0:
            raise ModelError(f"{name} is {value!r}, but must be a positive {'whole ' if whole else ''}number")
