"""The plan's own estimate. It needs no data, so it serves any device and any family."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from collectors.progress import Progress, silent
from costmodel.data.groups import Group
from costmodel.kernels.catalog import FAMILIES
from costmodel.models.features import Lowered
from costmodel.models.interface import CostModel, Provenance


class Analytic(CostModel):
    kind = "analytic"
    provenance = Provenance(id="analytic", families=sorted(FAMILIES), note="The analytic model learns nothing.")

    def fit(
        self, train: Sequence[Group], validation: Sequence[Group] = (), *, seed: int = 0, progress: Progress = silent
    ) -> None:
        """Leaves the provenance as it is: no task has been seen."""

    def _fit(self, train: Sequence[Group], validation: Sequence[Group], seed: int, progress: Progress) -> str:
        return self.provenance.note

    def _correction(self, lowered: Lowered) -> np.ndarray:
        return np.zeros(lowered.count)

    def _save(self, folder: Path) -> dict[str, Any]:
        return {}

    @classmethod
    def restore(cls, folder: Path, description: dict[str, Any]) -> "Analytic":
        return cls()
