"""A strategy for Kernel Tuner: `tune_kernel(..., strategy=Strategy(), strategy_options={"max_fevals": 50})`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from kernel_tuner.strategies.common import CostFunc, get_options
from kernel_tuner.util import StopCriterionReached

from costmodel.kernels.schedule import Schedule
from costmodel.search.arguments import whole_number
from costmodel.search.budget import Budget
from costmodel.search.foreign_configs import distinct_schedules
from costmodel.search.in_process import CallbackRunner
from costmodel.search.loop import TaskSearch, run_search
from costmodel.search.strategies.knobs import KnobSearch
from costmodel.tasks.operators import RecordedTask

__all__ = ["Strategy"]

DEFAULT_TRIALS = 200  # if neither max_fevals nor time_limit is given
TRIALS_PER_BATCH_SLOT = 16  # batches grow with the search, since each choice then costs more


@dataclass(frozen=True)
class Strategy:
    """Bayesian optimisation over the knobs of any Kernel Tuner kernel. `seed` fixes its random choices."""

    seed: int = 0

    def __post_init__(self) -> None:
        whole_number("seed", self.seed)

    def tune(self, searchspace: Any, runner: Any, tuning_options: Any) -> list[dict[str, Any]]:
        options = tuning_options.strategy_options
        get_options(options, {})  # refuses options of other strategies
        if len(tuning_options.objective) != 1:
            raise ValueError(f"the costmodel strategy takes one objective, not {tuning_options.objective}")
        (objective,) = tuning_options.objective
        (maximise,) = tuning_options.objective_higher_is_better

        knobs = (dict(zip(searchspace.tune_params, config, strict=True)) for config in searchspace.list)
        configs = dict(zip(distinct_schedules("kernel_tuner", knobs), searchspace.list, strict=True))
        costs = CostFunc(searchspace, tuning_options, runner, snap=False)

        def measure(batch: Sequence[Schedule]) -> list[float | None]:
            costs.eval_all([configs[schedule] for schedule in batch], check_restrictions=False)
            return [_cost(result, objective, maximise) for result in costs.results[-len(batch) :]]

        search = TaskSearch(
            RecordedTask(label="kernel"),
            KnobSearch(list(configs), np.random.default_rng(self.seed)),
            first_pick=_schedule_of(options["x0"], configs) if "x0" in options else None,
            batch_size=lambda trials: max(1, trials // TRIALS_PER_BATCH_SLOT),
        )
        # Kernel Tuner enforces its own limits, by raising.
        budget = Budget() if {"max_fevals", "time_limit"} & options.keys() else Budget(DEFAULT_TRIALS)
        try:
            run_search([search], CallbackRunner(measure), budget)
        except StopCriterionReached as reason:
            if tuning_options.verbose:
                print(reason)
        return costs.results


def _schedule_of(x0: Sequence[Any], configs: Mapping[Schedule, Sequence[Any]]) -> Schedule:
    for schedule, config in configs.items():
        if tuple(config) == tuple(x0):
            return schedule
    raise ValueError(f"x0 is {x0}, which is not in the search space")


def _cost(result: dict[str, Any], objective: str, maximise: bool) -> float | None:
    """The objective as a cost to minimise, or None for a failure."""
    value = result.get(objective)
    if "__error__" in result or not isinstance(value, int | float | np.number) or not math.isfinite(value):
        return None
    if value <= 0:
        raise ValueError(f"the costmodel strategy compares ratios, so {objective} must be positive, not {value}")
    return 1 / float(value) if maximise else float(value)
