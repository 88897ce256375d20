"""From tasks to checked kernels."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, field, replace
from typing import Any

import numpy as np

from collectors.builder import Executable
from collectors.check_data import relative_error
from collectors.collector import Settings
from collectors.measurement import CacheMode, Status
from collectors.progress import Progress, silent
from costmodel.data.reading import Dataset
from costmodel.kernels.schedule import Schedule
from costmodel.models.registry import ModelLike
from costmodel.programs import catalog
from costmodel.programs.callable import Kernel
from costmodel.programs.custom import CustomTask
from costmodel.search.config import SearchConfig
from costmodel.search.database import Outcome, forget, keep, recall
from costmodel.search.loop import (
    USUAL_TRIALS,
    Budget,
    TaskSearch,
    TuningError,
    choose_winner,
    fastest_in_turns,
    run_search,
)
from costmodel.search.result import TuneResult
from costmodel.search.runners import LiveRunner, Runner, open_runner, task_on
from costmodel.search.strategies.evolution import Space
from costmodel.tasks.errors import TaskError
from costmodel.tasks.networks import network_tasks
from costmodel.tasks.operators import Operator, Task


def tune(
    task: Task | str,
    trials: int | None = None,
    *,
    seconds: float | None = None,
    model: ModelLike | None = None,
    draft: ModelLike | None = None,
    search: str = "guided",
    space: str = "whole",
    workspace_bytes: int | None = None,
    device: str = "auto",
    seed: int = 0,
    cache: str = "cold",
    reuse: bool = True,
    specialize: bool = False,
    dataset: Dataset | None = None,
    progress: Progress = silent,
) -> TuneResult:
    """Measures programs of a task until `trials` or `seconds` run out, and returns the fastest that is right.

    Without either it makes 32 trials. `trials=0` takes the model's first pick, which is still checked. `model` is a
    shipped model's name, a saved one's folder or a `CostModel`. `device` is the local GPU, else the CPU; the name of a
    recorded device, such as "h100", replays its records, from `dataset` if that is given. A kept result answers a
    budget no larger than its own, unless `reuse` is off. `specialize` also builds the winner with its sizes as
    constants, and returns that if it measures faster.
    """
    method = SearchConfig(
        model=model, draft=draft, search=search, space=space, workspace_bytes=workspace_bytes, seed=seed
    )
    tuner = Tuner(Budget.of(trials, seconds), method, reuse, specialize)
    with open_runner(str(device), Settings(cache=CacheMode(cache)), dataset) as runner:
        return tuner.tune(task, runner, progress)


def tune_network(
    tasks: str | Iterable[Task | str] | Mapping[Any, float],
    trials: int | None = None,
    *,
    seconds: float | None = None,
    device: str = "auto",
    cache: str = "cold",
    reuse: bool = True,
    specialize: bool = False,
    dataset: Dataset | None = None,
    progress: Progress = silent,
    **method: Any,
) -> list[TuneResult]:
    """Shares one budget among tasks, by what each can gain. It takes `tune`'s other arguments.

    `tasks` is a network's name, a list in which a task may recur, or a mapping from each task to how often it runs.
    """
    listed = network_tasks(tasks) if isinstance(tasks, str) else tasks
    counts = Counter(listed)
    tuner = Tuner(Budget.of(trials, seconds, len(counts)), SearchConfig(**method), reuse, specialize)
    with open_runner(str(device), Settings(cache=CacheMode(cache)), dataset) as runner:
        return tuner.tune_together(counts, runner, progress)


@dataclass(frozen=True)
class Tuner:
    budget: Budget
    method: SearchConfig = field(default_factory=SearchConfig)
    reuse: bool = True
    specialize: bool = False

    def tune(self, task: Task | str, runner: Runner, progress: Progress = silent) -> TuneResult:
        return self.tune_together({task: 1}, runner, progress)[0]

    def tune_together(
        self, counts: Mapping[Any, float], runner: Runner, progress: Progress = silent
    ) -> list[TuneResult]:
        """A result for each distinct task, in order."""
        start_s, weights = runner.clock_s(), _weights(counts, runner)
        spaces = {task: self.method.space_of(task, runner) for task in weights}
        keys = {t: self.method.key(t, runner, spaces[t]) for t in weights if self.reuse and not runner.replayed}
        kept = {t: found for t, key in keys.items() if (found := _still_valid(key, t, spaces[t], runner))}
        spent = Budget(sum(o.trials for o in kept.values()), sum(o.seconds for o in kept.values()))
        # Shares of a budget add up to a hair less than it.
        if len(kept) == len(weights) and (
            spent.trials >= self.budget.trials or spent.seconds + 1e-6 >= self.budget.seconds
        ):
            return [
                _result(task, self._finished(task, outcome, runner), runner, reused=True)
                for task, outcome in kept.items()
            ]
        earlier = {task: list(kept[task].history) if task in kept else [] for task in weights}
        usual = USUAL_TRIALS if self.budget.trials == math.inf else int(self.budget.trials / len(weights))
        pursuits = [
            TaskSearch(
                task, self.method.strategy(task, runner.device, spaces[task], usual), list(earlier[task]), weight
            )
            for task, weight in weights.items()
        ]
        left_s = self.budget.seconds - spent.seconds - (runner.clock_s() - start_s)
        run_search(pursuits, runner, replace(self.budget, seconds=left_s), progress)
        share_s, results = (spent.seconds + runner.clock_s() - start_s) / len(pursuits), []
        for pursuit in pursuits:
            task, history = pursuit.task, pursuit.history
            unchanged = history == earlier[task]
            winner = kept[task].winner if unchanged else choose_winner(task, history, runner)
            outcome = Outcome(history, winner, len(history), share_s)
            if all(pursuit.exhausted for pursuit in pursuits):  # it has answered the whole budget without using it
                trials, seconds = (0 if limit == math.inf else limit / len(pursuits) for limit in astuple(self.budget))
                outcome = Outcome(history, winner, max(len(history), math.ceil(trials)), max(share_s, seconds))
            if task in keys:
                keep(keys[task], outcome)
            results.append(_result(task, self._finished(task, outcome, runner), runner, reused=unchanged))
        return results

    def _finished(self, task: Task, outcome: Outcome, runner: Runner) -> Outcome:
        if not self.specialize:
            return outcome
        if runner.replayed or not isinstance(task, Operator):
            raise TaskError("specialize needs one of our operators or an expression, and a device to measure it on")
        rivals = [outcome.winner.schedule, outcome.winner.schedule.with_fixed_sizes()]
        return replace(outcome, winner=fastest_in_turns(task, rivals, runner) or outcome.winner)


def _weights(counts: Mapping[Any, float], runner: Runner) -> dict[Task, float]:
    weights: dict[Task, float] = {}
    for given, count in counts.items():
        if not 0 < count < math.inf:
            raise ValueError(f"{given} has the count {count}, which must be positive")
        task = task_on(runner, given)
        weights[task] = weights.get(task, 0) + count
    if not weights:
        raise TaskError("there is no task to tune")
    return weights


def _still_valid(key: dict[str, Any], task: Task, space: Space, runner: Runner) -> Outcome | None:
    """A kept winner passes the worker's check again before this process runs it."""
    if (outcome := recall(key)) is None:
        return None
    allowed = all(space.allows(trial.schedule) for trial in (outcome.winner, *outcome.history))
    if allowed and runner.measure(task, [outcome.winner.schedule])[0].status is Status.OK:
        return outcome
    forget(key)
    return None


def _result(task: Task, outcome: Outcome, runner: Runner, *, reused: bool) -> TuneResult:
    schedule, latency_us = outcome.winner.schedule, outcome.winner.latency_us
    assert latency_us is not None
    return TuneResult(
        task=task,
        device=runner.device.name,
        schedule=schedule,
        latency_us=latency_us,
        history=tuple(outcome.history),
        replayed=runner.replayed,
        reused=reused,
        cache=runner.cache.value,
        uncounted=tuple(sorted(runner.uncounted)),
        _program=catalog.program(task, schedule, runner.device) if isinstance(task, Operator | CustomTask) else None,
        _kernel=_checked_kernel(task, schedule, runner) if isinstance(runner, LiveRunner) else None,
    )


def _checked_kernel(task: Task, schedule: Schedule, runner: LiveRunner) -> Kernel:
    """The worker has checked the program. This checks the very callable that the user gets."""
    program, parameters, data = (
        catalog.program(task, schedule, runner.device),
        catalog.parameters(task),
        runner.check_data(task),
    )
    (executable,) = runner.collector.build([program])
    assert isinstance(executable, Executable)
    pairs = list(zip(parameters, data.buffers, strict=True))
    with runner.collector.exclusive():
        kernel = Kernel(task.name, parameters, executable, runner.collector.target)
        results = kernel(*(np.array(b.initial, copy=p.written or None).reshape(p.shape) for p, b in pairs if p.given))
    written = [buffer for parameter, buffer in pairs if parameter.written]
    error = max(map(relative_error, results if isinstance(results, tuple) else [results], written))
    if error > data.tolerance:
        raise TuningError(f"{schedule} passed in the worker, but is off by {error:.3g} when called from here")
    return kernel
