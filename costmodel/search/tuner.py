"""Runs searches against the tuning database: answers from it, continues what it has, and stores what is found."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

from collectors.measurement import Status
from collectors.progress import Progress, silent
from costmodel.data.replay import NotRecorded, ReplayRunner
from costmodel.search.budget import DEFAULT_TRIALS, Budget
from costmodel.search.config import SearchConfig
from costmodel.search.database import Key, SearchRecord, TuningDatabase
from costmodel.search.loop import TaskSearch, choose_winner, fastest_in_turns, run_search
from costmodel.search.result import TuneResult, make_result, predicted_result
from costmodel.search.runners import AbsentRunner, Runner, task_on
from costmodel.search.space import SearchSpace
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Task

ROUNDING_S = 1e-6  # the shares of a budget add up to a hair less than it


@dataclass(frozen=True)
class Outcome:
    record: SearchRecord
    reused: bool  # whether the database answered, so that only the winner was measured again


@dataclass(frozen=True)
class Tuner:
    budget: Budget
    config: SearchConfig = field(default_factory=SearchConfig)
    reuse: bool = True
    specialize: bool = False
    database: TuningDatabase = field(default_factory=TuningDatabase)

    def tune(self, task: Task | str, runner: Runner, progress: Progress = silent) -> TuneResult:
        return self.tune_together({task: 1}, runner, progress)[0]

    def tune_together(
        self, counts: Mapping[Any, float], runner: Runner, progress: Progress = silent
    ) -> list[TuneResult]:
        """Shares the budget among the tasks, and returns a result for each distinct one, in order."""
        weights = _weights(counts, runner)
        measurable = {task: weight for task, weight in weights.items() if not self._is_predicted(task, runner)}
        outcomes = self.search(measurable, runner, progress) if measurable else {}
        return [
            make_result(task, outcomes[task].record, runner, reused=outcomes[task].reused)
            if task in outcomes
            else predicted_result(*self.config.predict(task, AbsentRunner(runner.device, runner.cache)), runner.cache)
            for task in weights
        ]

    def _is_predicted(self, task: Task, runner: Runner) -> bool:
        """With no trials, the model alone answers for a task that can be neither measured nor replayed."""
        if self.budget.trials or self.specialize or not task.is_runnable:
            return False
        if isinstance(runner, ReplayRunner):
            try:
                runner.candidates(task)
            except NotRecorded:
                # Imported records say too little of their device to plan our kernels on it.
                return bool(runner.device.block_shared_bytes or runner.device.isas)
        return isinstance(runner, AbsentRunner)

    def search(self, counts: Mapping[Any, float], runner: Runner, progress: Progress = silent) -> dict[Task, Outcome]:
        """Finds each task's winner, without loading it in this process."""
        start_s = runner.clock_s()
        weights = _weights(counts, runner)
        if self.specialize and (runner.replayed or not all(task.is_operator for task in weights)):
            raise TaskError("specialize needs one of our operators or an expression, and a device to measure it on")
        spaces = {task: self.config.space_of(task, runner) for task in weights}
        keys = {}
        if self.reuse and not runner.replayed:
            keys = {task: self.config.key(task, runner, spaces[task]) for task in weights}
        stored = {task: record for task in keys if (record := self._recheck(keys[task], task, spaces[task], runner))}

        if len(stored) == len(weights) and self._is_answered_by(stored):
            outcomes = {task: Outcome(record, reused=True) for task, record in stored.items()}
        else:
            outcomes = self._run(weights, spaces, stored, runner, start_s, progress)
            for task, key in keys.items():
                self.database.add_search(key, outcomes[task].record)
        return {task: self._finish(task, outcome, runner) for task, outcome in outcomes.items()}

    def _recheck(self, key: Key, task: Task, space: SearchSpace, runner: Runner) -> SearchRecord | None:
        """A stored search counts only if its winner passes the worker's check again."""
        self.database.adopt_released_search(key)
        record = self.database.find_search(key)
        if record is None:
            return None
        allowed = all(space.allows(trial.schedule) for trial in (record.winner, *record.history))
        if allowed and runner.measure(task, [record.winner.schedule])[0].status is Status.OK:
            return record
        self.database.remove_search(key)
        self.database.remove_winner(task, runner.device, record.winner.schedule)
        return None

    def _is_answered_by(self, stored: Mapping[Task, SearchRecord]) -> bool:
        trials = sum(record.trials for record in stored.values())
        seconds = sum(record.seconds for record in stored.values())
        return trials >= self.budget.trials or seconds + ROUNDING_S >= self.budget.seconds

    def _run(
        self,
        weights: Mapping[Task, float],
        spaces: Mapping[Task, SearchSpace],
        stored: Mapping[Task, SearchRecord],
        runner: Runner,
        start_s: float,
        progress: Progress,
    ) -> dict[Task, Outcome]:
        """Continues the stored searches and starts the others."""
        trials_each = DEFAULT_TRIALS if self.budget.trials == math.inf else int(self.budget.trials / len(weights))
        searches = []
        for task, weight in weights.items():
            strategy = self.config.strategy(task, runner.device, spaces[task], trials_each)
            history = list(stored[task].history) if task in stored else []
            searches.append(TaskSearch(task, strategy, history, weight))

        def spent_s() -> float:
            return sum(record.seconds for record in stored.values()) + runner.clock_s() - start_s

        run_search(searches, runner, replace(self.budget, seconds=self.budget.seconds - spent_s()), progress)

        seconds_each = spent_s() / len(searches)
        min_trials = 0
        if all(search.exhausted for search in searches):  # they have answered the whole budget without using it
            min_trials = math.ceil(_finite(self.budget.trials) / len(searches))
            seconds_each = max(seconds_each, _finite(self.budget.seconds) / len(searches))
        outcomes = {}
        for search in searches:
            task = search.task
            reused = task in stored and search.history == stored[task].history
            winner = stored[task].winner if reused else choose_winner(task, search.history, runner)
            record = SearchRecord(search.history, winner, max(len(search.history), min_trials), seconds_each)
            outcomes[task] = Outcome(record, reused)
        return outcomes

    def _finish(self, task: Task, outcome: Outcome, runner: Runner) -> Outcome:
        """Tries the winner with constant sizes if that was asked for, and stores it for torch.compile."""
        winner = outcome.record.winner
        if self.specialize:
            winner = fastest_in_turns(task, [winner.schedule, winner.schedule.with_fixed_sizes()], runner) or winner
        if task.is_operator and not runner.replayed:
            self.database.add_winner(task, runner.device, winner, runner.cache, outcome.record.trials)
        return replace(outcome, record=replace(outcome.record, winner=winner))


def _weights(counts: Mapping[Any, float], runner: Runner) -> dict[Task, float]:
    """Adds up the counts of names and tasks that turn out to be the same task on this device."""
    weights: dict[Task, float] = {}
    for given, count in counts.items():
        if not isinstance(count, Real) or not 0 < float(count) < math.inf:
            raise ValueError(f"{given} has the count {count!r}, which must be a positive number")
        task = task_on(runner, given)
        weights[task] = weights.get(task, 0) + count
    if not weights:
        raise TaskError("there is no task to tune")
    return weights


def _finite(limit: float) -> float:
    return 0 if limit == math.inf else limit
