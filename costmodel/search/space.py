"""The schedules that a search may choose from."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from costmodel.kernels.knob_grid import Allows, KnobGrid
from costmodel.kernels.schedule import Knob, Schedule


@dataclass(frozen=True)
class SearchSpace:
    candidates: Sequence[Schedule]  # all of the space, or a sample if it has a `grid`
    allows: Allows
    grid: KnobGrid | None = None  # only if the space is too large to list

    @classmethod
    def listed(cls, candidates: Sequence[Schedule]) -> "SearchSpace":
        return cls(candidates, set(candidates).__contains__)

    def values(self) -> Mapping[str, Mapping[str, Sequence[Knob]]]:
        """For each family and knob, its values in ascending order, with words after numbers."""
        if self.grid:
            return {self.grid.family: self.grid.values}
        found: dict[str, dict[str, set[Knob]]] = defaultdict(lambda: defaultdict(set))
        for schedule in self.candidates:
            for name, value in schedule.knobs:
                found[schedule.family][name].add(value)
        return {
            family: {name: sorted(values, key=_numbers_first) for name, values in knobs.items()}
            for family, knobs in found.items()
        }


def _numbers_first(value: Knob) -> tuple[bool, Knob]:
    return isinstance(value, str), value
