"""A small space, in the style of Texplorer: what is left after rules that read only the plan and the device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from collectors.device import Device
from costmodel.backends.cuda.costs import L2_BYTES_PER_CYCLE, LOAD_LATENCY_CYCLES, SM_BYTES_PER_CYCLE
from costmodel.kernels.plan import Plan
from costmodel.kernels.schedule import Schedule
from costmodel.models.features import Lowered
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Operator, Product, Task

KEPT_SHARE = 0.05
LINE_BYTES = 128
WGMMA_ROWS = 64
VARIANT_HANDICAP = 0.1  # in log time, for each better variant of the same tile: the estimate tells tiles apart poorly
TILE_FACTS = ("family", "bm", "bn", "splits", "resident", "swap", "tile", "mr", "nv", "nr", "column_threads")
IN_FLIGHT_BYTES = 0.75 * LOAD_LATENCY_CYCLES * SM_BYTES_PER_CYCLE


class Rule(NamedTuple):
    name: str
    reason: str
    breaks: Callable[[pd.DataFrame], pd.Series]


PADDING = Rule("padding", "its tiles hold four times the padding that others need", lambda p: p.fill < p.fill.max() / 4)
WAVE_FILL = Rule(
    "wave fill", "it leaves most of the device idle, as others do not", lambda p: p.unit_fill < p.unit_fill.max() / 3
)
ROOFLINE = Rule("roofline", "its bound on time is far above the lowest", lambda p: p.time_us > 1.6 * p.time_us.min())
RULES = {
    "cuda": (
        Rule(
            "instruction alignment",
            "it uses mma.sync, although the task has the rows to fill wgmma",
            lambda p: (p.family == "mma") & (p.rows > WGMMA_ROWS) & (p.family == "wgmma").any(),
        ),
        Rule("transaction alignment", "a row of its tile is under a cache line", lambda p: p.row_bytes < LINE_BYTES),
        Rule(
            "transaction alignment",
            "it stores whole cache lines value by value, where TMA could",
            lambda p: (p.tma_store == 0) & (p.bn > 64) & (p.splits == 1),
        ),
        Rule("registers", "its sums take over three quarters of the registers", lambda p: p.sums_pressure > 0.75),
        Rule(
            "shared memory",
            "it holds stages that its loop never fills",
            lambda p: p.stages > np.maximum(4, p.serial_steps + 2),
        ),
        PADDING,
        WAVE_FILL,
        Rule(
            "wave fill",
            "it splits K although its tiles already fill the device",
            lambda p: (p.splits > 1) & (p.blocks_per_unit / p.splits >= 0.7) & (p.rows > WGMMA_ROWS),
        ),
        Rule(
            "wave fill",
            "adding up its splits of K takes longer than their loops",
            lambda p: p.reduce_us > p.time_us / 3,
        ),
        Rule(
            "bytes in flight",
            "too few bytes are on their way to hide the memory's latency",
            lambda p: (p.in_flight_bytes < IN_FLIGHT_BYTES) & (p.stages <= p.k_blocks_trips),
        ),
        Rule(
            "bytes in flight",
            "its cluster ties blocks together, and the SMs cannot draw twice what L2 gives, as multicast needs",
            lambda p: (p.cluster > 1) & (p.units * SM_BYTES_PER_CYCLE < 2 * L2_BYTES_PER_CYCLE),
        ),
        ROOFLINE,
    ),
    "cpu": (
        Rule("instruction alignment", "it uses narrower vectors than the CPU has", lambda p: p.width_used < 1),
        Rule("registers", "it has too few sums to keep the FMA units busy", lambda p: p.sums_pressure < 0.3),
        Rule("cache", "its block of weights does not fit in L2", lambda p: p.w_tile_pressure > 1),
        PADDING,
        WAVE_FILL,
        ROOFLINE,
    ),
}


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
    for rule in RULES[device.kind] if isinstance(task, Product) else (WAVE_FILL, ROOFLINE):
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
    if not isinstance(task, Product):
        return pd.DataFrame(facts)
    axes = ("parallel_rows", "parallel_columns") if device.kind == "cuda" else ("row_tiles", "column_tiles")
    facts["fill"] = facts[f"{axes[0]}_fill"] * facts[f"{axes[1]}_fill"]
    if device.kind == "cuda":
        facts["rows"], facts["row_bytes"] = task.mnk[0], facts["bk"] * task.item_bytes
        facts["in_flight_bytes"] = next(op.reads["w_tile"] for op in plan.operations if op.name == "wait")
    return pd.DataFrame(facts)
