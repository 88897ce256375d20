"""Search strategies. They ask and are told, and never touch a device or a file."""

import itertools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from threadpoolctl import threadpool_limits

from collectors.measurement import Measurement
from costmodel.kernels.schedule import Schedule
from costmodel.search.surrogate import Residuals

POOL = 4096  # the candidates that one batch is chosen among
REMEMBERED = 256  # the surrogate's cost is cubic in this


class Strategy(Protocol):
    def ask(self, count: int) -> list[Schedule]:
        """Up to `count` schedules that it has not been told about."""

    def tell(self, schedules: Sequence[Schedule], results: Sequence[Measurement]) -> None: ...


class RandomSearch:
    """The baseline."""

    def __init__(self, candidates: Sequence[Schedule], random: np.random.Generator) -> None:
        self._untried = dict.fromkeys(candidates[index] for index in random.permutation(len(candidates)))

    def ask(self, count: int) -> list[Schedule]:
        return list(itertools.islice(self._untried, count))

    def tell(self, schedules: Sequence[Schedule], results: Sequence[Measurement]) -> None:
        for schedule in schedules:
            self._untried.pop(schedule, None)


class GuidedSearch:
    """Starts from a cost model's ranking, and learns from each measurement where that model is wrong on this task."""

    def __init__(
        self,
        candidates: Sequence[Schedule],
        predicted_us: np.ndarray,
        features: np.ndarray,
        random: np.random.Generator,
    ) -> None:
        self._candidates, self._random = candidates, random
        self._position = {schedule: position for position, schedule in enumerate(candidates)}
        self._prior, self._features = np.log(predicted_us), _standardised(features)
        self._measured: dict[int, float] = {}  # log time, NaN for a failure

    def tell(self, schedules: Sequence[Schedule], results: Sequence[Measurement]) -> None:
        for schedule, result in zip(schedules, results, strict=True):
            if schedule in self._position:
                self._measured[self._position[schedule]] = np.log(result.latency_us or np.nan)

    def ask(self, count: int) -> list[Schedule]:
        untried = self._random.permutation(np.setdiff1d(np.arange(len(self._candidates)), list(self._measured)))
        pool = untried[np.argsort(self._prior[untried], kind="stable")[:POOL]]
        tried, times = self._lessons()
        # Threads would gain nothing at this size, and would still be spinning when the next timing starts.
        with threadpool_limits(1, "blas"):
            residuals = Residuals(self._features[tried], times - self._prior[tried])
            picks = residuals.most_promising(self._features[pool], self._prior[pool], min(count, len(pool)))
        return [self._candidates[pool[pick]] for pick in picks]

    def _lessons(self) -> tuple[np.ndarray, np.ndarray]:
        tried, times = np.array(list(self._measured), int), np.array(list(self._measured.values()))
        if np.isnan(times).all():
            return tried[:0], times[:0]
        # To steer away from its neighbours a failure counts as the slowest time seen. That number goes nowhere else.
        times = np.nan_to_num(times, nan=np.nanmax(times))
        kept = np.argsort(times)[np.unique(np.linspace(0, len(times) - 1, REMEMBERED).astype(int))]
        return tried[kept], times[kept]


def _standardised(features: np.ndarray) -> np.ndarray:
    """Scaled so that two random candidates lie about 1 apart. A feature that a family lacks takes the mean."""
    centred = np.nan_to_num(features - np.nanmean(features, 0))
    spread = centred.std(0)
    varying = centred[:, spread > 1e-3] / spread[spread > 1e-3]
    return varying / np.sqrt(2 * max(1, varying.shape[1]))
