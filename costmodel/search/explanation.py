"""Says why one schedule of a task is preferred to another."""

import math
from collections.abc import Iterator

import numpy as np

from collectors.device import Device
from costmodel.kernels.plan import Column, Plan
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog
from costmodel.tasks.operators import Task

OPERATION_WORDS = {
    "fetch": "reading main memory",
    "stream": "reading the L2 cache",
    "wait": "waiting for loads",
    "reread": "reading the nearest memory",
    "multiply": "multiplying",
    "compute": "arithmetic",
    "pack": "packing operands",
    "copy": "copying",
    "reduce": "adding partial sums",
    "store": "writing the result",
}
FACT_WORDS = {
    "units_used": "share of the units that get work",
    "unit_fill": "share of the units' time that is filled",
    "resident": "blocks that fit on an SM",
    "warps_per_unit": "warps on an SM",
    "serial_steps": "steps that run one after another",
    "kernels": "kernels",
}
MIN_SHARE_OF_TIME = 0.02  # a smaller difference between two operations is not worth a line
MIN_FACT_DIFFERENCE = 0.1


def explain(task: Task, device: Device, times_us: dict[Schedule, float], how: str) -> str:
    """Compares two schedules, the preferred one first, by their times and then by their plans."""
    preferred, other = times_us
    lines = [f"{times_us[schedule]:,.1f} µs, {how}: {schedule}" for schedule in (preferred, other)]
    knobs = [name for name in preferred if name in other and preferred[name] != other[name]]
    if preferred.family == other.family and knobs:
        lines.append(
            "They differ in " + ", ".join(f"{name} ({preferred[name]} against {other[name]})" for name in knobs) + "."
        )
    plans = [plan for schedule in (preferred, other) for _, _, plan in catalog.plans(task, [schedule], device)]
    if not plans[0].operations:
        return "\n".join([*lines, "Only their knobs are known, so there is no plan to compare."])
    first_us, second_us = (_number(plan.time_us) for plan in plans)
    verdict = "agrees" if first_us < second_us else "does not explain the order"
    lines.append(f"The analytic estimate {verdict}: {first_us:,.1f} against {second_us:,.1f} µs.")
    differences = [*_operation_lines(*plans), *_fact_lines(*plans)]
    if differences:
        several = any("kernels" in plan.facts for plan in plans)
        lines.append(f"The parts of {'the longest kernel' if several else 'the work'}, which overlap, differ in:")
    return "\n".join([*lines, *differences])


def _operation_lines(first: Plan, second: Plan) -> Iterator[str]:
    """The operation that favours the first plan most comes first."""
    first_us, second_us = ({step.name: _number(step.time_us) for step in plan.operations} for plan in (first, second))
    gains_us = {name: second_us.get(name, 0) - first_us.get(name, 0) for name in first_us | second_us}
    for name in sorted(gains_us, key=lambda name: -gains_us[name]):
        if abs(gains_us[name]) >= MIN_SHARE_OF_TIME * _number(first.time_us):
            words = OPERATION_WORDS.get(name, name)
            yield f"  {words}: {first_us.get(name, 0):,.1f} against {second_us.get(name, 0):,.1f} µs"


def _fact_lines(first: Plan, second: Plan) -> Iterator[str]:
    for name, words in FACT_WORDS.items():
        if name in first.facts and name in second.facts:
            values = _number(first.facts[name]), _number(second.facts[name])
            if not math.isclose(*values, rel_tol=MIN_FACT_DIFFERENCE):
                yield f"  {words}: {values[0]:.3g} against {values[1]:.3g}"


def _number(column: Column) -> float:
    return float(np.ravel(column)[0])
