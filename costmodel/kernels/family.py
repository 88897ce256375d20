"""What every kernel family provides."""

from collections.abc import Callable, Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from collectors.device import Device
from collectors.program import Program
from costmodel.kernels.plan import Plan
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.tasks.operators import Conv2d, Operator


class Family(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def version(self) -> int:
        """Stored in records. It changes whenever an existing schedule would give other code."""

    @property
    def knobs(self) -> Collection[str]: ...

    def space(self, task: Any, device: Device) -> list[Schedule]:
        """Every legal schedule, slow ones too. Empty if the family cannot run the task there."""

    def plan(self, task: Any, knobs: Knobs, device: Device) -> Plan: ...

    def program(self, task: Any, schedule: Schedule, device: Device) -> Program: ...


@cache
def device_code(*names: str) -> str:
    return "".join((Path(__file__).parent / name).read_text() for name in names)


def image_fields(task: Operator | None) -> list[int]:
    """H, W, C, P, Q, S, stride and pad, as every family's `Problem` lists them."""
    if not isinstance(task, Conv2d):
        return [0] * 8
    return [task.height, task.width, task.channels, *task.output_shape[1:3], task.filter, task.stride, task.padding]


def defines(values: Mapping[str, object], spell: Callable[[str], str] = str.upper) -> str:
    return "".join(f"#define {spell(name)} {value}\n" for name, value in values.items())
