"""A schedule for each of a network's tasks, in a small share of the time that a search takes."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from collectors.builder import Builder, Executable
from collectors.device import Device, Target
from collectors.files import cache_folder, digest, write_text
from collectors.program import Source
from costmodel.graphs.launching import Workspace, time_us
from costmodel.kernels.frozen_steps import split
from costmodel.kernels.schedule import Schedule
from costmodel.models.registry import ModelLike, load_model, provenance_of, usual_model
from costmodel.programs import catalog
from costmodel.programs.errors import TuningError
from costmodel.tasks.operators import Operator

FORMAT = 1
DRAFTED = 48  # by the analytic estimate, for the learned model to rank
WORTH_A_BINARY = 0.01  # of the network's time: for less, a task makes do with a binary that is built anyway
WORTH_TUNING = 0.005
TRIALS = 8
ROUNDS = 3
FILLER = 0.01


@dataclass(frozen=True)
class Ranking:
    schedules: list[Schedule]  # the most promising first
    predicted_us: np.ndarray


def ranking(task: Operator, device: Device, model: ModelLike | None = None) -> Ranking:
    """By default the usual model ranks the families that it knows, and the analytic one the others."""
    space, chosen = catalog.space(task, device), usual_model(device) if model is None else model
    drafted = [
        space[at] for at in np.argsort(load_model("analytic").predict(task, device, space), kind="stable")[:DRAFTED]
    ]
    if model is None and not catalog.planned_families(task, drafted) <= set(
        provenance_of(chosen, device.kind).families
    ):
        chosen = "analytic"
    predicted_us = load_model(chosen, device.kind).predict(task, device, drafted)
    order = np.argsort(predicted_us, kind="stable")
    return Ranking([drafted[at] for at in order], predicted_us[order])


class Chooser:
    def __init__(self, target: Target, place: torch.device, model: ModelLike | None = None) -> None:
        self._target, self._place, self._model, self._builder = target, place, model, Builder()
        self._sources: set[Source] = set()
        self._filler = torch.empty(0)

    def choose(self, counts: Counter[Operator], tunes: bool) -> dict[Operator, Schedule]:
        """Choices are kept, so a network that is compiled again is neither ranked nor timed."""
        device = self._target.device
        chosen = {task: schedule for task in counts if (schedule := self._recall(task, tunes))}
        rankings = {task: ranking(task, device, self._model) for task in counts if task not in chosen}
        shares = {task: counts[task] * found.predicted_us[0] for task, found in rankings.items()}
        total_us = sum(shares.values())
        for task in sorted(rankings, key=lambda task: -shares[task]):
            found = rankings[task]
            near = found.predicted_us <= found.predicted_us[0] + WORTH_A_BINARY * total_us / counts[task]
            options = dict.fromkeys(self._one_of_each_kernel(found.schedules[: near.sum()]))
            chosen[task] = next((s for s in options if self._sources >= self._sources_of(task, s)), found.schedules[0])
            self._sources |= self._sources_of(task, chosen[task])
        tuned = [task for task in rankings if tunes and shares[task] >= WORTH_TUNING * total_us]
        rivals = {task: list(dict.fromkeys([chosen[task], *rankings[task].schedules[: TRIALS - 1]])) for task in tuned}
        self.build([*chosen.items(), *((task, schedule) for task in tuned for schedule in rivals[task])])
        chosen |= {task: self._fastest(task, schedules) for task, schedules in rivals.items()}
        for task in rankings:
            write_text(self._path(task, tunes), json.dumps([chosen[task].family, chosen[task].json]))
        return chosen

    def build(self, pairs: Iterable[tuple[Operator, Schedule]]) -> list[Executable]:
        built = self._builder.link([catalog.program(task, schedule, self._target.device) for task, schedule in pairs])
        for failure in (program for program in built if not isinstance(program, Executable)):
            raise TuningError(f"a kernel does not build ({failure.status}): {failure.message}")
        return [program for program in built if isinstance(program, Executable)]

    def timer(self, task: Operator, schedule: Schedule) -> partial[float]:
        """Of what runs at each call, on made-up data."""
        _, (parameters, program) = split(catalog.parameters(task), *self.build([(task, schedule)]))
        sizes = [-(-math.prod(parameter.shape) * parameter.dtype.itemsize // 1024) * 1024 for parameter in parameters]
        dtype, written = getattr(torch, str(task.dtype)), len(task.input_shapes)
        if self._filler.nbytes < sum(sizes) or self._filler.dtype != dtype:
            self._filler = torch.full((sum(sizes) // dtype.itemsize,), FILLER, dtype=dtype, device=self._place)
        addresses = [self._filler.data_ptr() + sum(sizes[:at]) for at in range(len(sizes))]
        output, launch = (
            torch.empty(sizes[written], dtype=torch.uint8, device=self._place),
            Workspace(self._target, self._place, [program]).launcher(program),
        )

        def call(alive: torch.Tensor = self._filler) -> None:
            launch(*addresses[:written], output.data_ptr(), *addresses[written + 1 :])

        return partial(time_us, call, self._place)

    def _fastest(self, task: Operator, schedules: list[Schedule]) -> Schedule:
        """In turns, by each one's best time. The slower half drops out after each round but the first."""
        timers: Mapping[Schedule, partial[float]] = {schedule: self.timer(task, schedule) for schedule in schedules}
        best = dict.fromkeys(schedules, math.inf)
        for turn in range(ROUNDS + 1):
            best = {schedule: min(time, timers[schedule]()) for schedule, time in best.items()}
            best = dict(sorted(best.items(), key=lambda item: item[1])[: -(-len(best) // 2) if turn else None])
        return next(iter(best))

    def _one_of_each_kernel(self, schedules: Iterable[Schedule]) -> list[Schedule]:
        first: dict[Schedule, Schedule] = {}
        for schedule in schedules:
            first.setdefault(catalog.kernel_of(schedule), schedule)
        return list(first.values())[:TRIALS]

    def _sources_of(self, task: Operator, schedule: Schedule) -> set[Source]:
        return set(catalog.program(task, schedule, self._target.device).sources)

    def _recall(self, task: Operator, tunes: bool) -> Schedule | None:
        """A damaged entry is a miss."""
        try:
            return Schedule.from_json(*json.loads(self._path(task, tunes).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def _path(self, task: Operator, tunes: bool) -> Path:
        device = self._target.device
        model = provenance_of(usual_model(device) if self._model is None else self._model, device.kind).id
        return (
            cache_folder()
            / "choices"
            / f"v{FORMAT}"
            / f"{digest([task.name, task.dtype, device.name, model, tunes, catalog.VERSIONS])}.json"
        )
