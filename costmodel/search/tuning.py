"""From a task to a checked kernel."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from collectors.builder import Binary
from collectors.collector import Settings
from collectors.measurement import CacheMode, Status
from collectors.progress import Progress, silent
from collectors.workload import relative_error
from costmodel.data.reading import Dataset
from costmodel.kernels import catalog
from costmodel.kernels.callable import Kernel
from costmodel.kernels.schedule import Schedule
from costmodel.models.experiments import checked_prediction
from costmodel.models.features import Lowered
from costmodel.models.registry import DEFAULT_MODEL, ModelLike, load_model, provenance_of
from costmodel.search.kept import Outcome, keep, recall
from costmodel.search.loop import TuningError, choose_winner, run_search
from costmodel.search.result import TuneResult
from costmodel.search.runners import LiveRunner, Runner, open_runner
from costmodel.search.strategies import GuidedSearch, RandomSearch, Strategy
from costmodel.tasks import names
from costmodel.tasks.operators import Task, TaskError

SEARCHES = ("guided", "random")
FIRST_PICK_ATTEMPTS = 8  # with trials=0, how many picks may fail their check


def tune(
    task: Task | str,
    trials: int = 32,
    *,
    model: ModelLike | None = None,
    search: str = "guided",
    device: str = "auto",
    seed: int = 0,
    cache: str = "cold",
    reuse: bool = True,
    dataset: Dataset | None = None,
    progress: Progress = silent,
) -> TuneResult:
    """Measures `trials` programs of a task, and returns the fastest that gives the right result.

    `trials=0` takes the model's first pick, which is still checked. `model` is a shipped model's name or a saved one's
    folder. `device` is the local GPU, else the CPU; the name of a recorded device, such as "h100", replays its records,
    from `dataset` if that is given. A kept result answers a budget no larger than its own, unless `reuse` is off.
    """
    tuner = Tuner(trials=trials, model=model, search=search, seed=seed, reuse=reuse)
    if not isinstance(task, Task | str):
        raise TaskError(f"tune takes a task or its name, not a {type(task).__name__}")
    task = names.task(task) if isinstance(task, str) else task
    with open_runner(str(device), Settings(cache=CacheMode(cache)), dataset) as runner:
        return tuner.tune(task, runner, progress)


@dataclass(frozen=True, kw_only=True)
class Tuner:
    trials: int
    model: ModelLike | None = None
    search: str = "guided"
    seed: int = 0
    reuse: bool = True

    def __post_init__(self) -> None:
        if operator.index(self.trials) < 0:
            raise ValueError(f"trials is {self.trials}, but must be 0 or more")
        if self.search not in SEARCHES:
            raise ValueError(f"unknown search {self.search!r}; use {' or '.join(SEARCHES)}")

    def tune(self, task: Task, runner: Runner, progress: Progress = silent) -> TuneResult:
        task = catalog.on_device(task, runner.device)
        candidates = runner.candidates(task)
        model = self._model_for(candidates, runner)
        key = self._key(task, candidates, model, runner) if self.reuse and not runner.replayed else None
        outcome = _still_valid(recall(key), task, candidates, runner) if key else None
        reused = outcome is not None and outcome.budget >= self.trials
        if outcome is None or not reused:
            strategy = self._strategy(task, candidates, model, runner)
            history = run_search(
                task, strategy, runner, max(1, self.trials), outcome.history if outcome else (), progress
            )
            while (
                not self.trials
                and history[-1].status is not Status.OK
                and len(history) < min(FIRST_PICK_ATTEMPTS, len(candidates))
            ):
                history = run_search(task, strategy, runner, len(history) + 1, history)
            outcome = Outcome(int(self.trials), history, choose_winner(task, history, runner))
            if key:
                keep(key, outcome)
        winner = outcome.winner
        assert winner.latency_us is not None
        return TuneResult(
            task=task,
            device=runner.device.name,
            schedule=winner.schedule,
            latency_us=winner.latency_us,
            history=tuple(outcome.history),
            replayed=runner.replayed,
            reused=reused,
            cache=runner.cache.value,
            _program=catalog.program(task, winner.schedule, runner.device),
            _kernel=_checked_kernel(task, winner.schedule, runner) if isinstance(runner, LiveRunner) else None,
        )

    def _model_for(self, candidates: Sequence[Schedule], runner: Runner) -> ModelLike:
        """By default the shipped model, unless it has no data on these families."""
        if self.model is not None or self.search == "random":
            return self.model or "analytic"
        known = provenance_of(DEFAULT_MODEL, runner.device.kind).families
        return DEFAULT_MODEL if {schedule.family for schedule in candidates} <= set(known) else "analytic"

    def _key(self, task: Task, candidates: Sequence[Schedule], model: ModelLike, runner: Runner) -> dict[str, Any]:
        one_of_each = {schedule.family: schedule for schedule in candidates}
        return {
            "task": task.name,
            "dtype": task.dtype,
            "device": runner.device.name,
            "cache": runner.cache.value,
            "versions": {name: catalog.program_id(task, s).family_version for name, s in one_of_each.items()},
            "candidates": len(candidates),
            "search": self.search,
            "model": provenance_of(model, runner.device.kind).id,
            "seed": int(self.seed),
        }

    def _strategy(self, task: Task, candidates: Sequence[Schedule], model: ModelLike, runner: Runner) -> Strategy:
        random = np.random.default_rng(self.seed)
        if self.search == "random":
            return RandomSearch(candidates, random)
        lowered = Lowered.of(task, runner.device, candidates)
        loaded = load_model(model, runner.device.kind)
        predict = loaded.predict if self.model is None else partial(checked_prediction, loaded)
        predicted_us = predict(task, runner.device, candidates)
        return GuidedSearch(candidates, predicted_us, lowered.features(sorted(lowered.feature_names())), random)


def _still_valid(outcome: Outcome | None, task: Task, candidates: Sequence[Schedule], runner: Runner) -> Outcome | None:
    """A kept winner passes the worker's check again before this process runs it."""
    if outcome is None or not {trial.schedule for trial in (outcome.winner, *outcome.history)} <= set(candidates):
        return None
    return outcome if runner.measure(task, [outcome.winner.schedule])[0].status is Status.OK else None


def _checked_kernel(task: Task, schedule: Schedule, runner: LiveRunner) -> Kernel:
    """The worker has checked the program. This checks the very callable that the user gets."""
    program, parameters, workload = (
        catalog.program(task, schedule, runner.device),
        catalog.parameters(task),
        runner.workload(task),
    )
    (binary,) = runner.collector.build([program])
    assert isinstance(binary, Binary)
    pairs = list(zip(parameters, workload.buffers, strict=True))
    with runner.collector.exclusive():
        kernel = Kernel(task.name, parameters, binary, program.launch, runner.collector.target)
        results = kernel(*(np.array(b.initial, copy=p.written or None).reshape(p.shape) for p, b in pairs if p.given))
    written = [buffer for parameter, buffer in pairs if parameter.written]
    error = max(map(relative_error, results if isinstance(results, tuple) else [results], written))
    if error > workload.tolerance:
        raise TuningError(f"{schedule} passed in the worker, but is off by {error:.3g} when called from here")
    return kernel
