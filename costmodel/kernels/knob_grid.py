"""Every combination of some knobs' values, which may be too many to list."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from costmodel.kernels.schedule import Knob, Schedule

MAX_LISTED = 100_000
SAMPLE_SIZE = 4096  # of a grid that has more
MAX_DRAWS = 1_000_000  # in the search for that many allowed combinations

Allows = Callable[[Schedule], bool]


class KnobGrid:
    def __init__(self, family: str, knobs: Mapping[str, Sequence[Knob]]) -> None:
        self.family = family
        self.values = {name: list(dict.fromkeys(values)) for name, values in knobs.items()}
        self.listable = math.prod(map(len, self.values.values())) <= MAX_LISTED

    def __contains__(self, schedule: Schedule) -> bool:
        if schedule.keys() != self.values.keys():
            return False
        return all(schedule[name] in values for name, values in self.values.items())

    def schedules(self, allows: Allows) -> list[Schedule]:
        """All the allowed schedules, or a fixed sample of them if the grid is too large to list."""
        if self.listable:
            return list(filter(allows, map(self._schedule, itertools.product(*self.values.values()))))
        allowed = filter(allows, map(self._schedule, self._draws()))
        return list(dict.fromkeys(itertools.islice(allowed, SAMPLE_SIZE)))

    def _schedule(self, combination: Iterable[Knob]) -> Schedule:
        return Schedule.of(self.family, **dict(zip(self.values, combination, strict=True)))

    def _draws(self) -> Iterator[tuple[Knob, ...]]:
        random = np.random.default_rng(0)
        for _ in range(MAX_DRAWS // SAMPLE_SIZE):
            columns = []
            for values in self.values.values():
                columns.append([values[index] for index in random.integers(len(values), size=SAMPLE_SIZE)])
            yield from zip(*columns, strict=True)
