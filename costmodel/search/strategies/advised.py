"""A search among knobs that takes a model's advice for as long as the advice pays."""

from collections.abc import Sequence

import numpy as np

from costmodel.kernels.schedule import Schedule
from costmodel.search.strategies.interface import Latencies
from costmodel.search.strategies.knobs import KnobSearch

PATIENCE = 8  # trials without a gain, after which the other search has its turn
MIN_GAIN = 0.03  # of the best time so far; less is a step along a plateau


class AdvisedSearch:
    """Two searches learn from all the measurements, and only one of them knows the predictions.

    The advised one starts, and each keeps the turn while it finds faster programs. Reweighting the predictions is not
    enough: a model of other devices can rank well overall, and still lead away from this device's best programs.
    """

    def __init__(
        self, candidates: Sequence[Schedule], random: np.random.Generator, predictions_us: Sequence[np.ndarray]
    ) -> None:
        self._leading = KnobSearch(candidates, random, predictions_us=predictions_us)
        self._waiting = KnobSearch(candidates, random)
        self._best_us = np.inf
        self._trials_without_gain = 0

    def ask(self, count: int) -> list[Schedule]:
        if self._trials_without_gain >= PATIENCE:
            self._leading, self._waiting = self._waiting, self._leading
            self._trials_without_gain = 0
        picks = self._leading.ask(count)
        self._waiting.withhold(picks)
        return picks

    def tell(self, schedules: Sequence[Schedule], latencies_us: Latencies) -> None:
        self._leading.tell(schedules, latencies_us)
        self._waiting.tell(schedules, latencies_us)
        for latency_us in latencies_us:
            time_us = latency_us or np.inf
            gained = time_us < (1 - MIN_GAIN) * self._best_us
            self._trials_without_gain = 0 if gained else self._trials_without_gain + 1
            self._best_us = min(self._best_us, time_us)

    def expected_gain(self) -> float:
        return self._leading.expected_gain()
