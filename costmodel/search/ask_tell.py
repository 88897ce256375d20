"""Ask and tell, for callers who do the measuring themselves."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from costmodel.data.reading import Dataset
from costmodel.kernels.knob_grid import KnobGrid
from costmodel.kernels.schedule import Knob, Schedule
from costmodel.search.config import SearchConfig
from costmodel.search.constraints import ConstrainedSpace, constrained
from costmodel.search.runners import open_runner, task_on
from costmodel.search.space import SearchSpace
from costmodel.search.strategies.evolution import Evolution
from costmodel.search.strategies.interface import Latencies, Strategy
from costmodel.search.strategies.knobs import KnobSearch
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Task


class Search:
    """Proposes schedules and learns from their times. Make one with `of_task` or `of_knobs`."""

    def __init__(self, strategy: Strategy, space: SearchSpace) -> None:
        self._strategy, self._space = strategy, space
        self.best: Schedule | None = None
        self.best_us = math.inf

    @classmethod
    def of_task(
        cls, task: Task | str, *, device: str = "auto", dataset: Dataset | None = None, **method: Any
    ) -> "Search":
        """It takes `tune`'s `model`, `draft`, `search`, `space`, `workspace_bytes` and `seed`."""
        how = SearchConfig(**method)
        with open_runner(str(device), dataset=dataset) as runner:
            settled = task_on(runner, task)
            space = how.space_of(settled, runner)
        return cls(how.strategy(settled, runner.device, space), space)

    @classmethod
    def of_knobs(
        cls,
        knobs: Mapping[str, Sequence[Knob]],
        allows: Callable[[Mapping[str, Any]], bool] = lambda _: True,
        *,
        seed: int = 0,
    ) -> "Search":
        """Over any program's knobs, each a list of numbers or words. It needs no model, and no list of combinations."""
        for name, values in knobs.items():
            if isinstance(values, str) or not len(values) or not all(np.isscalar(value) for value in values):
                raise TaskError(f"knob {name} needs a list of numbers or words, not {values!r}")
        grid, random = KnobGrid("knobs", knobs), np.random.default_rng(seed)
        if not (candidates := grid.schedules(allows)):
            raise TaskError("no combination of the knobs is allowed")
        if grid.listable:
            return cls(KnobSearch(candidates, random), SearchSpace.listed(candidates))
        space = SearchSpace(candidates, lambda schedule: schedule in grid and allows(schedule), grid)
        return cls(Evolution(space, lambda pool: KnobSearch(pool, random), random), space)

    def ask(self, count: int = 1) -> list[Schedule]:
        """Schedules that it has not given before: fewer than `count` when the space runs out."""
        if operator.index(count) < 1:
            raise ValueError(f"count is {count}, but must be 1 or more")
        return self._strategy.ask(count)

    def tell(self, schedules: Sequence[Schedule], latencies_us: Latencies) -> None:
        """A program that failed has the latency None."""
        if len(schedules) != len(latencies_us):
            raise ValueError(f"there are {len(schedules)} schedules, but {len(latencies_us)} latencies")
        for schedule, latency_us in zip(schedules, latencies_us, strict=True):
            if not (isinstance(schedule, Schedule) and self._space.allows(schedule)):
                raise ValueError(f"{schedule} is not one of this search's schedules")
            if latency_us is not None and not 0 < latency_us < math.inf:
                raise ValueError(
                    f"{schedule} has the latency {latency_us}; give a positive time, or None for a failure"
                )
        self._strategy.tell(schedules, latencies_us)
        for schedule, latency_us in zip(schedules, latencies_us, strict=True):
            if latency_us is not None and latency_us < self.best_us:
                self.best, self.best_us = schedule, float(latency_us)


def constrained_space(task: Task | str, *, device: str = "auto", dataset: Dataset | None = None) -> ConstrainedSpace:
    """The schedules that the hardware's constraints keep, and why each of the others is dropped."""
    with open_runner(str(device), dataset=dataset) as runner:
        settled = task_on(runner, task)
        return constrained(settled, runner.device, runner.candidates(settled))
