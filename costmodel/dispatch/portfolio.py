"""A few compiled kernels that between them serve every shape, and the choice among them for one shape."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from costmodel.data.groups import Group
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog

KERNELS = 16


def kernel_speeds(groups: Sequence[Group]) -> tuple[list[Schedule], np.ndarray]:
    """For each group and kernel, the group's best time over the kernel's best. NaN where it has no record."""
    kernels: dict[Schedule, int] = {}
    rows = []
    for group in groups:
        numbers = [kernels.setdefault(catalog.kernel_of(schedule), len(kernels)) for schedule in group.schedules]
        rows.append(pd.Series(group.latency_us.min() / group.latency_us).groupby(numbers).max())
    return list(kernels), pd.DataFrame(rows).reindex(columns=range(len(kernels))).to_numpy()


def choose_portfolio(groups: Sequence[Group], count: int = KERNELS) -> list[Schedule]:
    """Greedily: each next kernel adds most to the mean speed of the best one for each task."""
    (kernels, speeds), chosen, reached = kernel_speeds(groups), list[int](), np.zeros((len(groups), 1))
    for _ in range(min(count, len(kernels))):
        gains = np.fmax(speeds, reached).mean(0)
        gains[chosen] = -1
        chosen.append(int(np.argmax(gains)))
        reached = np.fmax(speeds[:, chosen[-1:]], reached)
    return [kernels[at] for at in chosen]
