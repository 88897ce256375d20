"""What every strategy does."""

from collections.abc import Sequence
from typing import Protocol

from costmodel.kernels.schedule import Schedule

POOL = 4096
REMEMBERED = 256
BLIND_GAIN = 0.1
Latencies = Sequence[float | None]  # None for a program that failed


class Strategy(Protocol):
    def ask(self, count: int) -> list[Schedule]:
        """Up to `count` schedules that it has neither given nor been told about."""

    def tell(self, schedules: Sequence[Schedule], latencies_us: Latencies) -> None: ...

    def expected_gain(self) -> float:
        """The share of the best time that one more trial should save."""
