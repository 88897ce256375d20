"""How much a search may measure."""

import math
from dataclasses import dataclass

from costmodel.search.arguments import finite_number, whole_number

DEFAULT_TRIALS = 32  # for each task


@dataclass(frozen=True)
class Budget:
    """A search ends when either limit is reached."""

    trials: float = math.inf
    seconds: float = math.inf

    @classmethod
    def of(cls, trials: int | None, seconds: float | None, tasks: int = 1) -> "Budget":
        """Checks a user's limits. With neither, each of the tasks adds the default number of trials."""
        if trials is None and seconds is None:
            return cls(DEFAULT_TRIALS * tasks)
        return cls(
            math.inf if trials is None else whole_number("trials", trials),
            math.inf if seconds is None else finite_number("seconds", seconds),
        )
