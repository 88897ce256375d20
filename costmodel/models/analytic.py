"""The plan's own estimate of a latency, which the learned models correct."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from collectors.device import Device
from costmodel.data.groups import Group
from costmodel.kernels.schedule import Schedule
from costmodel.models.features import Lowered
from costmodel.models.interface import CostModel, Run
from costmodel.models.provenance import Provenance
from costmodel.models.storage import State
from costmodel.programs.catalog import VERSIONS
from costmodel.tasks.operators import Task

FOREIGN_FAMILIES = ("ansor", "metaschedule", "triton_gemm")  # other tools' programs that are given a plan


class Analytic(CostModel):
    """Predicts each plan's estimate. It needs no data, so it serves any device, and any family that has a plan."""

    kind = "analytic"
    provenance = Provenance(
        id="analytic",
        families=sorted([*VERSIONS, *FOREIGN_FAMILIES]),
        note="The analytic model learns nothing.",
    )

    def predict(self, task: Task, device: Device, schedules: Sequence[Schedule]) -> np.ndarray:
        return Lowered.of(task, device, schedules).estimate_us()

    def save_weights(self, folder: Path) -> State:
        return {}

    @classmethod
    def load_weights(cls, folder: Path, state: State) -> "Analytic":
        return cls()

    def _train(self, groups: Sequence[Group], run: Run) -> Provenance:
        return self.provenance


def corrected_estimate_us(lowered: Lowered, log_correction: Callable[[Lowered], np.ndarray]) -> np.ndarray:
    """A learned model's prediction. `log_correction` gives the logarithm of each latency over its estimate."""
    if lowered.count == 0:
        return np.empty(0)
    return lowered.estimate_us() * np.exp(log_correction(lowered))
