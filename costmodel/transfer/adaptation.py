"""On a new machine: measure for a while, adapt a model, and judge it on tasks that were kept aside."""

import itertools
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from collectors.errors import DeviceError
from collectors.measurement import Measurement
from collectors.progress import Progress, silent
from collectors.records import TaskLabels, measured_columns, shared_columns
from collectors.shards import ShardWriter
from costmodel.data.groups import Group
from costmodel.kernels.schedule import Schedule
from costmodel.models.interface import CostModel
from costmodel.models.metrics import Scored
from costmodel.programs import catalog
from costmodel.sampling import first_to_measure
from costmodel.search.runners import LiveRunner
from costmodel.tasks.networks import NETWORKS, network_tasks
from costmodel.tasks.operators import Operator

ASIDE_ONE_IN = 3
PROGRAMS = 24  # of each task
BATCH = 8
LARGEST_FLOPS = {"cpu": 6e8, "cuda": 2e10}  # so that a minute covers many tasks
LARGEST_BYTES = 16 << 20
BATCH_SIZES = (1, 2, 3, 6, 12, 24, 48, 96, 192, 384, 768)  # mostly not those of the shipped records
PICKS = 3


@dataclass(frozen=True)
class Measured:
    train: list[Group]
    aside: list[Group]


@dataclass(frozen=True)
class Verdict:
    picks: float  # the mean speed of a task's first three picks, over that of its best measured program
    latency_error: float

    @classmethod
    def of(cls, model: CostModel, groups: list[Group]) -> "Verdict":
        scored = [Scored(group, model.predict(group.task, group.device, group.schedules)) for group in groups]
        speeds = [(item.group.latency_us.min() / item.group.latency_us[item.picks(PICKS)]).mean() for item in scored]
        return cls(float(np.mean(speeds)), float(np.concatenate([item.errors for item in scored]).mean()))

    def beats(self, other: "Verdict") -> bool:
        """Picks decide, since tuning needs only the order. Where they are level, the times do."""
        return (round(self.picks, 2), -self.latency_error) > (round(other.picks, 2), -other.latency_error)


def measure_for(
    model: CostModel, runner: LiveRunner, seconds: float, out: Path, seed: int = 0, progress: Progress = silent
) -> Measured:
    """Layers of the named networks that the model has not seen. The records are stored in `out`."""
    start, random, device, measured = time.perf_counter(), np.random.default_rng(seed), runner.device, Measured([], [])
    for task, aside in _tasks(model, runner, random):
        schedules = runner.candidates(task)
        order = first_to_measure(model.predict(task, device, schedules), random)[:PROGRAMS]
        chosen, results = [schedules[at] for at in order], list[Measurement]()
        while len(results) < len(chosen) and time.perf_counter() - start < seconds:
            results += runner.measure(task, chosen[len(results) : len(results) + BATCH])
            progress("Seconds of measuring", int(min(seconds, time.perf_counter() - start)), int(seconds))
        if not results:
            break
        pairs = list(zip(chosen, results, strict=False))
        _store(task, pairs, runner, out)
        sound = {schedule: result.latency_us for schedule, result in pairs if result.latency_us and not result.flags}
        if len(sound) > PICKS:
            group = Group(task, device, (), list(sound), np.array(list(sound.values())))
            (measured.aside if aside else measured.train).append(group)
    if not (measured.train and measured.aside):
        raise DeviceError(f"{seconds:g} s gave too few sound timings to adapt and to judge by; allow more seconds")
    return measured


def _store(task: Operator, pairs: list[tuple[Schedule, Measurement]], runner: LiveRunner, out: Path) -> None:
    labels, writer = TaskLabels(task=task.name, dtype=str(task.dtype), sampling="model"), ShardWriter(out)
    shared = shared_columns(labels, runner.check_data(task), runner.collector.target, runner.cache, 0)
    for schedule, result in pairs:
        writer.add(shared | measured_columns(catalog.program_id(task, schedule), result))
    writer.flush()


def _tasks(model: CostModel, runner: LiveRunner, random: np.random.Generator) -> Iterator[tuple[Operator, bool]]:
    """Whether a task is kept aside depends on its name alone, so that no run judges by what an earlier one learned."""
    listed = {task.name: task for network in NETWORKS for task in network_tasks(network, BATCH_SIZES)}
    tasks = [catalog.on_device(listed[name], runner.device) for name in sorted(listed.keys() - model.provenance.tasks)]
    tasks = [t for t in tasks if t.flops <= LARGEST_FLOPS[runner.device.kind] and sum(t.tensor_bytes) <= LARGEST_BYTES]
    sides: dict[bool, list[Operator]] = {False: [], True: []}
    for at in random.permutation(len(tasks)):
        sides[zlib.crc32(tasks[at].name.encode()) % ASIDE_ONE_IN == 0].append(tasks[at])
    for aside in itertools.cycle([False, True, False]):
        if not sides[aside]:
            return
        yield sides[aside].pop(), aside
