"""What a dataset holds, counted in one streaming pass."""

from dataclasses import dataclass

import pandas as pd

from collectors.device import Device
from collectors.progress import Progress, silent
from costmodel.data.groups import recorded_device
from costmodel.data.reading import Dataset, scan, shards_of
from costmodel.data.tally import Tally

TASK_KEYS = ["device", "task", "dtype", "cache", "network", "status", "flags"]
METHOD_KEYS = ["device", "family", "family_version", "timing", "cache", "sampling", "compiler", "driver", "origin"]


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
        outcomes = self.outcomes
        counts = {"tasks": ("task", "nunique"), "rows": ("rows", "sum")}
        devices = outcomes.groupby("device").agg(**counts).reset_index()
        for position, field in enumerate(("model", "units", "clock_mhz"), 1):
            devices.insert(position, field, [getattr(self.devices[name], field) for name in devices["device"]])
        return {
            "Devices": devices,
            "Networks": outcomes.groupby(["network", "dtype"], dropna=False).agg(**counts).reset_index(),
            "Outcomes": outcomes.groupby(["status", "flags"], dropna=False)["rows"].sum().reset_index(),
            "Methods": self.methods.dropna(axis=1, how="all"),
        }

    def mixtures(self) -> list[str]:
        """Timings in the dataset that must not be compared with each other without thought."""
        return [
            f"{' '.join(owner)} mixes {what}: {'; '.join(map(str, values))}"
            for column, what, keys in (
                ("cache", "cache modes", ["device"]),
                ("compiler", "compilers", ["device"]),
                ("driver", "drivers", ["device"]),
                ("family_version", "versions", ["device", "family"]),
            )
            for owner, rows in self.methods.groupby(keys)
            if len(values := sorted(rows[column].dropna().unique())) > 1
        ]


def summarise(dataset: Dataset, progress: Progress = silent) -> Summary:
    tallies = Tally(TASK_KEYS), Tally(METHOD_KEYS), Tally(["device", "device_spec"])
    columns = list(dict.fromkeys(key for tally in tallies for key in tally.keys))
    for table in scan(dataset, columns, coded=True, progress=progress):
        for tally in tallies:
            tally.add(table)
    outcomes, methods, specs = (tally.frame() for tally in tallies)
    shards = shards_of(dataset)
    devices = {row.device: recorded_device(row.device_spec) for row in specs.itertuples()}
    return Summary(len(shards), sum(shard.stat().st_size for shard in shards), outcomes, methods, devices)
