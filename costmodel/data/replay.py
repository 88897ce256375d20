"""Recorded data as a device."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import pandas as pd

from collectors.device import Device
from collectors.errors import DatasetError, DeviceError
from collectors.measurement import CacheMode, Flag, Measurement, Status, pooled
from collectors.schema import UNKNOWN
from costmodel.data.groups import recorded_device, recorded_task
from costmodel.data.reading import SHIPPED, Dataset, read, scan
from costmodel.data.schedules import recorded_schedule
from costmodel.data.tally import Tally
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog
from costmodel.programs.custom import CustomTask
from costmodel.tasks.operators import Operator, Task

COLUMNS = ["dtype", "device", "cache", "family", "family_version", "schedule", "status", "flags", "timing"]
COLUMNS += ["latency_us", "runs_us", "launches", "compile_s", "overhead_s"]
OPEN_TASKS = 64
TOTAL_COST_FAMILIES = ("ansor", "autotvm")  # whose overhead includes compiling


class NotRecorded(DatasetError):
    """A replay was asked for something that was never measured."""


@dataclass(frozen=True)
class Recording:
    measurement: Measurement
    cost_s: float
    uncounted: tuple[str, ...]


def recorded_devices(dataset: Dataset) -> dict[str, Device]:
    tally = Tally(["device", "device_spec"])
    for table in scan(dataset, tally.keys, coded=True):
        tally.add(table)
    return {row.device: recorded_device(row.device_spec) for row in tally.frame().itertuples()}


class ReplayRunner:
    """Offers only the recorded programs, and answers with their recorded results at their recorded costs."""

    replayed = True

    def __init__(self, device: str, dataset: Dataset | None = None, cache: CacheMode = CacheMode.COLD) -> None:
        # Each shipped GPU dataset has its device's name, which spares opening the others.
        named = dataset is None and SHIPPED.get(device) == (device,)
        self._dataset = dataset if dataset is not None else [device] if named else ["hopper", "cpu"]
        devices = recorded_devices(self._dataset)
        if device not in devices:
            raise DeviceError(
                f"unknown device {device!r}; use auto, cpu or cuda, or replay one of {', '.join(devices)}"
            )
        self.device, self.cache = devices[device], cache
        self.uncounted: set[str] = set()
        self._spent_s = 0.0
        self._recorded = lru_cache(OPEN_TASKS)(self._read)

    def clock_s(self) -> float:
        return self._spent_s

    def task(self, name: str) -> Task:
        """A task that is known only from these records."""
        rows = read(self._dataset, task=name, columns=["device", "dtype", "sizes"])
        for row in rows[rows["device"] == self.device.name].itertuples():
            return recorded_task(name, row.dtype, row.sizes)
        raise NotRecorded(f"{self.device.name} has no records of a task called {name!r}")

    def candidates(self, task: Task) -> list[Schedule]:
        return list(self._recorded(task))

    def measure(self, task: Task, schedules: Sequence[Schedule]) -> list[Measurement]:
        recorded = self._recorded(task)
        if missing := [schedule for schedule in schedules if schedule not in recorded]:
            raise NotRecorded(f"{missing[0]} was never measured for {task.name} on {self.device.name}")
        for schedule in schedules:
            self._spent_s += recorded[schedule].cost_s
            self.uncounted.update(recorded[schedule].uncounted)
        return [recorded[schedule].measurement for schedule in schedules]

    def _read(self, task: Task) -> dict[Schedule, Recording]:
        rows = read(self._dataset, task=task.name, columns=COLUMNS)
        wanted = (rows["device"] == self.device.name) & (rows["dtype"] == task.dtype)
        repeats = defaultdict(list)
        for row in rows[wanted & rows["cache"].isin([self.cache, UNKNOWN])].sort_values(COLUMNS[3:6]).itertuples():
            schedule = recorded_schedule(row.family, row.schedule)
            ours = isinstance(task, Operator | CustomTask)
            if not ours or catalog.program_id(task, schedule).family_version == row.family_version:
                repeats[schedule].append(row)
        if not repeats:
            raise NotRecorded(f"{self.device.name} has no {self.cache} records of {task.name} in {task.dtype}")
        return {s: Recording(pooled([*map(_measurement, found)]), *_cost(found[0])) for s, found in repeats.items()}


def _measurement(row: Any) -> Measurement:
    # Another tool's latency is not the median of its runs.
    runs_us = [row.latency_us] if row.timing == "imported" and row.status == "ok" else row.runs_us
    flags = () if pd.isna(row.flags) else tuple(map(Flag, row.flags.split(",")))
    return Measurement(status=Status(row.status), runs_us=tuple(map(float, runs_us)), flags=flags)


def _cost(row: Any) -> tuple[float, tuple[str, ...]]:
    """Seconds, and what the record does not say. A logged overhead includes the timed launches."""
    timed_s = float(sum(row.runs_us)) * (1 if pd.isna(row.launches) else row.launches) / 1e6
    costs = {
        "compiling": 0 if row.family in TOTAL_COST_FAMILIES and pd.notna(row.overhead_s) else row.compile_s,
        "checking and other overheads": row.overhead_s,
    }
    missing = tuple(name for name, cost in costs.items() if pd.isna(cost))
    return sum(cost for cost in costs.values() if pd.notna(cost)) + timed_s * pd.isna(row.overhead_s), missing
