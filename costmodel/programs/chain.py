"""The `chain` family: a task as several kernels, each of its own family.

A schedule has the knob `fusion`, which says where the task is cut, and each stage's family and knobs as `1.family`,
`1.bm` and so on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from collectors.device import Device
from collectors.program import Pointer, Program, Scratch, Step
from costmodel.backends.registry import FAMILIES
from costmodel.kernels.lowering.fusion import Fusion, fusions
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Plan
from costmodel.kernels.schedule import FIXED, Knobs, Schedule, by_form
from costmodel.programs.spaces import stage_space
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Operator

NAME = "chain"
VERSION = 12  # of a chain whose stages' families have the versions below; see `version`
VERSIONS_AT_12 = {
    "outer": 2, "dot": 2, "winograd": 1, "rows": 1, "nest": 1,
    "mma": 1, "wgmma": 1, "simt": 1, "cuda_rows": 1, "cuda_nest": 1,
}  # fmt: skip
CHOICES = 96  # for each stage: the best by the analytic estimate, and a spread of the rest


def version(task: Operator, *schedules: Schedule) -> int:
    """The version of a chain's code, or of several chains' together. It follows their own stages alone.

    It is 12, plus one for each version that a stage's family has gained since. It is one more for a 16-bit chain that
    computes a contraction's operand from a float32 tensor, because version 12 stored that tensor in 16 bits.
    """
    families = {value for schedule in schedules for knob, value in schedule.knobs if knob.endswith(".family")}
    gained = sum(family.version - VERSIONS_AT_12.get(name, 0) for name, family in FAMILIES.items() if name in families)
    if task.item_bytes == 2 and not _widened_fusions(task).isdisjoint(schedule["fusion"] for schedule in schedules):
        gained += 1
    return VERSION + gained


@lru_cache(maxsize=4096)
def _widened_fusions(task: Operator) -> frozenset[int]:
    return frozenset(number for number, stages in enumerate(fusions(task)) if any(map(_has_wide_operand, stages)))


def _has_wide_operand(stage: Stage) -> bool:
    if stage.contraction is None:
        return False
    names = stage.contraction.x.tensors | stage.contraction.w.tensors
    return any(stage.tensor(name).dtype != stage.dtype for name in names)


def space(task: Operator, number: int, device: Device) -> list[Schedule]:
    """Times add up, so stages need not be tried in every combination: each is varied alone, and all are in step."""
    choices = [_choices(stage, device) for stage in fusions(task)[number]]
    if not all(choices):
        return []
    best = [options[0] for options in choices]
    alone = [[*best[:at], other, *best[at + 1 :]] for at, options in enumerate(choices) for other in options]
    in_step = [[options[rank % len(options)] for options in choices] for rank in range(max(map(len, choices)))]
    return list(dict.fromkeys(joined(number, parts) for parts in (*alone, *in_step)))


def joined(number: int, parts: Sequence[Schedule]) -> Schedule:
    knobs = {f"{at}.{k}": v for at, part in enumerate(parts, 1) for k, v in (("family", part.family), *part.knobs)}
    return Schedule.of(NAME, fusion=number, **knobs)


def parts(task: Operator, schedule: Schedule) -> list[tuple[Stage, Schedule]]:
    """Of a schedule of any family."""
    if schedule.family != NAME:
        return [(_fusion(task, 0, 1)[0], schedule)]
    own = [knobs | ({FIXED: 1} if schedule.fixed else {}) for knobs in _stage_knobs(schedule)]
    stages = _fusion(task, schedule["fusion"], len(own))
    return [(stage, Schedule.of(str(knobs.pop("family")), **knobs)) for stage, knobs in zip(stages, own, strict=True)]


def program(task: Operator, schedule: Schedule, device: Device) -> Program:
    """Its pointers number the task's inputs and output. What passes between stages is scratch."""
    steps: list[Step] = []
    for position, (stage, stage_schedule) in enumerate(parts(task, schedule)):
        steps += _stage_steps(task, position, stage, stage_schedule, device)
    return Program(tuple(steps))


@lru_cache(maxsize=1024)  # a space has few schedules for each stage, in many combinations
def _stage_steps(task: Operator, position: int, stage: Stage, schedule: Schedule, device: Device) -> tuple[Step, ...]:
    """One stage's steps, with pointers to the task's buffers in place of the stage's own."""
    steps = FAMILIES[schedule.family].program(stage, schedule, device).steps
    buffers = [*dict(task.formula.inputs), task.formula.output.name]
    if position == 0 and [tensor.name for tensor in stage.tensors] == buffers:
        return steps
    prefix = f"{position}." if position else ""

    def place(own: Pointer | Scratch) -> Pointer | Scratch:
        if isinstance(own, Scratch):
            return replace(own, name=prefix + own.name)
        tensor = stage.tensors[own.buffer]
        if tensor.name in buffers:
            return Pointer(buffers.index(tensor.name))
        return Scratch(tensor.name, tensor.size_bytes, zeroed=False)

    return tuple(
        Step(step.source, replace(step.launch.moved(place), once=step.launch.once or stage.output.frozen))
        for step in steps
    )


def plan(task: Operator, knobs: Knobs, device: Device) -> Plan:
    """The loops and operations are those of the longest stage. The schedules must agree in `fusion`."""
    own = list(_stage_knobs(knobs))
    stages = _fusion(task, int(knobs["fusion"][0]), len(own))
    plans = [FAMILIES[k.pop("family")[0]].plan(stage, k, device) for stage, k in zip(stages, own, strict=True)]
    timed = [(stage, plan) for stage, plan in zip(stages, plans, strict=True) if not stage.output.frozen]
    total_us = sum(plan.time_us for _, plan in timed)
    *others, longest = (plan for stage, plan in sorted(timed, key=lambda pair: pair[0].rough_cost))
    second = {f"second.{name}": column for other in others[-1:] for name, column in other.knobs.items()}
    facts = {**longest.facts, "kernels": len(timed), "longest_share": longest.time_us / total_us}
    return replace(longest, knobs={**longest.knobs, **second}, time_us=total_us, facts=facts)


def leading_family(task: Operator, schedule: Schedule) -> str:
    """That of the stage whose plan stands for the chain. A model that knows it can rank the chain."""
    stages = enumerate(fusions(task)[schedule["fusion"]], 1)
    *_, (at, _) = sorted((pair for pair in stages if not pair[1].output.frozen), key=lambda pair: pair[1].rough_cost)
    return schedule[f"{at}.family"]


def estimate_us(stage: Stage, schedules: Sequence[Schedule], device: Device) -> np.ndarray:
    times = np.empty(len(schedules))
    for family, rows, knobs in by_form(schedules):
        times[rows] = FAMILIES[family].plan(stage, knobs, device).time_us
    return times


def _choices(stage: Stage, device: Device) -> list[Schedule]:
    schedules = stage_space(stage, device)
    ranked = [schedules[at] for at in np.argsort(estimate_us(stage, schedules, device), kind="stable")]
    if stage.output.frozen:
        return ranked[:1]
    half = CHOICES // 2
    return ranked[:half] + ranked[half :: max(1, len(ranked) // half)]


def _fusion(task: Operator, number: int, count: int) -> Fusion:
    if not 0 <= number < len(ways := fusions(task)) or len(ways[number]) != count:
        raise TaskError(f"this schedule has {count} kernels, and fusion {number} of {task.name} does not")
    return ways[number]


def _stage_knobs(knobs: Knobs) -> Iterator[dict]:
    at = 1
    while f"{at}.family" in knobs:
        yield {name.partition(".")[2]: value for name, value in knobs.items() if name.startswith(f"{at}.")}
        at += 1
