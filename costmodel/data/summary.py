"""What a dataset holds, counted in one streaming pass."""

from dataclasses import dataclass

import pandas as pd

from collectors.device import Device
from collectors.progress import Progress, silent
from costmodel.data.groups import recorded_device
from costmodel.data.reading import Dataset, scan, shards_of
from costmodel.data.tally import Tally
from costmodel.devices.log_names import platform_of
from costmodel.programs.versions import may_be_current

TASK_KEYS = ["device", "task", "dtype", "cache", "network", "status", "flags"]
METHOD_KEYS = ["device", "family", "family_version", "timing", "cache", "sampling", "compiler", "driver", "origin"]
# A column whose values should agree, what its values are called, and the columns within which they should.
UNIFORM_COLUMNS = (
    ("cache", "cache modes", ["device"]),
    ("compiler", "compilers", ["device"]),
    ("driver", "drivers", ["device"]),
    ("family_version", "versions", ["device", "family"]),
)


@dataclass(frozen=True)
class Summary:
    shards: int
    size_bytes: int
    outcomes: pd.DataFrame  # rows for each of TASK_KEYS
    methods: pd.DataFrame  # rows for each of METHOD_KEYS
    devices: dict[str, Device]

    @property
    def rows(self) -> int:
        return int(self.outcomes["rows"].sum())

    def tables(self) -> dict[str, pd.DataFrame]:
        """Returns the tables that the `summary` action and the card show, by title."""
        return {
            "Devices": self._device_table(),
            "Networks": self._tasks_and_rows_by(["network", "dtype"]),
            "Outcomes": self.outcomes.groupby(["status", "flags"], dropna=False)["rows"].sum().reset_index(),
            "Methods": self.methods.dropna(axis=1, how="all"),
        }

    def mixtures(self) -> list[str]:
        """Describes the timings in the dataset that must not be compared with each other without thought."""
        notes = []
        for column, plural, keys in UNIFORM_COLUMNS:
            for owner, rows in self.methods.groupby(keys):
                values = sorted(rows[column].dropna().unique())
                if column == "family_version" and may_be_current(owner[-1], values):
                    continue
                if len(values) > 1:
                    notes.append(f"{' '.join(owner)} mixes {plural}: {'; '.join(map(str, values))}")
        return notes

    def _device_table(self) -> pd.DataFrame:
        table = self._tasks_and_rows_by(["device"]).dropna(subset="device")
        devices = [self.devices[name] for name in table["device"]]
        table["platform"] = [platform_of(device) for device in devices]
        table["model"] = [device.model for device in devices]
        table["units"] = [device.units for device in devices]
        table["clock_mhz"] = [device.clock_mhz for device in devices]
        return table[["device", "platform", "model", "units", "clock_mhz", "tasks", "rows"]]

    def _tasks_and_rows_by(self, keys: list[str]) -> pd.DataFrame:
        groups = self.outcomes.groupby(keys, dropna=False)
        return groups.agg(tasks=("task", "nunique"), rows=("rows", "sum")).reset_index()


def summarise(dataset: Dataset, progress: Progress = silent) -> Summary:
    """Counts a dataset's rows by task, outcome and method."""
    outcomes = Tally(TASK_KEYS)
    methods = Tally(METHOD_KEYS)
    devices = Tally(["device", "device_spec"])
    columns = list(dict.fromkeys(outcomes.keys + methods.keys + devices.keys))
    for table in scan(dataset, columns, coded=True, progress=progress):
        for tally in (outcomes, methods, devices):
            tally.add(table)
    shards = shards_of(dataset)
    return Summary(
        shards=len(shards),
        size_bytes=sum(shard.stat().st_size for shard in shards),
        outcomes=outcomes.frame(),
        methods=methods.frame(),
        devices={row.device: recorded_device(row.device_spec) for row in devices.frame().itertuples()},
    )
