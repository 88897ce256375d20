"""The one budgeted loop, which charges every strategy alike, and the choice of a winner."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from collectors.errors import UserError
from collectors.measurement import Measurement, Status, pooled
from collectors.progress import Progress, silent
from costmodel.kernels.schedule import Schedule
from costmodel.search.runners import Runner
from costmodel.search.strategies import Strategy
from costmodel.tasks.operators import Task

FINALISTS = 5
FINAL_ROUNDS = 3
CLOSE = 1.3  # a program this much slower than the fastest is no finalist


class TuningError(UserError, RuntimeError):
    """A search ended without a kernel that gives the right result."""


@dataclass(frozen=True)
class Trial:
    schedule: Schedule
    measurement: Measurement

    @property
    def status(self) -> Status:
        return self.measurement.status

    @property
    def latency_us(self) -> float | None:
        return self.measurement.latency_us


def run_search(
    task: Task,
    strategy: Strategy,
    runner: Runner,
    budget: int,
    history: Sequence[Trial] = (),
    progress: Progress = silent,
) -> list[Trial]:
    """Continues `history` until it holds `budget` trials, or the space is used up."""
    trials = list(history)
    strategy.tell([trial.schedule for trial in trials], [trial.measurement for trial in trials])
    while len(trials) < budget:
        # Batches compile in parallel, and single trials teach sooner.
        batch = strategy.ask(min(budget - len(trials), max(2 if budget <= 8 else 4, min(32, len(trials) // 8))))
        if not batch:
            break
        results = runner.measure(task, batch)
        strategy.tell(batch, results)
        trials += map(Trial, batch, results)
        progress(task.name, len(trials), budget)
    return trials


def choose_winner(task: Task, trials: Sequence[Trial], runner: Runner) -> Trial:
    """Times the best few again, in turns: the least of many noisy timings is partly luck, and too low to report."""
    ranked = sorted((trial for trial in trials if trial.status is Status.OK), key=_latency_us)
    while ranked:
        finalists = [
            trial.schedule for trial in ranked[:FINALISTS] if _latency_us(trial) <= CLOSE * _latency_us(ranked[0])
        ]
        if runner.replayed or len(trials) == 1:
            return ranked[0]
        results = runner.measure(task, finalists * FINAL_ROUNDS)
        again = [Trial(schedule, pooled(results[at :: len(finalists)])) for at, schedule in enumerate(finalists)]
        if sound := [trial for trial in again if trial.status is Status.OK]:
            return min(sound, key=_latency_us)
        ranked = ranked[len(finalists) :]
    failures = Counter(trial.status.value for trial in trials if trial.status is not Status.OK)
    example = next((trial.measurement.message for trial in trials if trial.measurement.message), "none passed twice")
    raise TuningError(
        f"none of {len(trials)} programs of {task.name} works ({dict(failures)}); for instance: {example}"
    )


def _latency_us(trial: Trial) -> float:
    return trial.latency_us or math.inf
