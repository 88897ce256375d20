"""What every kernel family provides."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Protocol

from collectors.device import Device
from collectors.program import Program
from costmodel.kernels.lowering.contraction import Contraction
from costmodel.kernels.lowering.row_wise import RowWise
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Plan
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.tasks.errors import TaskError

BACKENDS_FOLDER = Path(__file__).parents[1] / "backends"
INCLUDE = re.compile(r'#include "(.+)"\n')


class Family(Protocol):
    """A kernel template with knobs, such as `mma` or `rows`."""

    @property
    def name(self) -> str: ...

    @property
    def version(self) -> int:
        """Stored in records. It changes whenever an existing schedule would give other code."""

    @property
    def kind(self) -> str:
        """The kind of device that it runs on."""

    @property
    def knobs(self) -> Collection[str]: ...

    @property
    def compiled(self) -> Collection[str]:
        """The knobs that change the binary. The others are run-time arguments."""

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        """Every legal schedule, slow ones too. Empty if the family cannot run the stage there."""

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        """What the cost models see of many schedules at once. Each knob is an array with a value for each."""

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        """The schedule's sources and launches. Their pointers number the stage's tensors."""


@cache
def device_code(*names: str) -> str:
    """The files' text, with what they include in place, so that a source is whole and its cache key covers it all."""
    return "".join(_with_includes(BACKENDS_FOLDER / name) for name in names)


def _with_includes(path: Path) -> str:
    return INCLUDE.sub(lambda line: path.with_name(line[1]).read_text(), path.read_text())


def gemm_of(stage: Stage) -> Contraction:
    if not stage.contraction:
        raise TaskError("this family needs a sum of products, which the task is not")
    return stage.contraction


def row_wise_of(stage: Stage) -> RowWise:
    if not stage.row_wise:
        raise TaskError("this family needs reductions along rows, which the task does not have")
    return stage.row_wise


def defines(values: Mapping[str, object], spell: Callable[[str], str] = str.upper) -> str:
    """A `#define` for each value, by default with its name in capitals."""
    return "".join(f"#define {spell(name)} {value}\n" for name, value in values.items())
