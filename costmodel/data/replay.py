"""Recorded data as a device."""

from collections.abc import Sequence

import pandas as pd

from collectors.device import Device
from collectors.errors import DatasetError, DeviceError
from collectors.measurement import CacheMode, Flag, Measurement, Status, pooled
from costmodel.data.groups import recorded_device
from costmodel.data.reading import SHIPPED, Dataset, read, scan
from costmodel.data.tally import Tally
from costmodel.kernels import catalog
from costmodel.kernels.schedule import Schedule
from costmodel.tasks.operators import Task


class NotRecorded(DatasetError):
    """A replay was asked for something that was never measured."""


def recorded_devices(dataset: Dataset) -> dict[str, Device]:
    tally = Tally(["device", "device_spec"])
    for table in scan(dataset, tally.keys, coded=True):
        tally.add(table)
    return {row.device: recorded_device(row.device_spec) for row in tally.frame().itertuples()}


class ReplayRunner:
    """Offers only the recorded programs, and answers with their recorded results."""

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
        self._task: Task | None = None
        self._results: dict[Schedule, Measurement] = {}

    def candidates(self, task: Task) -> list[Schedule]:
        return list(self._recorded(task))

    def measure(self, task: Task, schedules: Sequence[Schedule]) -> list[Measurement]:
        recorded = self._recorded(task)
        if missing := [schedule for schedule in schedules if schedule not in recorded]:
            raise NotRecorded(f"{missing[0]} was never measured for {task.name} on {self.device.name}")
        return [recorded[schedule] for schedule in schedules]

    def _recorded(self, task: Task) -> dict[Schedule, Measurement]:
        if task != self._task:
            columns = ["dtype", "device", "cache", "family", "family_version", "schedule", "status", "runs_us", "flags"]
            rows = read(self._dataset, task=task.name, columns=columns)
            rows = rows[
                (rows["device"] == self.device.name) & (rows["dtype"] == task.dtype) & (rows["cache"] == self.cache)
            ]
            results: dict[Schedule, list[Measurement]] = {}
            for row in rows.sort_values(["family", "schedule"]).itertuples():
                schedule = Schedule.from_json(row.family, row.schedule)
                if catalog.program_id(task, schedule).family_version == row.family_version:
                    flags = () if pd.isna(row.flags) else tuple(map(Flag, row.flags.split(",")))
                    result = Measurement(status=Status(row.status), runs_us=tuple(map(float, row.runs_us)), flags=flags)
                    results.setdefault(schedule, []).append(result)
            if not results:
                raise NotRecorded(f"{self.device.name} has no {self.cache} records of {task.name} in {task.dtype}")
            self._task, self._results = task, {schedule: pooled(repeats) for schedule, repeats in results.items()}
        return self._results
