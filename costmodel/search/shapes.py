"""Searches another tool's kernel at one shape, led by its timings at the shapes that it was tuned for before."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from costmodel.kernels.schedule import Knob, Schedule
from costmodel.search.budget import Budget
from costmodel.search.database import Key, ShapeRecord, TuningDatabase
from costmodel.search.in_process import CallbackRunner
from costmodel.search.loop import TaskSearch, run_search
from costmodel.search.strategies.knob_features import Hints
from costmodel.search.strategies.knobs import KnobSearch, RelatedTimings
from costmodel.tasks.operators import RecordedTask

MAX_FIRST_ATTEMPTS = 32  # however small the budget, how many programs may fail before one works

# Predicts the times of some schedules at these sizes, or gives None if it cannot.
Prior = Callable[[Mapping[str, Knob], Sequence[Schedule]], np.ndarray | None]


@dataclass(frozen=True)
class Problem:
    """A kernel at one shape."""

    sizes: Mapping[str, Knob]
    blocks: Mapping[Schedule, int]  # each candidate, with the size of its grid
    units: int = 0  # the device's SMs, if known

    @classmethod
    def of(cls, record: ShapeRecord) -> "Problem":
        return cls(record.sizes, record.blocks, record.units)

    def hints(self) -> Hints:
        """What is known of each candidate besides its knobs: the shape, and how its grid fills the device."""
        blocks = np.array(list(self.blocks.values()), float)
        hints = {f"size.{name}": np.full(len(blocks), value) for name, value in self.coordinates().items()}
        hints["blocks"] = np.log2(blocks)
        if self.units:
            hints["fill"] = blocks / (np.ceil(blocks / self.units) * self.units)
            hints["idle"] = np.log2(np.minimum(blocks, self.units))
        return hints

    def coordinates(self) -> dict[str, float]:
        """The logarithm of each size that is a number, and an indicator for each that is a word."""
        coordinates = {}
        for name, size in self.sizes.items():
            if isinstance(size, str):
                coordinates[f"{name}={size}"] = 1.0
            else:
                coordinates[name] = math.log2(1 + abs(size))
        return coordinates

    def distance(self, other: "Problem") -> float:
        mine = self.coordinates()
        theirs = other.coordinates()
        return sum(abs(mine.get(name, 0) - theirs.get(name, 0)) for name in mine | theirs)


class ShapeSearch:
    """Tunes one kernel, which `kernel` identifies in the tuning database, for one shape after another."""

    def __init__(self, kernel: Key, prior: Prior | None = None) -> None:
        self._kernel = kernel
        self._prior = prior
        self._database = TuningDatabase()

    def search(
        self, problem: Problem, trials: int, measure: Callable[[Schedule], float | None], random: np.random.Generator
    ) -> list[Schedule]:
        """Measures schedules one by one, and returns them in that order.

        If the prior cannot predict them, it starts with the nearest shape's winner.
        """
        records = self._database.find_shapes(self._kernel)
        records.sort(key=lambda record: problem.distance(Problem.of(record)))
        predictions_us = self._predictions_us(problem)
        related = (self._related_timings(record, bool(predictions_us)) for record in records)
        nearest_winner = _winner(records[0]) if records and not predictions_us else None
        search = TaskSearch(
            RecordedTask(label="kernel"),
            KnobSearch(list(problem.blocks), random, problem.hints(), related, predictions_us),
            first_pick=nearest_winner if nearest_winner in problem.blocks else None,
            batch_size=lambda _: 1,
            max_first_attempts=MAX_FIRST_ATTEMPTS,
        )
        run_search([search], CallbackRunner(lambda batch: [measure(schedule) for schedule in batch]), Budget(trials))

        blocks = {trial.schedule: problem.blocks[trial.schedule] for trial in search.history}
        latencies_us = [trial.latency_us for trial in search.history]
        if any(latencies_us):
            self._database.add_shape(self._kernel, ShapeRecord(problem.sizes, problem.units, blocks, latencies_us))
        return list(blocks)

    def _predictions_us(self, problem: Problem) -> list[np.ndarray]:
        predicted_us = self._prior(problem.sizes, list(problem.blocks)) if self._prior else None
        return [] if predicted_us is None else [predicted_us]

    def _related_timings(self, record: ShapeRecord, with_predictions: bool) -> RelatedTimings:
        problem = Problem.of(record)
        predictions_us = self._predictions_us(problem) if with_predictions else []
        return RelatedTimings(list(record.blocks), record.latencies_us, problem.hints(), predictions_us)


def _winner(record: ShapeRecord) -> Schedule:
    latencies_us = dict(zip(record.blocks, record.latencies_us, strict=True))
    return min(latencies_us, key=lambda schedule: latencies_us[schedule] or math.inf)
