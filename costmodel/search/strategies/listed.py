"""The bookkeeping of strategies that choose from a list of all the candidates."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from costmodel.kernels.schedule import Schedule
from costmodel.search.strategies.interface import MAX_OBSERVATIONS, Latencies, diminishing_gain


class ListedSearch(ABC):
    """Tracks which candidates have been given out and measured. A subclass says which to take next, by position."""

    def __init__(self, candidates: Sequence[Schedule], random: np.random.Generator) -> None:
        self._candidates = candidates
        self._random = random
        self._positions = {schedule: position for position, schedule in enumerate(candidates)}
        self._untried = np.ones(len(candidates), bool)
        self._measured_us: dict[int, float] = {}  # by position, with NaN for a failure

    def ask(self, count: int) -> list[Schedule]:
        untried = self._random.permutation(np.flatnonzero(self._untried))
        if not len(untried):
            return []
        picks = self._choose(untried, count)
        self._untried[picks] = False
        return [self._candidates[pick] for pick in picks]

    def tell(self, schedules: Sequence[Schedule], latencies_us: Latencies) -> None:
        for schedule, latency_us in zip(schedules, latencies_us, strict=True):
            position = self._positions.get(schedule)
            if position is not None:
                self._measured_us[position] = latency_us or np.nan
                self._untried[position] = False

    def withhold(self, schedules: Sequence[Schedule]) -> None:
        """Never gives out these candidates, which another search has given out."""
        self._untried[[self._positions[schedule] for schedule in schedules]] = False

    def expected_gain(self) -> float:
        return diminishing_gain(len(self._measured_us))

    @abstractmethod
    def _choose(self, untried: np.ndarray, count: int) -> np.ndarray:
        """Up to `count` of the untried positions. They come shuffled, so a stable sort breaks ties at random."""

    @property
    def _given_count(self) -> int:
        """How many candidates it has given out or been told about."""
        return int((~self._untried).sum())

    def _observations(self) -> tuple[np.ndarray, np.ndarray]:
        """The positions and latencies to learn from, the fastest first. Of many, the fastest and an even spread."""
        positions = np.array(list(self._measured_us), int)
        latencies_us = np.array(list(self._measured_us.values()))
        order = np.argsort(latencies_us)
        if len(order) > MAX_OBSERVATIONS:
            half = MAX_OBSERVATIONS // 2
            spread = np.linspace(half, len(order) - 1, half).astype(int)
            order = np.concatenate([order[:half], order[spread]])
        return positions[order], latencies_us[order]


def lowest_first(positions: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Sorts positions by the scores that they index. Ties keep their order."""
    return positions[np.argsort(scores[positions], kind="stable")]
