"""What every strategy does, and the limits that they share."""

from collections.abc import Sequence
from typing import Protocol

from costmodel.kernels.schedule import Schedule

MAX_POOL = 4096  # the candidates that one batch is chosen among
MAX_OBSERVATIONS = 256  # that a Gaussian process is fitted to, since its cost is cubic in them
FIRST_GAIN = 0.1  # the share of the best time that a second trial is assumed to save, where no model can say

Latencies = Sequence[float | None]  # None for a program that failed


class SearchStrategy(Protocol):
    def ask(self, count: int) -> list[Schedule]:
        """Up to `count` schedules that it has neither given nor been told about."""

    def tell(self, schedules: Sequence[Schedule], latencies_us: Latencies) -> None: ...

    def expected_gain(self) -> float:
        """The share of the best time that one more trial should save."""


def diminishing_gain(trials: int) -> float:
    """The expected gain of a strategy that has no estimate of its own."""
    return FIRST_GAIN / (1 + trials)
