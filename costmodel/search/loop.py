"""The one search loop, which charges every strategy alike, and the choice of a winner."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from collectors.measurement import Measurement, Status, pooled
from collectors.progress import Progress, silent
from costmodel.kernels.schedule import Schedule
from costmodel.programs.errors import TuningError
from costmodel.search.budget import Budget
from costmodel.search.strategies.interface import SearchStrategy
from costmodel.tasks.operators import Task

MAX_FIRST_ATTEMPTS = 8  # whatever the budget, how many picks may fail before one works

# A batch compiles in parallel, while single trials teach the strategy sooner. So batches grow with the search.
SHORT_SEARCH_TRIALS = 8
SHORT_SEARCH_BATCH = 2
MIN_BATCH = 4
MAX_BATCH = 32
TRIALS_PER_BATCH_SLOT = 8
MIN_TRIAL_S = 1e-3  # added to a trial's cost, which a replay may know as 0

# The finalists and their rounds also grow with the search, so that a short one stays short.
MAX_FINALISTS = 5
TRIALS_PER_FINALIST = 4
MAX_FINAL_ROUNDS = 3
TRIALS_PER_FINAL_ROUND = 12
MAX_FINALIST_RATIO = 1.3  # of its time to the fastest program's


class Measurer(Protocol):
    """All that the loop needs of a device."""

    replayed: bool  # whether measuring a program again gives the very same time

    def clock_s(self) -> float:
        """The clock that a budget in seconds is charged by."""

    def measure(self, task: Task, schedules: Sequence[Schedule]) -> list[Measurement]: ...


@dataclass(frozen=True)
class Trial:
    """One schedule, and what measuring it gave."""

    schedule: Schedule
    measurement: Measurement

    @property
    def status(self) -> Status:
        return self.measurement.status

    @property
    def latency_us(self) -> float | None:
        return self.measurement.latency_us


@dataclass(eq=False)
class TaskSearch:
    """The state of one task's search."""

    task: Task
    strategy: SearchStrategy
    history: list[Trial] = field(default_factory=list)
    weight: float = 1  # how often its network runs the task
    first_pick: Schedule | None = None  # measured before the strategy is asked
    batch_size: Callable[[int], int] | None = None  # from the number of trials made, in place of the loop's own rule
    max_first_attempts: int = MAX_FIRST_ATTEMPTS
    exhausted: bool = field(default=False, init=False)
    trial_s: float = field(default=0.0, init=False)  # what each trial of the last batch took

    def __post_init__(self) -> None:
        self._tell(self.history)

    @property
    def best_us(self) -> float:
        return min(map(_latency_or_inf, self.history), default=math.inf)

    @property
    def needs_first_success(self) -> bool:
        return self.best_us == math.inf and len(self.history) < self.max_first_attempts and not self.exhausted

    def gain_us(self) -> float:
        """What one more trial should save its network."""
        if self.best_us == math.inf:
            return math.inf
        return self.weight * self.best_us * self.strategy.expected_gain()

    def advance(self, count: int, runner: Measurer) -> None:
        """Measures up to `count` more schedules."""
        batch = [self.first_pick] if self.first_pick is not None and not self.history else self.strategy.ask(count)
        if not batch:
            self.exhausted = True
            return
        start_s = runner.clock_s()
        results = runner.measure(self.task, batch)
        self.trial_s = (runner.clock_s() - start_s) / len(batch)
        trials = [Trial(schedule, result) for schedule, result in zip(batch, results, strict=True)]
        self._tell(trials)
        self.history += trials

    def _tell(self, trials: Sequence[Trial]) -> None:
        self.strategy.tell([trial.schedule for trial in trials], [trial.latency_us for trial in trials])


def run_search(searches: Sequence[TaskSearch], runner: Measurer, budget: Budget, progress: Progress = silent) -> None:
    """Spends the budget, giving each batch to the task that can gain most.

    Trials already in a search's history count against the budget. Whatever the budget, each task is first tried until
    one of its programs works.
    """
    deadline_s = runner.clock_s() + budget.seconds
    shared = len(searches) > 1
    label = "Trials" if shared else searches[0].task.name
    total = 0 if budget.trials == math.inf else int(budget.trials)

    def trials_made() -> int:
        return sum(len(search.history) for search in searches)

    for search in searches:
        while search.needs_first_success:
            search.advance(1, runner)
            progress(label, trials_made(), total)

    gains_us = {search: search.gain_us() if shared else 1.0 for search in searches}

    def priority(search: TaskSearch) -> float:
        if budget.seconds == math.inf:
            return gains_us[search]
        return gains_us[search] / (search.trial_s + MIN_TRIAL_S)

    while gains_us:
        trials_left = budget.trials - trials_made()
        seconds_left = deadline_s - runner.clock_s()
        if trials_left < 1 or seconds_left <= 0:
            break
        search = max(gains_us, key=priority)
        affordable = seconds_left / search.trial_s if search.trial_s else math.inf
        search.advance(math.ceil(min(_batch_size(search, budget, shared), trials_left, affordable)), runner)
        if search.exhausted:
            del gains_us[search]
        elif len(gains_us) > 1:
            gains_us[search] = search.gain_us()
        progress(label, trials_made(), total)


def _batch_size(search: TaskSearch, budget: Budget, shared: bool) -> int:
    if search.batch_size:
        return search.batch_size(len(search.history))
    smallest = SHORT_SEARCH_BATCH if shared or budget.trials <= SHORT_SEARCH_TRIALS else MIN_BATCH
    return max(smallest, min(MAX_BATCH, len(search.history) // TRIALS_PER_BATCH_SLOT))


def choose_winner(task: Task, trials: Sequence[Trial], runner: Measurer) -> Trial:
    """Times the best few again, in turns: the least of many noisy timings is partly luck, and too low to report."""
    ranked = sorted((trial for trial in trials if trial.status is Status.OK), key=_latency_or_inf)
    if ranked and (runner.replayed or len(trials) == 1):
        return ranked[0]
    count = min(MAX_FINALISTS, 1 + len(trials) // TRIALS_PER_FINALIST)
    rounds = min(MAX_FINAL_ROUNDS, 1 + len(trials) // TRIALS_PER_FINAL_ROUND)
    while ranked:
        limit_us = MAX_FINALIST_RATIO * _latency_or_inf(ranked[0])
        finalists = [trial.schedule for trial in ranked[:count] if _latency_or_inf(trial) <= limit_us]
        if winner := fastest_in_turns(task, finalists, runner, rounds):
            return winner
        ranked = ranked[len(finalists) :]
    failures = Counter(trial.status.value for trial in trials if trial.status is not Status.OK)
    example = next((trial.measurement.message for trial in trials if trial.measurement.message), "none passed twice")
    raise TuningError(
        f"none of {len(trials)} programs of {task.name} works ({dict(failures)}); for instance: {example}"
    )


def fastest_in_turns(
    task: Task, schedules: list[Schedule], runner: Measurer, rounds: int = MAX_FINAL_ROUNDS
) -> Trial | None:
    """The fastest schedule that works in every round, or None if none does."""
    results = runner.measure(task, schedules * rounds)
    trials = [Trial(schedule, pooled(results[index :: len(schedules)])) for index, schedule in enumerate(schedules)]
    return min((trial for trial in trials if trial.status is Status.OK), key=_latency_or_inf, default=None)


def _latency_or_inf(trial: Trial) -> float:
    return trial.latency_us or math.inf
