"""Search in the order of a ranking."""

from collections.abc import Sequence

import numpy as np

from costmodel.kernels.schedule import Schedule
from costmodel.search.strategies.listed import ListedSearch, lowest_first


class RankedSearch(ListedSearch):
    """Follows a cost model's ranking, and learns nothing."""

    def __init__(self, candidates: Sequence[Schedule], predicted_us: np.ndarray, random: np.random.Generator) -> None:
        super().__init__(candidates, random)
        self._log_predicted = np.log(predicted_us)

    @classmethod
    def in_order(cls, schedules: Sequence[Schedule]) -> "RankedSearch":
        """Gives the schedules in the order that they already have."""
        return cls(schedules, np.arange(1.0, len(schedules) + 1), np.random.default_rng(0))

    def _choose(self, untried: np.ndarray, count: int) -> np.ndarray:
        return lowest_first(untried, self._log_predicted)[:count]
