"""How much a search may measure."""

import math
import operator
from dataclasses import dataclass

DEFAULT_TRIALS = 32  # for each task


@dataclass(frozen=True)
class Budget:
    """A search ends when either limit is reached."""

    trials: float = math.inf
    seconds: float = math.inf

    @classmethod
    def of(cls, trials: int | None, seconds: float | None, tasks: int = 1) -> "Budget":
        """Checks a user's limits. With neither, each of the tasks adds the default number of trials."""
        if trials is not None and operator.index(trials) < 0:
            raise ValueError(f"trials is {trials}, but must be 0 or more")
        if seconds is not None and not 0 <= seconds < math.inf:
            raise ValueError(f"seconds is {seconds}, but must be a finite number, 0 or more")
        if seconds is None:
            return cls(DEFAULT_TRIALS * tasks if trials is None else int(trials))
        return cls(math.inf if trials is None else int(trials), float(seconds))
