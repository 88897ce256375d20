"""Replays a dataset as if it were a device, so that searches can be run and compared without one."""

import warnings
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
from costmodel.data.reading import SHIPPED, Dataset, read, require_shards, scan
from costmodel.data.schedules import recorded_schedule
from costmodel.data.tally import Tally
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog
from costmodel.tasks.operators import Task

PROGRAM_COLUMNS = ["family", "family_version", "schedule"]
RESULT_COLUMNS = ["status", "flags", "timing", "latency_us", "runs_us", "launches", "compile_s", "overhead_s"]
MAX_CACHED_TASKS = 64
FAMILIES_WITH_TOTAL_COST = ("ansor", "autotvm")  # whose `overhead_s` includes compiling


class NotRecorded(DatasetError):
    """A replay was asked for something that was never measured."""


@dataclass(frozen=True)
class RecordedProgram:
    """What measuring one program gave, and what it cost."""

    measurement: Measurement
    cost_s: float
    uncounted: tuple[str, ...]  # the kinds of cost that the record does not give


def recorded_devices(dataset: Dataset) -> dict[str, Device]:
    """Returns the devices that a dataset has records of, by name."""
    tally = Tally(["device", "device_spec"])
    for table in scan(dataset, tally.keys, coded=True):
        tally.add(table)
    return {row.device: recorded_device(row.device_spec) for row in tally.frame().itertuples()}


class ReplayRunner:
    """Offers only the recorded programs, and answers with their recorded results at their recorded costs."""

    replayed = True

    def __init__(self, device: str, dataset: Dataset | None = None, cache: CacheMode = CacheMode.COLD) -> None:
        self._dataset = _shipped_records_of(device) if dataset is None else dataset
        devices = recorded_devices(self._dataset)
        if device not in devices:
            require_shards(self._dataset)
            raise DeviceError(
                f"unknown device {device!r}; use auto, cpu or cuda, or replay one of {', '.join(devices)}"
            )
        self.device = devices[device]
        self.cache = cache
        self.uncounted: set[str] = set()
        self._spent_s = 0.0
        self._recordings = lru_cache(MAX_CACHED_TASKS)(self._read_recordings)

    def clock_s(self) -> float:
        """Returns the seconds that the programs replayed so far took to measure."""
        return self._spent_s

    def task(self, name: str) -> Task:
        """Returns a task that is known only from these records."""
        rows = self._rows_of(name, ["dtype", "sizes"])
        if rows.empty:
            raise NotRecorded(f"{self.device.name} has no records of a task called {name!r}")
        return recorded_task(name, rows["dtype"].iloc[0], rows["sizes"].iloc[0])

    def has_only_imported(self, name: str) -> bool:
        """Whether the name is that of another tuner's kernel, which may be called like one of our operators."""
        return set(self._rows_of(name, ["dtype"])["dtype"]) == {UNKNOWN}

    def candidates(self, task: Task) -> list[Schedule]:
        return list(self._recordings(task))

    def measure(self, task: Task, schedules: Sequence[Schedule]) -> list[Measurement]:
        recordings = self._recordings(task)
        for schedule in schedules:
            if schedule not in recordings:
                raise NotRecorded(f"{schedule} was never measured for {task.name} on {self.device.name}")
        for schedule in schedules:
            self._spent_s += recordings[schedule].cost_s
            self.uncounted.update(recordings[schedule].uncounted)
        return [recordings[schedule].measurement for schedule in schedules]

    def _rows_of(self, name: str, columns: list[str]) -> pd.DataFrame:
        rows = read(self._dataset, task=name, columns=["device", *columns])
        return rows[rows["device"] == self.device.name]

    def _read_recordings(self, task: Task) -> dict[Schedule, RecordedProgram]:
        rows = self._rows_of(task.name, ["dtype", "cache", "measured_at", *PROGRAM_COLUMNS, *RESULT_COLUMNS])
        rows = rows[rows["dtype"] == task.dtype]
        rows = rows[rows["cache"].isin([self.cache, UNKNOWN])]
        if not task.is_runnable:
            rows = _of_latest_version(task, rows)
        repeats = defaultdict(list)
        for row in rows.sort_values(PROGRAM_COLUMNS).itertuples():
            schedule = recorded_schedule(row.family, row.schedule)
            if _is_current(task, schedule, row.family_version):
                repeats[schedule].append(row)
        if not repeats:
            raise NotRecorded(
                f"{self.device.name} has no {self.cache} records of {task.name} in {task.dtype}; "
                "tuning with trials=0 gives the predicted best schedule"
            )
        return {schedule: _recording(rows) for schedule, rows in repeats.items()}


def _shipped_records_of(device: str) -> list[str]:
    """Returns the shipped datasets to look in. One that has the device's name spares opening the others."""
    if SHIPPED.get(device) == (device,):
        return [device]
    return ["hopper", "cpu"]


def _of_latest_version(task: Task, rows: pd.DataFrame) -> pd.DataFrame:
    """A user's kernel changes version with its source, and the timings of two sources are no repeats of each other."""
    by_age = rows.sort_values("measured_at", na_position="first", kind="stable")
    latest = by_age.groupby("family")["family_version"].transform("last")
    is_latest = by_age["family_version"] == latest
    if not is_latest.all():
        warnings.warn(f"{task.name} has records of several sources; only the last measured is replayed", stacklevel=2)
    return rows[is_latest.reindex(rows.index)]


def _is_current(task: Task, schedule: Schedule, version: int) -> bool:
    """Whether the recorded code is what would be built today. A task that is known only from records builds none."""
    if not task.is_runnable:
        return True
    if task.is_operator and schedule.family not in catalog.VERSIONS:  # such as a library's kernel
        return False
    return catalog.program_id(task, schedule).family_version == version


def _recording(repeats: list[Any]) -> RecordedProgram:
    """Pools the repeats of a program, and charges for the first."""
    first = repeats[0]
    cost_s = 0.0
    uncounted = []
    has_overhead = pd.notna(first.overhead_s)
    if not (has_overhead and first.family in FAMILIES_WITH_TOTAL_COST):
        if pd.notna(first.compile_s):
            cost_s += first.compile_s
        else:
            uncounted.append("compiling")
    if has_overhead:
        cost_s += first.overhead_s  # which includes the timed launches
    else:
        launches = first.launches if pd.notna(first.launches) else 1
        cost_s += float(sum(first.runs_us)) * launches / 1e6
        uncounted.append("checking and other overheads")
    return RecordedProgram(pooled([_measurement(row) for row in repeats]), cost_s, tuple(uncounted))


def _measurement(row: Any) -> Measurement:
    runs_us = row.runs_us
    if row.timing == "imported" and row.status == Status.OK:
        runs_us = [row.latency_us]  # another tool's latency is not the median of its runs
    flags = () if pd.isna(row.flags) else tuple(map(Flag, row.flags.split(",")))
    return Measurement(status=Status(row.status), runs_us=tuple(map(float, runs_us)), flags=flags)
