"""Measuring without a worker: our kernels in this process, and programs that another tool times."""

import time
from collections.abc import Callable, Iterable, Sequence

from collectors.builder import Builder, Executable
from collectors.device import Target
from collectors.measurement import Measurement, Status
from costmodel.backends.registry import backend_of
from costmodel.backends.timing import Call, Sampler, time_in_turns
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog
from costmodel.search.strategies.interface import Latencies
from costmodel.tasks.operators import Task

ROUNDS = 2  # the first also warms the caches, so the best of all counts
# Quick programs are timed more often, since their timings vary more.
FURTHER_US = 60_000
MAX_FURTHER_ROUNDS = 8

Binder = Callable[[Task, Executable], Call]  # gives a built program buffers to run on


class InProcessRunner:
    """Times programs in this process, by the back end's timer.

    It starts no worker and computes no reference, so it is quick, and checks no result. Its times only choose between
    programs, and are never stored or shown.
    """

    replayed = False

    def __init__(self, target: Target, bind: Binder) -> None:
        self.target = target
        self.device = target.device
        self._bind = bind
        self._builder = Builder()

    def clock_s(self) -> float:
        return time.perf_counter()

    def build(self, pairs: Iterable[tuple[Task, Schedule]]) -> list[Executable | Measurement]:
        """Builds in parallel, and each source only once. A failed build gives its measurement."""
        return self._builder.link([catalog.program(task, schedule, self.device) for task, schedule in pairs])

    def measure(self, task: Task, schedules: Sequence[Schedule]) -> list[Measurement]:
        built = self.build((task, schedule) for schedule in schedules)
        samplers = {
            index: self.program_sampler(task, program)
            for index, program in enumerate(built)
            if isinstance(program, Executable)
        }
        runs_us = time_in_turns(samplers, ROUNDS)
        round_us = sum(map(min, runs_us.values()))
        further_rounds = min(MAX_FURTHER_ROUNDS, int(FURTHER_US / max(round_us, 1)))
        for index, further in time_in_turns(samplers, further_rounds).items():
            runs_us[index] += further
        return [
            Measurement(status=Status.OK, runs_us=(min(runs_us[index]),)) if isinstance(result, Executable) else result
            for index, result in enumerate(built)
        ]

    def program_sampler(self, task: Task, program: Executable) -> Sampler:
        return self.call_sampler(self._bind(task, program))

    def call_sampler(self, call: Call) -> Sampler:
        """Times any work on the device just as a program is timed, so that the two can be compared."""
        backend = backend_of(self.device)
        return backend.timer(self.target).sampler([call] * backend.calls_per_timing)


class CallbackRunner:
    """Leaves the measuring to the tuner that a plug-in serves."""

    replayed = False

    def __init__(self, measure: Callable[[Sequence[Schedule]], Latencies]) -> None:
        self._measure = measure

    def clock_s(self) -> float:
        return time.perf_counter()

    def measure(self, task: Task, schedules: Sequence[Schedule]) -> list[Measurement]:
        return [
            Measurement(status=Status.OK, runs_us=(latency_us,)) if latency_us else Measurement(status=Status.FAILED)
            for latency_us in self._measure(schedules)
        ]
