"""A few compiled kernels that between them serve every shape."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from costmodel.data.groups import Group
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog

PORTFOLIO_SIZE = 16


def choose_portfolio(groups: Sequence[Group], count: int = PORTFOLIO_SIZE) -> list[Schedule]:
    """Chooses greedily: each next kernel adds most to the mean, over the tasks, of the best chosen kernel's speed."""
    kernels, speeds = _kernel_speeds(groups)
    chosen: list[int] = []
    best_speeds = np.zeros((len(groups), 1))
    for _ in range(min(count, len(kernels))):
        mean_speeds = np.fmax(speeds, best_speeds).mean(0)
        mean_speeds[chosen] = -np.inf
        pick = int(np.argmax(mean_speeds))
        chosen.append(pick)
        best_speeds = np.fmax(speeds[:, [pick]], best_speeds)
    return [kernels[index] for index in chosen]


def _kernel_speeds(groups: Sequence[Group]) -> tuple[list[Schedule], np.ndarray]:
    """The kernels, and for each group and kernel the group's best time over the kernel's. NaN if it has no record."""
    columns: dict[Schedule, int] = {}
    rows = []
    for group in groups:
        numbers = [columns.setdefault(catalog.kernel_of(schedule), len(columns)) for schedule in group.schedules]
        rows.append(pd.Series(group.latency_us.min() / group.latency_us).groupby(numbers).max())
    return list(columns), pd.DataFrame(rows).reindex(columns=range(len(columns))).to_numpy()
