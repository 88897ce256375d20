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

KEPT_SHARE = 0.05
VARIANT_HANDICAP = 0.1  # in log time, for each better variant of the same tile: the estimate tells tiles apart poorly
TILE_FACTS = ("family", "bm", "bn", "splits", "resident", "swap", "tile", "mr", "nv", "nr", "column_threads")


@dataclass(frozen=True)
class ConstrainedSpace:
    kept: list[Schedule]  # the most promising first
    dropped: Mapping[Schedule, str]  # the first rule that each breaks, and why


def constrained(task: Task, device: Device, schedules: Sequence[Schedule]) -> ConstrainedSpace:
    """At most a twentieth of the schedules, and at least one. A rule that would drop all that is left is waived."""
    if not isinstance(task, Operator):
        raise TaskError(f"the constraints read a plan, which {task.name} lacks; only our operators have one")
    parts = Lowered.of(task, device, schedules).parts
    programs = pd.concat(_facts(plan, task, device).set_axis(rows).assign(family=name) for name, rows, plan in parts)
    programs = programs.reindex(columns=list(dict.fromkeys([*programs, *TILE_FACTS, "tma_store", "cluster", "stages"])))
    reasons, left = np.full(len(schedules), "", object), programs
    for rule in backend_of(device).space_rules if isinstance(task, GemmOperator) else (WAVE_FILL, ROOFLINE):
        if not (broken := rule.breaks(programs).loc[left.index]).all():
            reasons[left.index[broken]], left = f"{rule.name}: {rule.reason}", left[~broken]
    left = left.sort_values(["time_us", "stages"], ascending=[True, False])
    better_variants = left.groupby(list(TILE_FACTS), dropna=False).cumcount()
    ranked = (np.log(left.time_us) + VARIANT_HANDICAP * better_variants).sort_values(kind="stable").index
    count = max(1, int(KEPT_SHARE * len(schedules)))
    reasons[ranked[count:]] = f"size: {count} schedules that break no rule have lower bounds or other tiles"
    dropped = {schedule: reason for schedule, reason in zip(schedules, reasons, strict=True) if reason}
    return ConstrainedSpace([schedules[row] for row in ranked[:count]], dropped)


def _facts(plan: Plan, task: Operator, device: Device) -> pd.DataFrame:
    facts = {
        **plan.knobs,
        **plan.facts,
        **{f"{loop.name}_{field}": getattr(loop, field) for loop in plan.loops for field in ("trips", "fill")},
        **{f"{storage.name}_pressure": storage.size_bytes / storage.capacity_bytes for storage in plan.storage},
        **{f"{operation.name}_us": operation.time_us for operation in plan.operations},
        "time_us": plan.time_us,
        "units": device.units,
    }
    if not isinstance(task, GemmOperator):
        return pd.DataFrame(facts)
    axes = ("parallel_rows", "parallel_columns") if device.kind == "cuda" else ("row_tiles", "column_tiles")
    facts["fill"] = facts[f"{axes[0]}_fill"] * facts[f"{axes[1]}_fill"]
    if device.kind == "cuda":
        facts["rows"], facts["row_bytes"] = task.mnk[0], facts["bk"] * task.item_bytes
        facts["in_flight_bytes"] = next(op.reads["w_tile"] for op in plan.operations if op.name == "wait")
    return pd.DataFrame(facts)
