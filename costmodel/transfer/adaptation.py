"""On a new machine: measure for a while, and judge an adapted model on tasks that were held out."""

import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from collectors.device import Device
from collectors.errors import DeviceError
from collectors.progress import Progress, silent
from collectors.records import TaskLabels, measured_columns, shared_columns
from collectors.shards import ShardWriter
from costmodel.backends.registry import backend_of
from costmodel.data.groups import Group
from costmodel.models.interface import CostModel
from costmodel.models.metrics import Scored
from costmodel.programs import catalog
from costmodel.sampling import first_to_measure
from costmodel.search.budget import Budget
from costmodel.search.loop import TaskSearch, Trial, run_search
from costmodel.search.ranking import choose_predictor
from costmodel.search.runners import LiveRunner
from costmodel.search.strategies.ranked import RankedSearch
from costmodel.tasks.networks import NETWORKS, network_tasks
from costmodel.tasks.operators import Operator

HELD_OUT_ONE_IN = 3
PROGRAMS_PER_TASK = 24
BATCH_SIZE = 8
MAX_TASK_BYTES = 16 << 20
NETWORK_BATCH_SIZES = (1, 2, 3, 6, 12, 24, 48, 96, 192, 384, 768)  # mostly not those of the shipped records
SCORED_PICKS = 3
PICK_SCORE_DECIMALS = 2  # pick scores that round to the same count as level


@dataclass(frozen=True)
class AdaptationData:
    train: list[Group] = field(default_factory=list)
    held_out: list[Group] = field(default_factory=list)


@dataclass(frozen=True)
class ModelScore:
    """How well a model does on held-out tasks."""

    picks: float  # the mean speed of a task's first three picks, over that of its best measured program
    latency_error: float

    @classmethod
    def of(cls, model: CostModel | None, groups: list[Group]) -> "ModelScore":
        """None scores whichever model answers for each task by default."""
        speeds = []
        errors = []
        for group in groups:
            answering = model or choose_predictor(group.task, group.device, None, group.schedules).load()
            scored = Scored(group, answering.predict(group.task, group.device, group.schedules))
            speeds.append((group.latency_us.min() / group.latency_us[scored.picks(SCORED_PICKS)]).mean())
            errors.append(scored.errors)
        return cls(float(np.mean(speeds)), float(np.concatenate(errors).mean()))

    def beats(self, other: "ModelScore") -> bool:
        """Picks decide, since tuning needs only the order. Where they are level, the predicted times do."""
        mine = round(self.picks, PICK_SCORE_DECIMALS)
        theirs = round(other.picks, PICK_SCORE_DECIMALS)
        if mine != theirs:
            return mine > theirs
        return self.latency_error < other.latency_error


def measure_for(
    model: CostModel, runner: LiveRunner, seconds: float, out: Path, seed: int = 0, progress: Progress = silent
) -> AdaptationData:
    """Measures layers of the named networks that the model has not seen, and stores the records in `out`."""
    start_s = runner.clock_s()
    random = np.random.default_rng(seed)
    data = AdaptationData()

    def report(*_: object) -> None:
        progress("Seconds of measuring", int(min(seconds, runner.clock_s() - start_s)), int(seconds))

    for task, held_out in _tasks(model, runner.device, random):
        schedules = runner.candidates(task)
        order = first_to_measure(model.predict(task, runner.device, schedules), random)[:PROGRAMS_PER_TASK]
        seconds_left = seconds - (runner.clock_s() - start_s)
        if seconds_left <= 0:
            break
        strategy = RankedSearch.in_order([schedules[index] for index in order])
        search = TaskSearch(task, strategy, batch_size=lambda _: BATCH_SIZE)
        run_search([search], runner, Budget(PROGRAMS_PER_TASK, seconds_left), report)
        _store(task, search.history, runner, out)
        sound = [trial for trial in search.history if trial.latency_us and not trial.measurement.flags]
        if len(sound) > SCORED_PICKS:
            latencies_us = np.array([trial.latency_us for trial in sound])
            group = Group(task, runner.device, (), [trial.schedule for trial in sound], latencies_us)
            (data.held_out if held_out else data.train).append(group)
    if not (data.train and data.held_out):
        raise DeviceError(f"{seconds:g} s gave too few sound timings to adapt and to judge by; allow more seconds")
    return data


def _store(task: Operator, trials: list[Trial], runner: LiveRunner, out: Path) -> None:
    labels = TaskLabels(task=task.name, dtype=str(task.dtype), sampling="model")
    shared = shared_columns(labels, runner.check_data(task), runner.collector.target, runner.cache, 0)
    writer = ShardWriter(out)
    for trial in trials:
        writer.add(shared | measured_columns(catalog.program_id(task, trial.schedule), trial.measurement))
    writer.flush()


def _tasks(model: CostModel, device: Device, random: np.random.Generator) -> Iterator[tuple[Operator, bool]]:
    """Small tasks in random order, and whether each is held out.

    That depends on a task's name alone, so that no run is judged on what an earlier one learned.
    """
    by_name = {task.name: task for network in NETWORKS for task in network_tasks(network, NETWORK_BATCH_SIZES)}
    unseen = [catalog.on_device(by_name[name], device) for name in sorted(by_name.keys() - model.provenance.tasks)]
    max_flops = backend_of(device).task_sizing.adapt_max_flops
    small = [task for task in unseen if task.flops <= max_flops and sum(task.tensor_bytes) <= MAX_TASK_BYTES]
    queues: dict[bool, list[Operator]] = {False: [], True: []}
    for index in random.permutation(len(small)):
        held_out = zlib.crc32(small[index].name.encode()) % HELD_OUT_ONE_IN == 0
        queues[held_out].append(small[index])
    for held_out in itertools.cycle([False, True, False]):
        if not queues[held_out]:
            return
        yield queues[held_out].pop(), held_out
