"""Where a search gets its measurements: this host's device, or a recorded one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from collectors.collector import Collector, Settings
from collectors.device import Device
from collectors.measurement import CacheMode, Measurement
from collectors.targets import LOCAL_NAME, find_targets
from collectors.workload import Workload
from costmodel.data.reading import Dataset
from costmodel.data.replay import ReplayRunner
from costmodel.kernels import catalog
from costmodel.kernels.schedule import Schedule
from costmodel.tasks.operators import Task


class Runner(Protocol):
    device: Device
    cache: CacheMode
    replayed: bool

    def candidates(self, task: Task) -> list[Schedule]: ...

    def measure(self, task: Task, schedules: Sequence[Schedule]) -> list[Measurement]: ...


class LiveRunner:
    replayed = False

    def __init__(self, collector: Collector) -> None:
        self.collector, self.device, self.cache = collector, collector.target.device, collector.settings.cache
        self._loaded: tuple[Task, Workload] | None = None

    def candidates(self, task: Task) -> list[Schedule]:
        return catalog.space(task, self.device)

    def measure(self, task: Task, schedules: Sequence[Schedule]) -> list[Measurement]:
        programs = [catalog.program(task, schedule, self.device) for schedule in schedules]
        return list(self.collector.measure(self.workload(task), programs))

    def workload(self, task: Task) -> Workload:
        if self._loaded is None or self._loaded[0] != task:
            with self.collector.host_work():
                self._loaded = task, catalog.workload(task, self.device)
        return self._loaded[1]


@contextmanager
def open_runner(
    device: str = "auto", settings: Settings | None = None, dataset: Dataset | None = None
) -> Iterator[Runner]:
    """A local name measures on the first device that it stands for; any other is replayed."""
    settings = settings or Settings()
    if LOCAL_NAME.fullmatch(device) and dataset is None:
        with Collector(find_targets(device)[0], settings) as collector:
            yield LiveRunner(collector)
    else:
        yield ReplayRunner(device.lower(), dataset, settings.cache)
