"""Says why a user's knobs make no kernel."""

from functools import lru_cache

from collectors.device import Device
from costmodel.backends.registry import FAMILIES
from costmodel.kernels.schedule import Schedule
from costmodel.programs import chain
from costmodel.tasks.operators import Operator, Task

MAX_CACHED_SPACES = 64


def is_legal(task: Task, schedule: Schedule, device: Device) -> bool:
    """True also where the space is not ours to know, as for a user's kernel."""
    if not isinstance(task, Operator) or schedule.family not in FAMILIES:
        return True
    return schedule in _family_space(task, schedule.family, device)


def why_illegal(task: Task, schedule: Schedule, device: Device) -> str:
    """Names the knob that is at fault in a schedule that is not legal."""
    space = _family_space(task, schedule.family, device)
    where = f"{task.name} in {task.dtype} on {device.name}"
    if not space:
        return f"the {schedule.family} family cannot run {where}"
    for knob, value in schedule.knobs:
        values = sorted({legal[knob] for legal in space})
        if value not in values:
            return f"{knob} is {value}, but for {where}, {schedule.family} takes {', '.join(map(str, values))}"
    nearest = min((sorted(set(legal.knobs) - set(schedule.knobs)) for legal in space), key=lambda new: (len(new), new))
    changes = " and ".join(f"{knob}={value}" for knob, value in nearest)
    return f"no {schedule.family} kernel for {where} has these knobs together; with {changes} one has"


@lru_cache(maxsize=MAX_CACHED_SPACES)
def _family_space(task: Operator, family: str, device: Device) -> frozenset[Schedule]:
    ((stage, _),) = chain.parts(task, Schedule.of(family))
    return frozenset(FAMILIES[family].space(stage, device))
