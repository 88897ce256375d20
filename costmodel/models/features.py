"""From plans to numbers. Sizes enter as logarithms, and times as shares of the analytic estimate."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from collectors.device import Device
from costmodel.backends.cuda.costs import fma_lanes
from costmodel.kernels.lowering.fusion import fusions
from costmodel.kernels.plan import Column, Loop, Operation, Plan, Storage
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog
from costmodel.tasks.operators import Operator, RecordedTask, Task

SMALLEST_SHARE = 2.0**-8
DEVICE_FACTS = ("units", "clock_mhz", "near_bytes", "l2_bytes", "memory_gb_s")

Values = tuple[Column, Column, Column]  # what a token or a node carries


@dataclass(frozen=True)
class Lowered:
    """Some schedules of a task on a device, planned."""

    task: Task
    device: Device
    count: int
    parts: list[tuple[str, np.ndarray, Plan]]  # a family, where its schedules stand, and their plan

    @classmethod
    def of(cls, task: Task, device: Device, schedules: Sequence[Schedule]) -> "Lowered":
        return cls(task, device, len(schedules), list(catalog.plans(task, schedules, device)))

    def estimate_us(self) -> np.ndarray:
        times = np.empty(self.count)
        for _, rows, plan in self.parts:
            times[rows] = plan.time_us
        return times

    def feature_names(self) -> set[str]:
        return {name for family, _, plan in self.parts for name in self._features(family, plan)}

    def features(self, names: Sequence[str]) -> np.ndarray:
        """A row for each schedule, with NaN where its family lacks a feature, and 0 for an indicator."""
        matrix = np.full((self.count, len(names)), np.nan, np.float32)
        for family, rows, plan in self.parts:
            known, block = self._features(family, plan), np.empty((len(names), len(rows)), np.float32)
            for column, name in zip(block, names, strict=True):
                column[:] = known.get(name, 0 if name.startswith("family.") or "=" in name else np.nan)
            matrix[rows] = block.T
        return matrix

    def _features(self, family: str, plan: Plan) -> dict[str, Column]:
        features = {f"family.{family}": 1.0, "estimate": np.log2(plan.time_us), **_setting(self.task, self.device)}
        features |= knob_values(plan)
        features |= {f"fact.{name}": np.log2(value + SMALLEST_SHARE) for name, value in plan.facts.items()}
        for name, values in node_values(plan).items():
            features |= {f"{name}.{slot}": value for slot, value in enumerate(values)}
        return features


def plan_features(task: Task, device: Device, schedules: Sequence[Schedule]) -> pd.DataFrame:
    """What the trees and the MLP see: a row for each schedule. The columns depend on the families among them."""
    lowered = Lowered.of(task, device, schedules)
    names = sorted(lowered.feature_names())
    return pd.DataFrame(lowered.features(names), columns=names)


def magnitude(value: Column) -> Column:
    value = np.asarray(value, np.float64)
    return np.sign(value) * np.log2(1 + np.abs(value))


def knob_values(plan: Plan) -> dict[str, Column]:
    """A knob whose value is a word, which all schedules of a plan share, gives an indicator of that word."""
    values: dict[str, Column] = {}
    for name, column in plan.knobs.items():
        if column.dtype.kind == "U":
            values[f"knob.{name}={column[0]}"] = 1.0
        else:
            values[f"knob.{name}"] = magnitude(column)
    return values


def loop_values(loop: Loop) -> Values:
    return np.log2(loop.trips), np.log2(loop.step), np.log2(loop.fill)


def node_values(plan: Plan) -> dict[str, Values]:
    return {
        **{f"loop.{loop.name}": loop_values(loop) for loop in plan.loops},
        **{f"storage.{storage.name}": _storage_values(storage) for storage in plan.storage},
        **{f"operation.{operation.name}": _operation_values(operation, plan) for operation in plan.operations},
    }


def feature_vocabulary(lowered: Iterable[Lowered]) -> list[str]:
    return sorted(set().union(*(programs.feature_names() for programs in lowered)))


def _storage_values(storage: Storage) -> Values:
    pressure = storage.size_bytes / storage.capacity_bytes
    return np.log2(pressure + SMALLEST_SHARE), np.minimum(pressure, 2), magnitude(storage.reuse)


def _operation_values(operation: Operation, plan: Plan) -> Values:
    share, moved = operation.time_us / plan.time_us, sum(operation.reads.values()) + sum(operation.writes.values())
    return share, np.log2(share + SMALLEST_SHARE), magnitude(moved / plan.time_us / 1e3)


def _setting(task: Task, device: Device) -> dict[str, Column]:
    sizes: dict[str, float] = dict(task.sizes) if isinstance(task, RecordedTask) else {}
    if isinstance(task, Operator):
        stage = max(fusions(task)[0], key=lambda stage: stage.weight)
        image = stage.contraction.x.image if stage.contraction else None
        window = (image.filter, image.stride) if image else (0, 0)
        sizes = dict(zip(("m", "n", "k", "filter", "stride"), (*task.mnk, *window), strict=True))
        sizes |= {"item_bytes": task.item_bytes, "intensity": task.flops / sum(task.tensor_bytes)}
    facts = {name: getattr(device, name) for name in DEVICE_FACTS}
    facts |= {"lanes": fma_lanes(device), "amd": device.arch.startswith("gfx")}
    return {
        f"{owner}.{name}": magnitude(value)
        for owner, values in (("task", sizes), ("device", facts))
        for name, value in values.items()
    }
