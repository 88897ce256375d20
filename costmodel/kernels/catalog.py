"""The one way in to the families: a task's space, programs, plans and test data on a device."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from collectors.device import Device
from collectors.program import Program
from collectors.records import ProgramId
from collectors.workload import Workload
from costmodel.kernels.cpu.dot import Dot
from costmodel.kernels.cpu.outer import Outer
from costmodel.kernels.cuda.mma import Mma
from costmodel.kernels.cuda.simt import Simt
from costmodel.kernels.cuda.wgmma import Wgmma
from costmodel.kernels.custom import CustomTask
from costmodel.kernels.family import Family
from costmodel.kernels.parameters import Parameter
from costmodel.kernels.plan import Plan, knob_plan
from costmodel.kernels.schedule import Schedule, knob_columns
from costmodel.kernels.traces.planning import trace_plan
from costmodel.kernels.traces.trace import Trace
from costmodel.kernels.workloads import operator_workload
from costmodel.tasks.operators import Operator, Task, TaskError

FAMILIES: dict[str, Family] = {family.name: family for family in (Mma(), Wgmma(), Simt(), Outer(), Dot())}
# The first tier that can run a task gives its space: CUDA cores are no match for tensor cores.
TIERS = {"cuda": (("mma", "wgmma"), ("simt",)), "cpu": (("outer", "dot"),)}
RUN_TIME_KNOBS = frozenset({"splits", "mc", "nc", "kc", "pack", "threads", "column_threads"})
DEFAULT_DTYPE = {"cuda": "float16", "cpu": "float32"}

SomeTask = TypeVar("SomeTask", bound=Task)


def on_device(task: SomeTask, device: Device) -> SomeTask:
    """The task with its dtype settled."""
    if isinstance(task, Operator) and device.kind == "cpu" and task.dtype not in (None, "float32"):
        raise TaskError(f"CPU kernels are float32, so {task.name} cannot run in {task.dtype} on {device.name}")
    return task.with_dtype(task.dtype or DEFAULT_DTYPE[device.kind])


def space(task: Task, device: Device) -> list[Schedule]:
    if isinstance(task, CustomTask):
        return task.kernel.space(task, device)
    if isinstance(task, Operator):
        for tier in TIERS[device.kind]:
            if schedules := [schedule for name in tier for schedule in FAMILIES[name].space(task, device)]:
                return schedules
    raise TaskError(f"no kernel family can run {task.name} in {task.dtype} on {device.name}")


def program(task: Task, schedule: Schedule, device: Device) -> Program:
    return _family(task, schedule).program(task, schedule, device)


def program_id(task: Task, schedule: Schedule) -> ProgramId:
    return ProgramId(schedule.family, _family(task, schedule).version, schedule.json)


def kernel_of(schedule: Schedule) -> Schedule:
    """Only the knobs that are compiled in. Schedules that agree in them share a binary."""
    return Schedule(schedule.family, tuple(knob for knob in schedule.knobs if knob[0] not in RUN_TIME_KNOBS))


def workload(task: Task, device: Device) -> Workload:
    if isinstance(task, CustomTask):
        return task.kernel.workload(task, device)
    assert isinstance(task, Operator)
    return operator_workload(task, device)


def parameters(task: Task) -> list[Parameter]:
    """One for each buffer of the task's workload."""
    if isinstance(task, CustomTask):
        return [parameter for parameter in task.signature if parameter.role != "scalar"]
    assert isinstance(task, Operator)
    dtype = np.dtype(task.dtype)
    inputs = [Parameter(name, "input", dtype, shape) for name, shape in task.input_shapes.items()]
    return [*inputs, Parameter("y", "output", dtype, task.output_shape)]


def plans(task: Task, schedules: Sequence[Schedule], device: Device) -> Iterator[tuple[str, np.ndarray, Plan]]:
    """The schedules in sets that differ only in numbers: each set's family, positions and plan."""
    positions = defaultdict(list)
    for position, schedule in enumerate(schedules):
        positions[schedule.form].append(position)
    for (family, *_), rows in positions.items():
        knobs = knob_columns([schedules[row] for row in rows])
        if isinstance(first := schedules[rows[0]], Trace):
            plan = trace_plan(task, first, knobs, device)
        elif isinstance(task, Operator) and family in FAMILIES:
            plan = FAMILIES[family].plan(task, knobs, device)
        else:
            plan = knob_plan(knobs)
        yield family, np.array(rows), plan


def _family(task: Task, schedule: Schedule) -> Family:
    return task.kernel if isinstance(task, CustomTask) else FAMILIES[schedule.family]
