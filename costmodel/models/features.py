"""Turns plans into numbers. Sizes enter as logarithms, and times as shares of the analytic estimate.

Saved models list the features that they read, so a feature's name and meaning never change.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from collectors.device import Device
from costmodel.backends.cuda.costs import fma_lanes
from costmodel.data.groups import Group
from costmodel.kernels.lowering.fusion import fusions
from costmodel.kernels.plan import Column, Loop, Operation, Plan, Storage
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog
from costmodel.tasks.operators import Operator, RecordedTask, Task

MIN_SHARE = 2.0**-8  # added to a share before its logarithm is taken, since a share may be 0
MAX_PRESSURE = 2  # where the plain ratio of a storage's size to its capacity is clipped
DEVICE_FACTS = ("units", "clock_mhz", "near_bytes", "l2_bytes", "memory_gb_s")
CONTEXT_PREFIXES = ("task.", "device.", "family.")  # of the features that say nothing of a schedule's knobs

NodeValues = tuple[Column, Column, Column]  # the numbers that describe a loop, a storage or an operation


class PlannedRows(NamedTuple):
    """Schedules that differ only in numbers, and so share one vectorised plan."""

    family: str
    rows: np.ndarray  # their positions among all the schedules
    plan: Plan


@dataclass(frozen=True)
class Lowered:
    """Some schedules of a task on a device, lowered to plans."""

    task: Task
    device: Device
    count: int
    parts: list[PlannedRows]

    @classmethod
    def of(cls, task: Task, device: Device, schedules: Sequence[Schedule]) -> "Lowered":
        if isinstance(schedules, PlannedSchedules) and (schedules.task, schedules.device) == (task, device):
            return schedules.lowered
        parts = [PlannedRows(*part) for part in catalog.plans(task, schedules, device)]
        return cls(task, device, len(schedules), parts)

    def estimate_us(self) -> np.ndarray:
        """The analytic estimate of each schedule."""
        times_us = np.empty(self.count)
        for part in self.parts:
            times_us[part.rows] = part.plan.time_us
        return times_us

    def feature_names(self) -> set[str]:
        return {name for part in self.parts for name in self._features_of(part)}

    def features(self, names: Sequence[str]) -> np.ndarray:
        """A row for each schedule and a column for each name. What a family lacks is NaN, or 0 for an indicator."""
        absent = np.array([0 if _is_indicator(name) else np.nan for name in names], np.float32)
        matrix = np.zeros((self.count, len(names)), np.float32)  # a chain's empty slots belong to no part
        for part in self.parts:
            known = self._features_of(part)
            block = np.repeat(absent[:, None], len(part.rows), axis=1)  # transposed, so each feature is contiguous
            for position, name in enumerate(names):
                if name in known:
                    block[position] = known[name]
            matrix[part.rows] = block.T
        return matrix

    def _features_of(self, part: PlannedRows) -> dict[str, Column]:
        plan = part.plan
        features = {f"family.{part.family}": 1.0, "estimate": np.log2(plan.time_us)}
        features |= self._task_and_device_features
        features |= knob_values(plan)
        features |= {f"fact.{name}": np.log2(value + MIN_SHARE) for name, value in plan.facts.items()}
        for name, values in node_values(plan).items():
            features |= {f"{name}.{slot}": value for slot, value in enumerate(values)}
        return features

    @cached_property
    def _task_and_device_features(self) -> dict[str, Column]:
        of_task = {f"task.{name}": magnitude(size) for name, size in _task_sizes(self.task).items()}
        of_device = {f"device.{name}": magnitude(fact) for name, fact in _device_facts(self.device).items()}
        return of_task | of_device


class PlannedSchedules(list[Schedule]):
    """Schedules that carry their plans, so that several readers need not each plan them. Do not change the list."""

    def __init__(
        self, task: Task, device: Device, schedules: Sequence[Schedule], lowered: Lowered | None = None
    ) -> None:
        super().__init__(schedules)
        self.task = task
        self.device = device
        self.lowered = lowered or Lowered.of(task, device, schedules)


def planned(groups: Iterable[Group]) -> list[Group]:
    """The same groups with their plans, for several models or seeds to train on."""
    return [replace(group, schedules=PlannedSchedules(group.task, group.device, group.schedules)) for group in groups]


def feature_table(task: Task, device: Device, schedules: Sequence[Schedule]) -> pd.DataFrame:
    """A row for each schedule, and a column for each feature that any of their families has."""
    lowered = Lowered.of(task, device, schedules)
    names = sorted(lowered.feature_names())
    return pd.DataFrame(lowered.features(names), columns=names)


def feature_vocabulary(lowered: Iterable[Lowered]) -> list[str]:
    """The name of every feature that any of these programs has."""
    return sorted({name for programs in lowered for name in programs.feature_names()})


def magnitude(value: Column) -> Column:
    """A logarithm that keeps the sign, and maps 0 to 0."""
    value = np.asarray(value, np.float64)
    return np.sign(value) * np.log2(1 + np.abs(value))


def traffic_magnitude(size_bytes: Column, plan: Plan) -> Column:
    """The magnitude of the rate in GB/s at which the program moves these bytes."""
    return magnitude(size_bytes / plan.time_us / 1e3)


def knob_values(plan: Plan) -> dict[str, Column]:
    """The magnitude of each numeric knob, and an indicator for each knob whose value is a word."""
    values: dict[str, Column] = {}
    for name, column in plan.knobs.items():
        if column.dtype.kind == "U":
            values[f"knob.{name}={column[0]}"] = 1.0  # all schedules of a plan share their words
        else:
            values[f"knob.{name}"] = magnitude(column)
    return values


def loop_values(loop: Loop) -> NodeValues:
    return np.log2(loop.trips), np.log2(loop.step), np.log2(loop.fill)


def node_values(plan: Plan) -> dict[str, NodeValues]:
    """The numbers of each loop, storage and operation of a plan."""
    return {
        **{f"loop.{loop.name}": loop_values(loop) for loop in plan.loops},
        **{f"storage.{storage.name}": _storage_values(storage) for storage in plan.storage},
        **{f"operation.{operation.name}": _operation_values(operation, plan) for operation in plan.operations},
    }


def _storage_values(storage: Storage) -> NodeValues:
    pressure = storage.size_bytes / storage.capacity_bytes
    return np.log2(pressure + MIN_SHARE), np.minimum(pressure, MAX_PRESSURE), magnitude(storage.reuse)


def _operation_values(operation: Operation, plan: Plan) -> NodeValues:
    time_share = operation.time_us / plan.time_us
    moved_bytes = sum(operation.reads.values()) + sum(operation.writes.values())
    return time_share, np.log2(time_share + MIN_SHARE), traffic_magnitude(moved_bytes, plan)


def _is_indicator(name: str) -> bool:
    return name.startswith("family.") or "=" in name


def _task_sizes(task: Task) -> dict[str, float]:
    if isinstance(task, Operator):
        return _operator_sizes(task)
    return dict(task.sizes) if isinstance(task, RecordedTask) else {}


def _operator_sizes(task: Operator) -> dict[str, float]:
    m, n, k = task.mnk
    heaviest = max(fusions(task)[0], key=lambda stage: stage.rough_cost)
    image = heaviest.contraction.x.image if heaviest.contraction else None
    return {
        "m": m,
        "n": n,
        "k": k,
        "filter": image.filter if image else 0,
        "stride": image.stride if image else 0,
        "item_bytes": task.item_bytes,
        "intensity": task.flops / sum(task.tensor_bytes),
    }


def _device_facts(device: Device) -> dict[str, float]:
    facts = {name: getattr(device, name) for name in DEVICE_FACTS}
    facts["lanes"] = fma_lanes(device)
    facts["amd"] = device.arch.startswith("gfx")
    return facts
