"""Where a search gets its measurements: this host's device, or a recorded one."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from collectors.check_data import CheckData
from collectors.collector import Collector, Settings
from collectors.device import Device, Target
from collectors.measurement import CacheMode, Measurement
from collectors.targets import LOCAL_NAME, find_targets
from costmodel.data.reading import Dataset
from costmodel.data.replay import ReplayRunner
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog
from costmodel.tasks import names
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Task

KEPT_CHECK_DATA_BYTES = 1 << 30  # a shared budget comes back to a task, whose reference may have taken seconds
IDLE_S = 20

_idle: dict[Any, tuple[Collector, threading.Timer]] = {}


class Runner(Protocol):
    device: Device
    cache: CacheMode
    replayed: bool
    uncounted: set[str]  # costs that the clock has missed

    def clock_s(self) -> float: ...

    def candidates(self, task: Task) -> list[Schedule]: ...

    def measure(self, task: Task, schedules: Sequence[Schedule]) -> list[Measurement]: ...


class LiveRunner:
    replayed = False

    def __init__(self, collector: Collector) -> None:
        self.collector, self.device, self.cache = collector, collector.target.device, collector.settings.cache
        self.uncounted: set[str] = set()
        self._check_data: dict[Task, CheckData] = {}

    def clock_s(self) -> float:
        return time.perf_counter()

    def candidates(self, task: Task) -> list[Schedule]:
        return catalog.space(task, self.device)

    def measure(self, task: Task, schedules: Sequence[Schedule]) -> list[Measurement]:
        programs = [catalog.program(task, schedule, self.device) for schedule in schedules]
        return list(self.collector.measure(self.check_data(task), programs))

    def check_data(self, task: Task) -> CheckData:
        if task not in self._check_data:
            while sum(b.size_bytes for kept in self._check_data.values() for b in kept.buffers) > KEPT_CHECK_DATA_BYTES:
                del self._check_data[next(iter(self._check_data))]
            with self.collector.host_work():
                self._check_data[task] = catalog.check_data(task, self.device)
        return self._check_data[task]


@contextmanager
def open_runner(
    device: str = "auto", settings: Settings | None = None, dataset: Dataset | None = None
) -> Iterator[Runner]:
    """A local name measures on the first device that it stands for; any other is replayed."""
    settings = settings or Settings()
    if LOCAL_NAME.fullmatch(device) and dataset is None:
        with _lent_collector(find_targets(device)[0], settings) as collector:
            yield LiveRunner(collector)
    else:
        yield ReplayRunner(device.lower(), dataset, settings.cache)


def task_on(runner: Runner, task: Task | str) -> Task:
    """With its dtype settled. In a replay, a name may be that of an imported task."""
    if isinstance(task, str) and isinstance(runner, ReplayRunner) and not names.is_operator_name(task.strip().lower()):
        return runner.task(task)
    if not isinstance(task, Task | str):
        raise TaskError(f"a task or its name is needed, not a {type(task).__name__}")
    return catalog.on_device(names.task(task) if isinstance(task, str) else task, runner.device)


@contextmanager
def _lent_collector(target: Target, settings: Settings) -> Iterator[Collector]:
    """Starting a worker takes longer than a short search, so one waits a little for the next."""
    key, collector = (os.getpid(), target), Collector(target, settings)
    if waiting := _idle.pop(key, None):
        waiting[1].cancel()
        collector.take_worker(waiting[0])
    try:
        yield collector
        collector.unload()
    except BaseException:
        collector.close()
        raise
    timer = threading.Timer(IDLE_S, _retire, [key])
    timer.daemon = True
    if _idle.setdefault(key, (collector, timer))[0] is collector:
        timer.start()
    else:
        collector.close()


def _retire(key: Any) -> None:
    if waiting := _idle.pop(key, None):
        waiting[0].close()
