"""Random search."""

from collections.abc import Sequence

import numpy as np

from costmodel.kernels.schedule import Schedule
from costmodel.search.strategies.interface import BLIND_GAIN, REMEMBERED, Latencies


class ListedSearch:
    """Keeps track of a list of candidates. By itself it picks at random, which is the baseline."""

    def __init__(self, candidates: Sequence[Schedule], random: np.random.Generator) -> None:
        self._candidates, self._random = candidates, random
        self._position = {schedule: position for position, schedule in enumerate(candidates)}
        self._untried = np.ones(len(candidates), bool)
        self._measured: dict[int, float] = {}  # NaN for a failure

    def ask(self, count: int) -> list[Schedule]:
        untried = self._random.permutation(np.flatnonzero(self._untried))
        picks = self._choose(untried, count) if len(untried) else untried
        self._untried[picks] = False
        return [self._candidates[pick] for pick in picks]

    def tell(self, schedules: Sequence[Schedule], latencies_us: Latencies) -> None:
        for schedule, latency_us in zip(schedules, latencies_us, strict=True):
            if (position := self._position.get(schedule)) is not None:
                self._measured[position], self._untried[position] = latency_us or np.nan, False

    def expected_gain(self) -> float:
        return BLIND_GAIN / (1 + len(self._measured))

    def _choose(self, untried: np.ndarray, count: int) -> np.ndarray:
        """`untried` is shuffled."""
        return untried[:count]

    def _remembered(self) -> tuple[np.ndarray, np.ndarray]:
        """Positions and latencies, the fastest first. Of many, the fastest and a spread of the others."""
        tried, latencies = np.array(list(self._measured), int), np.array(list(self._measured.values()))
        order = np.argsort(latencies)
        if len(order) > REMEMBERED:
            half = REMEMBERED // 2
            order = np.concatenate([order[:half], order[np.linspace(half, len(order) - 1, half).astype(int)]])
        return tried[order], latencies[order]
