"""A small space, in the style of Texplorer: what is left after rules that read only the plan and the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from collectors.device import Device
from costmodel.backends.registry import backend_of
from costmodel.backends.rules import ROOFLINE, WAVE_FILL
from costmodel.kernels.plan import Plan
from costmodel.kernels.schedule import Schedule
from costmodel.models.features import Lowered
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import GemmOperator, Operator, Task

MAX_KEPT_SHARE = 0.05
VARIANT_HANDICAP = 0.1  # in log time, for each better variant of the same tile: the estimate tells tiles apart poorly
# Schedules that agree in these are variants of one tile.
TILE_FACTS = ("family", "bm", "bn", "splits", "resident", "swap", "tile", "mr", "nv", "nr", "column_threads")
OPTIONAL_KNOBS = ("tma_store", "cluster", "stages")  # read by the rules, although some spaces lack them


@dataclass(frozen=True)
class ConstrainedSpace:
    kept: list[Schedule]  # the most promising first
    dropped: Mapping[Schedule, str]  # the first rule that each breaks, and why


def constrained(task: Task, device: Device, schedules: Sequence[Schedule]) -> ConstrainedSpace:
    """Keeps at most a twentieth of the schedules, and at least one. A rule that would drop all the rest is waived."""
    if not isinstance(task, Operator):
        raise TaskError(f"the constraints read a plan, which {task.name} lacks; only our operators have one")
    facts = _fact_table(task, device, schedules)
    rules = backend_of(device).space_rules if task.is_gemm else (WAVE_FILL, ROOFLINE)
    reasons = np.full(len(schedules), "", object)
    left = facts
    for rule in rules:
        broken = rule.breaks(facts).loc[left.index]
        if not broken.all():
            reasons[left.index[broken]] = f"{rule.name}: {rule.reason}"
            left = left[~broken]
    ranked = _most_promising_first(left)
    count = max(1, int(MAX_KEPT_SHARE * len(schedules)))
    reasons[ranked[count:]] = f"size: {count} schedules that break no rule have lower bounds or other tiles"
    dropped = {schedule: reason for schedule, reason in zip(schedules, reasons, strict=True) if reason}
    return ConstrainedSpace([schedules[row] for row in ranked[:count]], dropped)


def _most_promising_first(facts: pd.DataFrame) -> pd.Index:
    """By the analytic estimate, but spread over the tiles."""
    facts = facts.sort_values(["time_us", "stages"], ascending=[True, False])
    better_variants = facts.groupby(list(TILE_FACTS), dropna=False).cumcount()
    return (np.log(facts.time_us) + VARIANT_HANDICAP * better_variants).sort_values(kind="stable").index


def _fact_table(task: Operator, device: Device, schedules: Sequence[Schedule]) -> pd.DataFrame:
    """A row for each schedule, indexed by its position. A fact that its family lacks is NaN."""
    table = pd.concat(
        _plan_facts(part.plan, task, device).set_axis(part.rows).assign(family=part.family)
        for part in Lowered.of(task, device, schedules).parts
    )
    return table.reindex(columns=list(dict.fromkeys([*table, *TILE_FACTS, *OPTIONAL_KNOBS])))


def _plan_facts(plan: Plan, task: Operator, device: Device) -> pd.DataFrame:
    facts = {
        **plan.knobs,
        **plan.facts,
        **{f"{loop.name}_trips": loop.trips for loop in plan.loops},
        **{f"{loop.name}_fill": loop.fill for loop in plan.loops},
        **{f"{storage.name}_pressure": storage.size_bytes / storage.capacity_bytes for storage in plan.storage},
        **{f"{operation.name}_us": operation.time_us for operation in plan.operations},
        "time_us": plan.time_us,
        "units": device.units,
    }
    if isinstance(task, GemmOperator):
        facts |= backend_of(device).gemm_facts(task, plan)
    return pd.DataFrame(facts)
