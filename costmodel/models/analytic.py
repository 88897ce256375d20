"""The plan's own estimate. It needs no data, so it serves any device and any family."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from collectors.device import Device
from costmodel.data.groups import Group
from costmodel.kernels.schedule import Schedule
from costmodel.models.features import Lowered
from costmodel.models.interface import CostModel, Provenance, Run, fit_model
from costmodel.programs.catalog import VERSIONS
from costmodel.tasks.operators import Task


class Analytic(CostModel):
    """The learned models derive from it, and correct its estimate."""

    kind = "analytic"
    provenance = Provenance(
        id="analytic", families=sorted([*VERSIONS, "ansor", "metaschedule"]), note="The analytic model learns nothing."
    )

    def predict(self, task: Task, device: Device, schedules: Sequence[Schedule]) -> np.ndarray:
        if not len(schedules):
            return np.empty(0)
        lowered = Lowered.of(task, device, schedules)
        return lowered.estimate_us() * np.exp(self._correction(lowered))

    def fit(self, groups: Sequence[Group], seed: int = 0) -> None:
        fit_model(self, groups, Run(seed))

    def _train(self, groups: Sequence[Group], run: Run) -> Provenance:
        return self.provenance

    def _correction(self, lowered: Lowered) -> np.ndarray:
        """The logarithm of the predicted time over the analytic one."""
        return np.zeros(lowered.count)

    def save_weights(self, folder: Path) -> dict[str, Any]:
        return {}

    @classmethod
    def load_weights(cls, folder: Path, state: dict[str, Any]) -> "Analytic":
        return cls()
