"""Which of a task's programs a collection job measures."""

import zlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from collectors.check_data import CheckData
from collectors.device import Device
from collectors.program import Program
from collectors.records import ProgramId, TaskLabels
from costmodel.kernels.knob_grid import MAX_LISTED
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog
from costmodel.programs.custom import CustomTask
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Task

if TYPE_CHECKING:
    from costmodel.models.interface import CostModel

SAMPLINGS = ("uniform", "exhaustive", "model")
GREED = 8  # a program predicted twice as fast as another is 2**8 times as likely to be drawn next
ADAPTING_GREED = 20


def first_to_measure(predicted_us: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The order that teaches a model of another device most: two of its favourites, then one program at random.

    The favourites are where a wrong pick would come from, and the others keep its times and intervals right.
    """
    favourites = np.argsort(ADAPTING_GREED * np.log(predicted_us) - random.gumbel(size=len(predicted_us)))
    pairs = np.resize(favourites, (len(favourites), 2))
    return pd.unique(np.column_stack([pairs, random.permutation(len(favourites))]).ravel())


@dataclass(frozen=True, kw_only=True)
class SampledTask:
    """A larger `programs` only adds to a smaller one's sample, so a dataset can be grown."""

    task: Task  # with its dtype settled
    network: str | None = None
    programs: int | None = None  # None takes all
    seed: int = 0
    model: "CostModel | None" = None  # leads the sampling, if given

    @property
    def labels(self) -> TaskLabels:
        assert self.task.dtype
        return TaskLabels(
            task=self.task.name,
            dtype=self.task.dtype,
            network=self.network,
            sizes=self.task.recorded_sizes,
            sampling="exhaustive" if self.programs is None else "model" if self.model else "uniform",
        )

    def sample(self, device: Device) -> list[ProgramId]:
        if self.programs is None and isinstance(self.task, CustomTask) and not self.task.kernel.grid_of_knobs.listable:
            raise TaskError(f"{self.task.name} has over {MAX_LISTED:,} combinations of knobs, so ask for a sample")
        schedules = catalog.space(self.task, device)
        # Sorting by Gumbel noise plus log weights draws without replacement. Even a whole space is measured in random
        # order, so that drift is not mistaken for the effect of a knob.
        keys = np.random.default_rng([self.seed, zlib.crc32(self.task.name.encode())]).gumbel(size=len(schedules))
        if self.model:
            keys -= GREED * np.log(self.model.predict(self.task, device, schedules))
        return [catalog.program_id(self.task, schedules[index]) for index in np.argsort(-keys)[: self.programs]]

    def program(self, program: ProgramId, device: Device) -> Program:
        return catalog.program(self.task, Schedule.from_json(program.family, program.schedule), device)

    def check_data(self, device: Device) -> CheckData:
        return catalog.check_data(self.task, device)
