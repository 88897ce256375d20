"""Every combination of some knobs' values, which may be too many to list."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from costmodel.kernels.schedule import Knob, Schedule

MAX_LISTED = 100_000
SAMPLE = 4096
MOST_DRAWS = 1_000_000

Allows = Callable[[Schedule], bool]


class KnobGrid:
    def __init__(self, family: str, knobs: Mapping[str, Sequence[Knob]]) -> None:
        self.family, self.values = family, {name: list(dict.fromkeys(values)) for name, values in knobs.items()}
        self.listable = math.prod(map(len, self.values.values())) <= MAX_LISTED

    def __contains__(self, schedule: Schedule) -> bool:
        return schedule.keys() == self.values.keys() and all(schedule[k] in v for k, v in self.values.items())

    def schedules(self, allows: Allows) -> list[Schedule]:
        """All that are allowed, or a fixed sample of them."""
        rows = itertools.product(*self.values.values()) if self.listable else self._draws()
        allowed = filter(allows, (Schedule.of(self.family, **dict(zip(self.values, r, strict=True))) for r in rows))
        return list(dict.fromkeys(itertools.islice(allowed, None if self.listable else SAMPLE)))

    def _draws(self) -> Iterator[tuple[Knob, ...]]:
        random = np.random.default_rng(0)
        for _ in range(MOST_DRAWS // SAMPLE):
            columns = [
                [values[at] for at in random.integers(len(values), size=SAMPLE)] for values in self.values.values()
            ]
            yield from zip(*columns, strict=True)
