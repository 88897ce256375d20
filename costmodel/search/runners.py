"""Where a search gets its measurements: this host's device, or a recorded one. An absent GPU gives none."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from collectors.check_data import CheckData
from collectors.collector import Collector, Settings
from collectors.device import Device, Target
from collectors.errors import DeviceError
from collectors.measurement import CacheMode, Measurement
from collectors.platforms import platform_of
from collectors.targets import LOCAL_NAME, find_targets
from costmodel.data.reading import SHIPPED, Dataset
from costmodel.data.replay import ReplayRunner
from costmodel.devices.catalog import advice_for, catalogued_gpu, is_gpu_file, plannable_device
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog
from costmodel.search.loop import Measurer
from costmodel.search.worker_pool import pooled_collector
from costmodel.tasks import names
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Task

# A shared budget comes back to a task, whose reference may have taken seconds to compute.
MAX_CACHED_CHECK_BYTES = 1 << 30

_gpu_users: set[int] = set()  # this process, or those that it was forked from


class Runner(Measurer, Protocol):
    """A device that a whole search can run on."""

    device: Device
    cache: CacheMode
    uncounted: set[str]  # costs that the clock has missed

    def candidates(self, task: Task) -> list[Schedule]:
        """The schedules that it can measure."""


class LiveRunner:
    """Builds each program, and has a worker process check and time it."""

    replayed = False

    def __init__(self, collector: Collector) -> None:
        self.collector = collector
        self.device = collector.target.device
        self.cache = collector.settings.cache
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
            while self._cached_bytes() > MAX_CACHED_CHECK_BYTES:
                oldest = next(iter(self._check_data))
                del self._check_data[oldest]
            with self.collector.host_work():
                self._check_data[task] = catalog.check_data(task, self.device)
        return self._check_data[task]

    def _cached_bytes(self) -> int:
        return sum(buffer.size_bytes for data in self._check_data.values() for buffer in data.buffers)


class AbsentRunner:
    """A GPU that is known only by its specification. It has every task's space, and measures nothing."""

    replayed = False

    def __init__(self, device: Device, cache: CacheMode) -> None:
        self.device = device
        self.cache = cache
        self.uncounted: set[str] = set()

    def clock_s(self) -> float:
        return 0

    def candidates(self, task: Task) -> list[Schedule]:
        return catalog.space(task, self.device)

    def measure(self, task: Task, schedules: Sequence[Schedule]) -> list[Measurement]:
        raise DeviceError(
            f"{self.device.name} has no records, so nothing can be measured; give trials=0 for the predicted best "
            "schedule, or device=cuda for a GPU of this host"
        )


@contextmanager
def open_runner(
    device: str = "auto", settings: Settings | None = None, dataset: Dataset | None = None
) -> Iterator[Runner]:
    """A local name measures on the first device that it stands for; any other is replayed if it has records."""
    settings = settings or Settings()
    if LOCAL_NAME.fullmatch(device) and dataset is None:
        with pooled_collector(local_target(device), settings) as collector:
            yield LiveRunner(collector)
    elif dataset is not None:
        yield ReplayRunner(device.lower(), dataset, settings.cache)
    else:
        yield _runner_by_name(device, settings.cache)


def _runner_by_name(name: str, cache: CacheMode) -> Runner:
    if is_gpu_file(name) or catalogued_gpu(name):
        device = plannable_device(name)
        return ReplayRunner(device.name, None, cache) if device.name in SHIPPED else AbsentRunner(device, cache)
    try:
        return ReplayRunner(name.lower(), None, cache)
    except DeviceError as error:
        raise DeviceError(f"{error}. To predict for another GPU: {advice_for(name)}") from None


def local_target(name: str) -> Target:
    """The first device of this host that the name stands for."""
    if _gpu_users - {os.getpid()} and not name.lower().startswith("cpu"):
        raise DeviceError(
            "this process was forked from one that has used the GPU, and CUDA does not work in such a process; "
            'start it with multiprocessing.get_context("spawn")'
        )
    target = find_targets(name)[0]
    if not platform_of(target.device).is_host:
        _gpu_users.add(os.getpid())
    return target


def task_on(runner: Runner, task: Task | str) -> Task:
    """The task, with its dtype settled for the runner's device."""
    if isinstance(task, str):
        task = named_task(runner, task)
    if not isinstance(task, Task):
        raise TaskError(f"a task or its name is needed, not a {type(task).__name__}")
    return catalog.on_device(task, runner.device)


def named_task(runner: Runner, name: str) -> Task:
    """One of our operators. In a replay the name may also be that of an imported task."""
    if not isinstance(runner, ReplayRunner):
        return names.task(name)
    if names.is_operator_name(name.strip().lower()) and not runner.has_only_imported(name):
        return names.task(name)
    return runner.task(name)
