"""The `chain` family: a task as several kernels, each of its own family.

A schedule has the knob `fusion`, which says where the task is cut, and each stage's family and knobs as `1.family`,
`1.bm` and so on.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from collectors.device import Device
from collectors.program import Pointer, Program, Scratch, Step
from costmodel.backends.registry import FAMILIES
from costmodel.kernels.lowering.fusion import Fusion, fusions
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Kernel, Plan
from costmodel.kernels.schedule import Knob, Knobs, Schedule, by_form
from costmodel.programs.spaces import stage_space
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Operator

NAME = "chain"
STAGE_CHOICES = 96  # for each stage: half are the best by the analytic estimate, and half a spread of the rest


def space(task: Operator, fusion: int, device: Device) -> list[Schedule]:
    """The chains of one fusion.

    Times add up, so the stages need not be tried in every combination: each is varied alone, and then all in step.
    """
    choices = [_stage_choices(stage, device) for stage in fusions(task)[fusion]]
    if not all(choices):
        return []
    best = [options[0] for options in choices]
    combinations = []
    for position, options in enumerate(choices):
        combinations += [[*best[:position], option, *best[position + 1 :]] for option in options]
    for rank in range(max(map(len, choices))):
        combinations.append([options[rank % len(options)] for options in choices])
    return list(dict.fromkeys(joined(fusion, combination) for combination in combinations))


def joined(fusion: int, stage_schedules: Sequence[Schedule]) -> Schedule:
    knobs: dict[str, Knob] = {}
    for number, schedule in enumerate(stage_schedules, 1):
        knobs[f"{number}.family"] = schedule.family
        knobs.update((f"{number}.{name}", value) for name, value in schedule.knobs)
    return Schedule.of(NAME, fusion=fusion, **knobs)


def parts(task: Operator, schedule: Schedule) -> list[tuple[Stage, Schedule]]:
    """Each stage with its own schedule. A schedule of any other family is a chain of one."""
    if schedule.family != NAME:
        (stage,) = _stages(task, fusion=0, count=1)
        return [(stage, schedule)]
    schedules = [Schedule.of(family, **knobs) for family, knobs in _stage_knobs(schedule)]
    if schedule.fixed:
        schedules = [stage_schedule.with_fixed_sizes() for stage_schedule in schedules]
    return list(zip(_stages(task, schedule["fusion"], len(schedules)), schedules, strict=True))


def stage_families(schedule: Schedule) -> list[str]:
    if schedule.family != NAME:
        return [schedule.family]
    return [family for family, _ in _stage_knobs(schedule)]


def program(task: Operator, schedule: Schedule, device: Device) -> Program:
    """The steps of all stages. Pointers number the task's inputs and output, and what passes between is scratch."""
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


def plan(task: Operator, knobs: Knobs, device: Device) -> tuple[str, Plan]:
    """The family and the plan of chains that agree in `fusion` and in their stages' families.

    The loops and operations are those of the longest stage, and the time is that of all. Its `kernels` have
    every stage's own plan.
    """
    stage_knobs = list(_stage_knobs(knobs))
    stages = _stages(task, int(knobs["fusion"][0]), len(stage_knobs))
    families = [str(column[0]) for column, _ in stage_knobs]
    order = _timed_stages(stages)
    plans = {}
    for position in sorted(order):
        _, own_knobs = stage_knobs[position]
        plans[position] = FAMILIES[families[position]].plan(stages[position], own_knobs, device)
    total_us = sum(stage_plan.time_us for stage_plan in plans.values())
    longest = plans[order[-1]]
    shown_knobs = dict(longest.knobs)
    if len(order) > 1:
        shown_knobs |= {f"second.{name}": column for name, column in plans[order[-2]].knobs.items()}
    facts = {**longest.facts, "kernels": len(plans), "longest_share": longest.time_us / total_us}
    timed = [stages[position] for position in plans]
    kernels = tuple(_kernel(stages[position], timed, families[position], own) for position, own in plans.items())
    return families[order[-1]], replace(longest, knobs=shown_knobs, time_us=total_us, facts=facts, kernels=kernels)


def _kernel(stage: Stage, timed: Sequence[Stage], family: str, stage_plan: Plan) -> Kernel:
    read_bytes = {tensor.name: tensor.size_bytes for tensor in stage.tensors[:-1]}
    outputs = [other.output.name for other in timed]
    received_bytes = {position: read_bytes[name] for position, name in enumerate(outputs) if name in read_bytes}
    return Kernel(
        family=family,
        plan=stage_plan,
        rough_cost=stage.rough_cost,
        received_bytes=received_bytes,
        received_share=sum(received_bytes.values()) / max(1, sum(read_bytes.values())),
        passes_on=stage is not timed[-1],
    )


def leading_family(task: Operator, schedule: Schedule) -> str:
    """The family of the stage whose plan stands for the schedule. A model that knows it can rank the schedule."""
    if schedule.family != NAME:
        return schedule.family
    longest = _timed_stages(fusions(task)[schedule["fusion"]])[-1]
    return schedule[f"{longest + 1}.family"]


def _timed_stages(stages: Fusion) -> list[int]:
    """The positions of the stages that run at every call, the longest last."""
    timed = [position for position, stage in enumerate(stages) if not stage.output.frozen]
    return sorted(timed, key=lambda position: stages[position].rough_cost)


def _stage_choices(stage: Stage, device: Device) -> list[Schedule]:
    schedules = stage_space(stage, device)
    times_us = np.empty(len(schedules))
    for family, positions, knobs in by_form(schedules):
        times_us[positions] = FAMILIES[family].plan(stage, knobs, device).time_us
    ranked = [schedules[position] for position in np.argsort(times_us, kind="stable")]
    if stage.output.frozen:  # it is not timed
        return ranked[:1]
    half = STAGE_CHOICES // 2
    return ranked[:half] + ranked[half :: max(1, len(ranked) // half)]


def _stages(task: Operator, fusion: int, count: int) -> Fusion:
    ways = fusions(task)
    if not 0 <= fusion < len(ways) or len(ways[fusion]) != count:
        raise TaskError(f"this schedule has {count} kernels, and fusion {fusion} of {task.name} does not")
    return ways[fusion]


def _stage_knobs(knobs: Knobs) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each stage's family and own knobs: single values for one schedule, and columns for many."""
    for number in itertools.count(1):
        prefix = f"{number}."
        own = {name.removeprefix(prefix): value for name, value in knobs.items() if name.startswith(prefix)}
        if "family" not in own:
            return
        yield own.pop("family"), own
