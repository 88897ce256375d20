"""The one budgeted loop, which charges every strategy alike, and the choice of a winner."""

import math
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from collectors.measurement import Measurement, Status, pooled
from collectors.progress import Progress, silent
from costmodel.kernels.schedule import Schedule
from costmodel.programs.errors import TuningError
from costmodel.search.runners import Runner
from costmodel.search.strategies.interface import Strategy
from costmodel.tasks.operators import Task

USUAL_TRIALS = 32
FIRST_ATTEMPTS = 8  # whatever the budget, how many picks may fail before one works
FINALISTS = 5
CLOSE = 1.3  # a program this much slower than the fastest is no finalist


@dataclass(frozen=True)
class Budget:
    """Whichever runs out first."""

    trials: float = math.inf
    seconds: float = math.inf

    @classmethod
    def of(cls, trials: int | None, seconds: float | None, tasks: int = 1) -> "Budget":
        if trials is not None and operator.index(trials) < 0:
            raise ValueError(f"trials is {trials}, but must be 0 or more")
        if seconds is not None and not 0 <= seconds < math.inf:
            raise ValueError(f"seconds is {seconds}, but must be a finite number, 0 or more")
        if seconds is None:
            return cls(USUAL_TRIALS * tasks if trials is None else int(trials))
        return cls(math.inf if trials is None else int(trials), float(seconds))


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


@dataclass(eq=False)
class TaskSearch:
    """One task's search."""

    task: Task
    strategy: Strategy
    history: list[Trial] = field(default_factory=list)
    weight: float = 1  # how often its network runs it
    exhausted: bool = False
    trial_s: float = 0.0  # what its last trials took, each

    def __post_init__(self) -> None:
        self.strategy.tell([trial.schedule for trial in self.history], [trial.latency_us for trial in self.history])

    @property
    def best_us(self) -> float:
        return min(map(_latency_us, self.history), default=math.inf)

    def gain_us(self) -> float:
        """What one more trial should save its network."""
        return math.inf if self.best_us == math.inf else self.weight * self.best_us * self.strategy.expected_gain()

    def advance(self, count: int, runner: Runner) -> None:
        if not (batch := self.strategy.ask(count)):
            self.exhausted = True
            return
        start_s = runner.clock_s()
        results = runner.measure(self.task, batch)
        self.trial_s = (runner.clock_s() - start_s) / len(batch)
        self.strategy.tell(batch, [result.latency_us for result in results])
        self.history += map(Trial, batch, results)


def run_search(pursuits: Sequence[TaskSearch], runner: Runner, budget: Budget, progress: Progress = silent) -> None:
    """Gives each batch to the task that can gain most. Trials made earlier count, and every task gets its first."""
    deadline_s, label = runner.clock_s() + budget.seconds, pursuits[0].task.name if len(pursuits) == 1 else "Trials"
    total = 0 if budget.trials == math.inf else int(budget.trials)
    for pursuit in pursuits:
        while pursuit.best_us == math.inf and len(pursuit.history) < FIRST_ATTEMPTS and not pursuit.exhausted:
            pursuit.advance(1, runner)
            progress(label, sum(len(pursuit.history) for pursuit in pursuits), total)
    gains = {pursuit: pursuit.gain_us() if len(pursuits) > 1 else 1.0 for pursuit in pursuits}
    while gains:
        left, left_s = budget.trials - sum(len(p.history) for p in pursuits), deadline_s - runner.clock_s()
        if left < 1 or left_s <= 0:
            break
        timed = budget.seconds < math.inf
        pursuit = max(gains, key=lambda pursuit: gains[pursuit] / (pursuit.trial_s + 1e-3 if timed else 1))
        # Batches compile in parallel, and single trials teach sooner.
        batch = max(2 if budget.trials <= 8 or len(pursuits) > 1 else 4, min(32, len(pursuit.history) // 8))
        pursuit.advance(math.ceil(min(batch, left, left_s / (pursuit.trial_s + 1e-9))), runner)
        if pursuit.exhausted:
            del gains[pursuit]
        elif len(gains) > 1:
            gains[pursuit] = pursuit.gain_us()
        progress(label, sum(len(pursuit.history) for pursuit in pursuits), total)


def choose_winner(task: Task, trials: Sequence[Trial], runner: Runner) -> Trial:
    """Times the best few again, in turns: the least of many noisy timings is partly luck, and too low to report."""
    ranked = sorted((trial for trial in trials if trial.status is Status.OK), key=_latency_us)
    # In proportion, so that a short search stays short.
    count, rounds = min(FINALISTS, 1 + len(trials) // 4), min(3, 1 + len(trials) // 12)
    while ranked:
        if runner.replayed or len(trials) == 1:
            return ranked[0]
        finalists = [t.schedule for t in ranked[:count] if _latency_us(t) <= CLOSE * _latency_us(ranked[0])]
        if winner := fastest_in_turns(task, finalists, runner, rounds):
            return winner
        ranked = ranked[len(finalists) :]
    failures = Counter(trial.status.value for trial in trials if trial.status is not Status.OK)
    example = next((trial.measurement.message for trial in trials if trial.measurement.message), "none passed twice")
    raise TuningError(
        f"none of {len(trials)} programs of {task.name} works ({dict(failures)}); for instance: {example}"
    )


def fastest_in_turns(task: Task, schedules: list[Schedule], runner: Runner, rounds: int = 3) -> Trial | None:
    results = runner.measure(task, schedules * rounds)
    trials = [Trial(schedule, pooled(results[at :: len(schedules)])) for at, schedule in enumerate(schedules)]
    return min((trial for trial in trials if trial.status is Status.OK), key=_latency_us, default=None)


def _latency_us(trial: Trial) -> float:
    return trial.latency_us or math.inf
