"""What every cost model does, and the folder that it is saved as."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from collectors.device import Device
from collectors.errors import UserError
from collectors.files import write_text
from collectors.progress import Progress, silent
from costmodel.data.groups import Group
from costmodel.kernels.schedule import Schedule
from costmodel.models.features import Lowered
from costmodel.tasks.operators import Task

FORMAT = 1
DESCRIPTION_FILE = "model.json"


class ModelError(UserError, ValueError):
    """A model cannot be found, read or trained."""


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What a model has seen, so that nothing it was trained on is reported as a test."""

    id: str = ""
    tasks: list[str] = field(default_factory=list)  # validation tasks too
    families: list[str] = field(default_factory=list)
    devices: dict[str, str] = field(default_factory=dict)  # name: description
    programs: int = 0
    seed: int = 0
    note: str = ""


class CostModel(ABC):
    """Predicts latencies. Ranking by them is what a search does, so there is no separate score."""

    kind: ClassVar[str]
    provenance = Provenance()

    def fit(
        self, train: Sequence[Group], validation: Sequence[Group] = (), *, seed: int = 0, progress: Progress = silent
    ) -> None:
        if not train:
            raise ModelError("there are no measurements to train on")
        note = self._fit(train, validation, seed, progress)
        seen = [*train, *validation]
        self.provenance = Provenance(
            id=uuid.uuid4().hex,
            tasks=sorted({group.task.name for group in seen}),
            families=sorted({schedule.family for group in train for schedule in group.schedules}),
            devices={group.device.name: group.device.json for group in seen},
            programs=sum(len(group.schedules) for group in train),
            seed=seed,
            note=note,
        )

    def predict(self, task: Task, device: Device, schedules: Sequence[Schedule]) -> np.ndarray:
        """Microseconds for each schedule."""
        if not len(schedules):
            return np.empty(0)
        lowered = Lowered.of(task, device, schedules)
        return lowered.estimate_us() * np.exp(self._correction(lowered))

    def knows(self, family: str) -> bool:
        return family in self.provenance.families

    def save(self, folder: Path | str) -> None:
        # The description comes last, so that a folder which has one is whole.
        state = self._save(Path(folder))
        description = {"format": FORMAT, "kind": self.kind, "provenance": asdict(self.provenance), **state}
        write_text(Path(folder) / DESCRIPTION_FILE, json.dumps(description, indent=1) + "\n")

    @abstractmethod
    def _fit(self, train: Sequence[Group], validation: Sequence[Group], seed: int, progress: Progress) -> str:
        """Returns a sentence on how the length of training was chosen."""

    @abstractmethod
    def _correction(self, lowered: Lowered) -> np.ndarray:
        """The logarithm of the predicted time over the analytic one."""

    @abstractmethod
    def _save(self, folder: Path) -> dict[str, Any]:
        """Writes the weights, and returns what `restore` needs besides."""

    @classmethod
    @abstractmethod
    def restore(cls, folder: Path, description: dict[str, Any]) -> "CostModel": ...


def require_positive(**settings: Any) -> None:
    for name, value in settings.items():
        whole = name != "learning_rate"
        if isinstance(value, bool) or not isinstance(value, int if whole else int | float) or not value > 0:
            raise ModelError(f"{name} is {value!r}, but must be a positive {'whole ' if whole else ''}number")
