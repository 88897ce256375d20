"""A schedule: a kernel family and a value for each of its knobs."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

Knob = int | float | str
Knobs = Mapping[str, Any]  # a value for each knob, or an array of them for many schedules at once

FIXED = "fixed"  # the knob of a schedule whose sizes are compiled in; no space lists it


@dataclass(frozen=True)
class Schedule(Mapping[str, Any]):
    """One way to run a task. It reads as a mapping from each knob's name to its value.

    Example:
        >>> schedule = Schedule.of("simt", bm=64, bn=32)
        >>> schedule.family, schedule["bm"]
        ('simt', 64)
    """

    family: str
    knobs: tuple[tuple[str, Knob], ...]
    # Only for a program that TVM logged: its steps as JSON, with a knob's name in the place of each decision.
    skeleton: bytes = field(default=b"", repr=False, kw_only=True)

    @classmethod
    def of(cls, family: str, /, **knobs: Knob) -> "Schedule":
        return cls(family, tuple(sorted(knobs.items())))

    @staticmethod
    @lru_cache(maxsize=1 << 16)
    def from_json(family: str, text: str) -> "Schedule":
        return Schedule.of(family, **json.loads(text))

    @cached_property
    def json(self) -> str:
        """The knobs as records store them. Equal schedules give equal text."""
        return json.dumps(self._values, separators=(",", ":"))

    @cached_property
    def form(self) -> tuple[Any, ...]:
        """All that is not a number: the family, the knobs' names, and their values that are words."""
        if self.skeleton:
            return self.family, self.skeleton
        return self.family, *(f"{name}={value}" if isinstance(value, str) else name for name, value in self.knobs)

    @property
    def fixed(self) -> bool:
        """Whether its task's sizes are compiled in."""
        return FIXED in self._values

    def with_fixed_sizes(self) -> "Schedule":
        return Schedule.of(self.family, **{**self._values, FIXED: 1})

    @cached_property
    def _values(self) -> dict[str, Knob]:
        return dict(self.knobs)

    def __getitem__(self, knob: str) -> Any:
        return self._values[knob]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self.knobs)

    def __str__(self) -> str:
        return f"{self.family}({', '.join(f'{name}={value}' for name, value in self.knobs)})"


def as_knob(value: Any) -> Knob:
    """Turns another tool's parameter, which may be anything, into a number or a word."""
    if isinstance(value, int | np.integer | np.bool_):
        return int(value)
    if isinstance(value, float | np.floating) and np.isfinite(value):
        return float(value)
    return str(value)


def by_form(schedules: Sequence[Schedule]) -> Iterator[tuple[str, np.ndarray, dict[str, np.ndarray]]]:
    """The schedules in sets that differ only in numbers: each set's family, positions and knobs."""
    positions = defaultdict(list)
    for position, schedule in enumerate(schedules):
        positions[schedule.form].append(position)
    for (family, *_), rows in positions.items():
        yield family, np.array(rows), knob_columns([schedules[row] for row in rows])


def knob_columns(schedules: Sequence[Schedule]) -> dict[str, np.ndarray]:
    """An array of values for each knob. The schedules must have the same knobs."""
    values = zip(*(schedule._values.values() for schedule in schedules), strict=True)
    return {name: np.array(column) for name, column in zip(schedules[0], values, strict=True)}
