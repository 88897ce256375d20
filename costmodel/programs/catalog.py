"""The one way in to the families: a task's space, programs, plans and check data on a device."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Protocol, TypeVar

import numpy as np

from collectors.check_data import CheckData
from collectors.device import Device
from collectors.program import Program
from collectors.records import ProgramId
from costmodel.backends.cpu.packed_layout import stage_layout
from costmodel.backends.cuda import triton_gemm
from costmodel.backends.registry import FAMILIES, backend_of
from costmodel.kernels.parameters import Parameter
from costmodel.kernels.plan import Plan, knob_plan
from costmodel.kernels.schedule import Schedule, by_form
from costmodel.programs import chain
from costmodel.programs.custom import CustomTask
from costmodel.programs.operator_programs import OperatorPrograms
from costmodel.programs.tvm_replay.planning import trace_plan
from costmodel.programs.versions import CHAIN_VERSION
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Operator, RecordedTask, Task

# The version of each family. That of one program may be higher, and `program_id` gives it.
VERSIONS = {name: family.version for name, family in FAMILIES.items()} | {chain.NAME: CHAIN_VERSION}

SomeTask = TypeVar("SomeTask", bound=Task)


class Programs(Protocol):
    """The programs of one runnable task: those that costmodel generates, or those of a user's kernel."""

    def space(self, device: Device) -> list[Schedule]: ...

    def program(self, schedule: Schedule, device: Device) -> Program: ...

    def version(self, schedules: Sequence[Schedule]) -> int:
        """For some schedules of one family, a number that changes whenever the code of any of them does."""

    def check_data(self, device: Device) -> CheckData: ...

    def parameters(self) -> list[Parameter]: ...


def _programs(task: Task) -> Programs:
    match task:
        case Operator():
            return OperatorPrograms(task)
        case CustomTask():
            return task
    raise TaskError(f"{task.name} is known only from records, so no kernel family can run it")


def default_dtype(device: Device) -> str:
    return backend_of(device).dtypes[0]


def on_device(task: SomeTask, device: Device) -> SomeTask:
    """The task with its dtype settled."""
    if not task.dtype:
        return task.with_dtype(default_dtype(device))
    dtypes = backend_of(device).dtypes
    if task.is_operator and task.dtype not in dtypes:
        offered = f"{device.kind.upper()} kernels are {' or '.join(dtypes)}"
        raise TaskError(f"{offered}, so {task.name} cannot run in {task.dtype} on {device.name}")
    return task


def space(task: Task, device: Device, winograd: bool = True) -> list[Schedule]:
    """Every legal schedule of the task, slow ones too."""
    schedules = _programs(task).space(device)
    return schedules if winograd else without_winograd(schedules)


def without_winograd(schedules: Sequence[Schedule]) -> list[Schedule]:
    """The schedules in which a NaN or an infinity reaches only the outputs that depend on it."""
    return [schedule for schedule in schedules if "winograd" not in chain.stage_families(schedule)]


def program(task: Task, schedule: Schedule, device: Device) -> Program:
    """A schedule's sources and launches. Their pointers number the task's `parameters`."""
    return _programs(task).program(schedule, device)


def packed_layout(task: Operator, schedule: Schedule) -> Hashable | None:
    """What a schedule makes of its task's frozen inputs in advance. None if it makes nothing.

    Given the same frozen inputs, schedules with equal layouts can read each other's bytes, whatever the other sizes.
    """
    made: list[Hashable] = []
    for stage, stage_schedule in chain.parts(task, schedule):
        if stage.output.frozen:
            made.append(stage)
        elif layout := stage_layout(stage, stage_schedule):
            made.append((layout, layout.tensors))
    return tuple(made) or None


def check_data(task: Task, device: Device) -> CheckData:
    return _programs(task).check_data(device)


def parameters(task: Task) -> list[Parameter]:
    """One parameter for each buffer of the task's check data."""
    return _programs(task).parameters()


def program_id(task: Task, schedule: Schedule) -> ProgramId:
    """What a record stores to say which code was timed."""
    return ProgramId(schedule.family, _programs(task).version([schedule]), schedule.json)


def family_versions(task: Task, schedules: Sequence[Schedule]) -> dict[str, int]:
    """For each family among the schedules, a version that changes whenever the code of any of its schedules does."""
    by_family = defaultdict(list)
    for schedule in schedules:
        by_family[schedule.family].append(schedule)
    return {family: _programs(task).version(members) for family, members in by_family.items()}


def kernel_of(schedule: Schedule) -> Schedule:
    """Only the knobs that are compiled in. Schedules that agree in them share a binary."""
    compiled = FAMILIES[schedule.family].compiled if schedule.family in FAMILIES else schedule
    return Schedule(schedule.family, tuple((name, value) for name, value in schedule.knobs if name in compiled))


def planned_families(task: Task, schedules: Sequence[Schedule]) -> set[str]:
    """The schedules' families as models see them: a chain counts as its longest stage."""
    one_of_each = {(schedule.form, schedule.get("fusion")): schedule for schedule in schedules}.values()
    if isinstance(task, Operator):
        return {chain.leading_family(task, schedule) for schedule in one_of_each}
    return {learned_family(task, schedule.family) for schedule in one_of_each}


def learned_family(task: Task, family: str) -> str:
    """The name by which models know a family. A user's kernel is kept apart from a family of ours with its name."""
    return f"custom {family}" if family in VERSIONS and not task.is_operator else family


def plans(task: Task, schedules: Sequence[Schedule], device: Device) -> Iterator[tuple[str, np.ndarray, Plan]]:
    """Plans the schedules in sets that differ only in numbers, and yields each set's family, positions and plan."""
    for family, positions, knobs in by_form(schedules):
        first = schedules[positions[0]]
        if first.skeleton:
            yield family, positions, trace_plan(task, first, knobs, device)
        elif isinstance(task, Operator) and family in VERSIONS:
            for planned_family, members, plan in OperatorPrograms(task).plans(first, knobs, device):
                yield planned_family, positions[members], plan
        elif gemm := _triton_gemm(task, first, device):
            yield family, positions, gemm.plan(knobs, device)
        else:
            yield learned_family(task, family), positions, knob_plan(knobs)


def has_plan(task: Task, schedule: Schedule, device: Device) -> bool:
    """Our operators, TVM's traces and Triton's GEMMs have plans. Of other programs only the knobs are known."""
    return task.is_operator or bool(schedule.skeleton or _triton_gemm(task, schedule, device))


def _triton_gemm(task: Task, schedule: Schedule, device: Device) -> triton_gemm.TritonGemm | None:
    is_config = schedule.family == triton_gemm.FAMILY and triton_gemm.is_plannable(schedule)
    is_choice = is_config or schedule.family == triton_gemm.OTHER_CHOICES
    if is_choice and isinstance(task, RecordedTask) and device.kind == "cuda" and device.units:
        return triton_gemm.TritonGemm.of_sizes(dict(task.sizes))
    return None
