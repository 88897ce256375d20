"""Training labels: for each task on each device, its soundly measured programs."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache as memoised

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from collectors.device import Device
from collectors.errors import DatasetError
from collectors.schema import SCHEMA
from costmodel.data.reading import Dataset, scan
from costmodel.data.schedules import recorded_schedule
from costmodel.data.tally import Tally, row_hashes
from costmodel.kernels.schedule import Schedule
from costmodel.programs import chain
from costmodel.programs.catalog import VERSIONS, program_id
from costmodel.tasks import names
from costmodel.tasks.operators import RecordedTask, Task

MAX_ROWS = 1_000_000
# A user's kernel changes version with its source, and two versions' timings are never compared.
GROUP = ["task", "dtype", "device", "custom_version"]
SOUNDNESS = ["status", "latency_us", "flags"]


@dataclass(frozen=True, eq=False)
class Group:
    task: Task
    device: Device
    networks: tuple[str, ...]
    schedules: Sequence[Schedule]
    latency_us: np.ndarray  # the median, where a program was measured more than once

    def only(self, rows: np.ndarray) -> "Group":
        return replace(self, schedules=[self.schedules[row] for row in rows], latency_us=self.latency_us[rows])


def labelled(table: pa.Table) -> pa.Table:
    """The rows that give a training label: right, timed, and not in doubt."""
    latency = pc.field("latency_us")
    return table.filter(
        (pc.field("status") == "ok") & (latency > 0) & pc.is_finite(latency) & pc.field("flags").is_null()
    )


def task_index(dataset: Dataset, cache: str | None = None) -> pd.DataFrame:
    """How many labels each task has, by network and cache mode."""
    tally = Tally(["task", "network", "cache"])
    for table in scan(dataset, [*tally.keys, *SOUNDNESS], coded=True):
        tally.add(labelled(table))
    index = tally.frame()
    modes = sorted(set(index["cache"].dropna()))
    if cache is None and len(modes) > 1:
        raise DatasetError(f"the dataset mixes {' and '.join(modes)} cache timings; choose with cache={modes[0]}")
    index = index if cache is None else index[index["cache"] == cache]
    if index.empty:
        raise DatasetError(f"the dataset has no successful {f'{cache} ' if cache else ''}measurements")
    return index


def load_groups(
    dataset: Dataset,
    tasks: Sequence[str] | None = None,
    *,
    cache: str | None = None,
    max_rows: int = MAX_ROWS,
    seed: int = 0,
) -> list[Group]:
    """Past `max_rows`, a seeded sample of the programs is read, so that memory does not grow with the dataset."""
    index = task_index(dataset, cache)
    index = index if tasks is None else index[index["task"].isin(tasks)]
    share = max_rows / max(1, index["rows"].sum())
    described = ["task", "dtype", "sizes", "device", "device_spec", "compiler", "driver"]
    program = ["task", "dtype", "device", "family", "family_version", "schedule"]
    kept = pa.schema(map(SCHEMA.field, [*program, "latency_us"]))
    descriptions, frames = Tally(described), []
    for table in scan(dataset, list(dict.fromkeys([*described, *program, "cache", *SOUNDNESS])), tasks, coded=True):
        table = labelled(table if cache is None else table.filter(pc.field("cache") == cache))
        if share < 1:
            # By a hash of the program, so that its repeats stay together.
            table = table.filter(row_hashes(table, ["task", "schedule"], seed) < share * 2.0**64)
        descriptions.add(table)
        frames.append(table.select(kept.names).cast(kept).to_pandas())
    if not frames:
        return []
    described_by = descriptions.frame()
    _report_mixed_toolchains(described_by)
    sizes, specs = (
        dict(zip(described_by[a], described_by[b], strict=True))
        for a, b in (("task", "sizes"), ("device", "device_spec"))
    )
    records = _current(pd.concat(frames, ignore_index=True), sizes)
    networks = index.dropna(subset="network").groupby("task")["network"].unique()
    medians = records.groupby([*GROUP, "family", "schedule"], sort=True)["latency_us"].median().reset_index()
    return [
        Group(
            task=recorded_task(task, dtype, sizes[task]),
            device=recorded_device(specs[device]),
            networks=tuple(sorted(networks.get(task, ()))),
            schedules=list(map(recorded_schedule, rows["family"], rows["schedule"])),
            latency_us=rows["latency_us"].to_numpy(np.float64),
        )
        for (task, dtype, device, _), rows in medians.groupby(GROUP, sort=True)
    ]


def recorded_task(name: str, dtype: str, sizes: str | None) -> Task:
    if names.is_operator_name(name):
        return names.task(name, dtype)
    return names.recorded_expression(name, dtype, sizes) or RecordedTask(
        label=name, dtype=dtype, sizes=tuple(json.loads(sizes).items()) if isinstance(sizes, str) else ()
    )


@memoised
def recorded_device(spec: str) -> Device:
    return Device.from_json(spec)


def _current(records: pd.DataFrame, sizes: dict[str, str | None]) -> pd.DataFrame:
    """Drops the timings of code that our generators no longer make."""
    current = records["family"].map(VERSIONS)
    for (name, dtype), rows in records[records["family"] == chain.NAME].groupby(["task", "dtype"]):
        task = recorded_task(name, dtype, sizes[name])
        schedules = map(recorded_schedule, rows["family"], rows["schedule"])
        current.loc[rows.index] = [program_id(task, schedule).family_version for schedule in schedules]
    stale = current.notna() & (current != records["family_version"])
    if stale.any():
        warnings.warn(
            f"{stale.sum():,} rows are of another version of their kernel family, and are left out", stacklevel=3
        )
    return records.assign(custom_version=records["family_version"].where(current.isna(), 0))[~stale]


def _report_mixed_toolchains(described: pd.DataFrame) -> None:
    for device, rows in described.groupby("device"):
        for column in ("compiler", "driver"):
            if len(versions := sorted(rows[column].dropna().unique())) > 1:
                warnings.warn(f"the rows of {device} mix {column}s: {'; '.join(versions)}", stacklevel=3)
