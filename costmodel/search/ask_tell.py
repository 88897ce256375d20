"""Ask and tell, for callers who do the measuring themselves."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from costmodel.data.reading import Dataset
from costmodel.kernels.knob_grid import KnobGrid
from costmodel.kernels.schedule import Knob, Schedule
from costmodel.search.arguments import whole_number
from costmodel.search.config import SearchConfig
from costmodel.search.constraints import ConstrainedSpace, constrained
from costmodel.search.runners import open_runner, task_on
from costmodel.search.space import SearchSpace
from costmodel.search.strategies.evolution import EvolutionarySearch
from costmodel.search.strategies.interface import Latencies, SearchStrategy
from costmodel.search.strategies.knobs import KnobSearch
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Task


class Search:
    """Proposes schedules and learns from their times, while you do the measuring.

    Make one with `of_task` or `of_knobs`.

    Attributes:
        best: The fastest schedule that it has been told of, or None.
        best_us: That schedule's time.

    Example:
        >>> search = costmodel.Search.of_knobs({"block": [32, 64, 128, 256], "unroll": [1, 2, 4]})
        >>> for _ in range(4):
        ...     batch = search.ask(2)
        ...     search.tell(batch, [my_timer(**knobs) for knobs in batch])
        >>> search.best
    """

    def __init__(self, strategy: SearchStrategy, space: SearchSpace) -> None:
        self._strategy = strategy
        self._space = space
        self.best: Schedule | None = None
        self.best_us = math.inf

    @classmethod
    def of_task(
        cls, task: Task | str, *, device: str = "auto", dataset: Dataset | None = None, **method: Any
    ) -> "Search":
        """Searches the schedules of one of our tasks.

        Args:
            task: A task, or its name.
            device: A device of this host or a recorded one, as in `tune`.
            dataset: Where a recorded device's records are, if they are not shipped.
            **method: `tune`'s `model`, `draft`, `search`, `space`, `workspace_bytes`, `winograd` and `seed`.
        """
        config = SearchConfig(**method)
        with open_runner(str(device), dataset=dataset) as runner:
            settled = task_on(runner, task)
            space = config.space_of(settled, runner)
        return cls(config.strategy(settled, runner.device, space), space)

    @classmethod
    def of_knobs(
        cls,
        knobs: Mapping[str, Sequence[Knob]],
        allows: Callable[[Mapping[str, Any]], bool] = lambda _: True,
        *,
        seed: int = 0,
    ) -> "Search":
        """Searches any program's knobs. It needs no model, and the combinations may be too many to list.

        Args:
            knobs: Each knob's values: numbers or words.
            allows: Says whether a combination is legal.
            seed: Of its random choices.
        """
        for name, values in knobs.items():
            if isinstance(values, str) or not len(values) or not all(np.isscalar(value) for value in values):
                raise TaskError(f"knob {name} needs a list of numbers or words, not {values!r}")
        grid = KnobGrid("knobs", knobs)
        random = np.random.default_rng(None if seed is None else whole_number("seed", seed))
        candidates = grid.schedules(allows)
        if not candidates:
            raise TaskError("no combination of the knobs is allowed")
        if grid.listable:
            return cls(KnobSearch(candidates, random), SearchSpace.listed(candidates))
        space = SearchSpace(candidates, lambda schedule: schedule in grid and allows(schedule), grid)
        return cls(EvolutionarySearch(space, lambda pool: KnobSearch(pool, random), random), space)

    def ask(self, count: int = 1) -> list[Schedule]:
        """Returns `count` schedules that it has not given before, or fewer when the space runs out."""
        return self._strategy.ask(whole_number("count", count, minimum=1))

    def tell(self, schedules: Sequence[Schedule], latencies_us: Latencies) -> None:
        """Takes each schedule's time in microseconds, or None for a program that failed."""
        if len(schedules) != len(latencies_us):
            raise ValueError(f"there are {len(schedules)} schedules, but {len(latencies_us)} latencies")
        for schedule, latency_us in zip(schedules, latencies_us, strict=True):
            if not (isinstance(schedule, Schedule) and self._space.allows(schedule)):
                raise ValueError(f"{schedule} is not one of this search's schedules")
            if latency_us is not None and not 0 < latency_us < math.inf:
                raise ValueError(
                    f"{schedule} has the latency {latency_us}; give a positive time, or None for a failure"
                )
        self._strategy.tell(schedules, [None if time_us is None else float(time_us) for time_us in latencies_us])
        for schedule, latency_us in zip(schedules, latencies_us, strict=True):
            if latency_us is not None and latency_us < self.best_us:
                self.best = schedule
                self.best_us = float(latency_us)


def constrained_space(task: Task | str, *, device: str = "auto", dataset: Dataset | None = None) -> ConstrainedSpace:
    """The schedules that the hardware's constraints keep, and why each of the others is dropped.

    The arguments are as in `tune`.

    Example:
        >>> space = costmodel.constrained_space("linear-128x768x3072", device="h100")
        >>> space.kept[0], len(space.dropped)
    """
    with open_runner(str(device), dataset=dataset) as runner:
        settled = task_on(runner, task)
        return constrained(settled, runner.device, runner.candidates(settled))
