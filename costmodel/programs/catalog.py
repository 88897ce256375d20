"""The one way in to the families: a task's space, programs, plans and test data on a device."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from collectors.check_data import CheckData, dtype_of
from collectors.device import Device
from collectors.program import Program
from collectors.records import ProgramId
from costmodel.backends.registry import FAMILIES, backend_of
from costmodel.kernels.lowering.fusion import fusions
from costmodel.kernels.parameters import Parameter
from costmodel.kernels.plan import Plan, knob_plan
from costmodel.kernels.schedule import Schedule, by_form
from costmodel.programs import chain
from costmodel.programs.check_data import operator_check_data
from costmodel.programs.custom import CustomTask
from costmodel.programs.spaces import stage_space
from costmodel.programs.tvm_replay.planning import trace_plan
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Operator, Task

# A chain's entry is only the least that it can be: `program_id` gives the version of each.
VERSIONS = {name: family.version for name, family in FAMILIES.items()} | {chain.NAME: chain.VERSION}

SomeTask = TypeVar("SomeTask", bound=Task)


def on_device(task: SomeTask, device: Device) -> SomeTask:
    """The task with its dtype settled."""
    if task.dtype is None:
        return task.with_dtype(default_dtype(device))
    dtypes = backend_of(device).dtypes
    if isinstance(task, Operator) and task.dtype not in dtypes:
        offered = f"{device.kind.upper()} kernels are {' or '.join(dtypes)}"
        raise TaskError(f"{offered}, so {task.name} cannot run in {task.dtype} on {device.name}")
    return task


def default_dtype(device: Device) -> str:
    return backend_of(device).dtypes[0]


def space(task: Task, device: Device) -> list[Schedule]:
    if isinstance(task, CustomTask):
        return task.kernel.space(task, device)
    schedules: list[Schedule] = []
    for number, stages in enumerate(fusions(task) if isinstance(task, Operator) else ()):
        assert isinstance(task, Operator)
        schedules += stage_space(stages[0], device) if len(stages) == 1 else chain.space(task, number, device)
    if not schedules:
        raise TaskError(f"no kernel family can run {task.name} in {task.dtype} on {device.name}")
    return schedules


def program(task: Task, schedule: Schedule, device: Device) -> Program:
    if isinstance(task, CustomTask):
        return task.kernel.program(task, schedule, device)
    assert isinstance(task, Operator)
    return chain.program(task, schedule, device)


def program_id(task: Task, schedule: Schedule) -> ProgramId:
    return ProgramId(schedule.family, _version(task, schedule.family, [schedule]), schedule.json)


def family_versions(task: Task, schedules: Sequence[Schedule]) -> dict[str, int]:
    """For each family among the schedules, a version that changes whenever the code of any of its schedules does."""
    by_family = defaultdict(list)
    for schedule in schedules:
        by_family[schedule.family].append(schedule)
    return {family: _version(task, family, members) for family, members in by_family.items()}


def _version(task: Task, family: str, schedules: Sequence[Schedule]) -> int:
    if isinstance(task, CustomTask):
        return task.kernel.version
    if isinstance(task, Operator) and family == chain.NAME:
        return chain.version(task, *schedules)
    return VERSIONS[family]


def kernel_of(schedule: Schedule) -> Schedule:
    """Only the knobs that are compiled in. Schedules that agree in them share a binary."""
    compiled = FAMILIES[schedule.family].compiled if schedule.family in FAMILIES else schedule
    return Schedule(schedule.family, tuple(knob for knob in schedule.knobs if knob[0] in compiled))


def check_data(task: Task, device: Device) -> CheckData:
    if isinstance(task, CustomTask):
        return task.kernel.check_data(task, device)
    assert isinstance(task, Operator)
    return operator_check_data(task, device)


def parameters(task: Task) -> list[Parameter]:
    """One for each buffer of the task's check data."""
    if isinstance(task, CustomTask):
        return [parameter for parameter in task.signature if parameter.role != "scalar"]
    assert isinstance(task, Operator)
    dtype = dtype_of(task.dtype)
    inputs = [
        Parameter(name, "input", dtype, shape, frozen=at in task.frozen)
        for at, (name, shape) in enumerate(task.input_shapes.items())
    ]
    return [*inputs, Parameter("y", "output", dtype, task.output_shape)]


def planned_families(task: Task, schedules: Sequence[Schedule]) -> set[str]:
    """As models see them: a chain counts as its longest stage."""
    one_of_each = {(schedule.form, schedule.get("fusion")): schedule for schedule in schedules}.values()
    return {
        chain.leading_family(task, s) if s.family == chain.NAME and isinstance(task, Operator) else s.family
        for s in one_of_each
    }


def plans(task: Task, schedules: Sequence[Schedule], device: Device) -> Iterator[tuple[str, np.ndarray, Plan]]:
    """The schedules in sets that differ only in numbers: each set's family, positions and plan."""
    for family, rows, knobs in by_form(schedules):
        first = schedules[rows[0]]
        if first.skeleton:
            yield family, rows, trace_plan(task, first, knobs, device)
        elif isinstance(task, Operator) and family in FAMILIES:
            yield family, rows, FAMILIES[family].plan(chain.parts(task, first)[0][0], knobs, device)
        elif isinstance(task, Operator) and family == chain.NAME:
            for same in (knobs["fusion"] == number for number in np.unique(knobs["fusion"])):
                plan = chain.plan(task, {k: column[same] for k, column in knobs.items()}, device)
                yield chain.leading_family(task, schedules[rows[same][0]]), rows[same], plan
        else:
            yield family, rows, knob_plan(knobs)
