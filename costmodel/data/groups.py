"""Training labels: for each task on each device, its soundly measured programs."""

import functools
import hashlib
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from collectors.device import Device
from collectors.errors import DatasetError
from collectors.schema import SCHEMA, UNKNOWN
from costmodel.backends.registry import FAMILIES
from costmodel.data.logs.task_files import require_distinct_tasks
from costmodel.data.networks import read_networks, weights_by_task, with_memberships
from costmodel.data.reading import Dataset, locate, require_shards, scan
from costmodel.data.schedules import recorded_schedule
from costmodel.data.tally import Tally, row_hashes
from costmodel.kernels.library import LIBRARY_FAMILY
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog, chain
from costmodel.tasks import names
from costmodel.tasks.operators import RecordedTask, Task

MAX_ROWS = 1_000_000
HASH_RANGE = 2.0**64
# A user's kernel changes version with its source, and two versions' timings are never compared.
GROUP_KEY = ["task", "dtype", "device", "custom_version"]
LABEL_COLUMNS = ["status", "latency_us", "flags"]
PROGRAM_COLUMNS = ["task", "dtype", "device", "family", "family_version", "schedule"]
DESCRIPTION_COLUMNS = ["task", "dtype", "sizes", "device", "device_spec", "compiler", "driver"]
TIMING_SCHEMA = pa.schema([SCHEMA.field(name) for name in (*PROGRAM_COLUMNS, "latency_us")])


@dataclass(frozen=True, eq=False)
class Group:
    """The programs of one task on one device, which a model learns to rank against each other."""

    task: Task
    device: Device
    networks: tuple[str, ...]
    schedules: Sequence[Schedule]
    latency_us: np.ndarray  # the median, where a program was measured more than once
    weights: Mapping[str, int] = field(default_factory=dict, kw_only=True)  # how often each network runs the task

    ranked: ClassVar[bool] = True  # whether its programs are alternatives, among which the fastest matter most

    @property
    def own_folds(self) -> np.ndarray | None:
        """A number for each program that decides its fold, where whole groups cannot be dealt into folds."""
        return None

    def only(self, rows: np.ndarray) -> "Group":
        """Returns the group with only the programs at these positions."""
        return replace(self, schedules=[self.schedules[row] for row in rows], latency_us=self.latency_us[rows])


def labelled(table: pa.Table) -> pa.Table:
    """Returns the rows that give a training label: right, timed, and not in doubt."""
    succeeded = pc.field("status") == "ok"
    timed = (pc.field("latency_us") > 0) & pc.is_finite(pc.field("latency_us"))
    unflagged = pc.field("flags").is_null()
    return table.filter(succeeded & timed & unflagged)


def task_index(dataset: Dataset, cache: str | None = None) -> pd.DataFrame:
    """Counts the labels of each task. The columns are `task`, `device`, `network`, `cache`, `rows` and `weight`.

    A task has a line for each network that it belongs to. A line that no record names has no device, and 0 rows.
    `cache` selects a cache mode, and is needed if the dataset has several.
    """
    tally = Tally(["task", "device", "network", "cache"])
    for table in scan(dataset, [*tally.keys, "family", "sizes", *LABEL_COLUMNS], coded=True):
        tally.add(_labelled_programs(table))
    index = tally.frame()
    modes = sorted(set(index["cache"].dropna()))
    if cache is not None:
        index = index[index["cache"] == cache]
    elif len(modes) > 1:
        raise DatasetError(f"the dataset mixes {' and '.join(modes)} cache timings; choose with cache={modes[0]}")
    if index.empty:
        require_shards(dataset)
        wanted = f"{cache} measurements" if cache else "measurements"
        raise DatasetError(
            f"the dataset has no successful {wanted}. Flagged rows, as from a busy host, do not count, and timings of "
            "library kernels count only with runtime=pytorch; `costmodel dataset summary` shows what it has"
        )
    return with_memberships(index, read_networks(locate(dataset)))


def load_groups(
    dataset: Dataset,
    tasks: Sequence[str] | None = None,
    *,
    devices: Sequence[str] | None = None,
    cache: str | None = None,
    max_rows: int = MAX_ROWS,
    seed: int = 0,
) -> list[Group]:
    """Reads the labels of these tasks and devices, or of all, as a group for each task, dtype and device.

    Past `max_rows`, a seeded sample of the programs is read, so that memory does not grow with the dataset.
    """
    require_distinct_tasks(dataset)
    index = task_index(dataset, cache)
    weights_of = weights_by_task(index, tasks)
    if tasks is not None:
        index = index[index["task"].isin(tasks)]
    if devices is not None:
        index = index[index["device"].isin(devices)]
    share = max_rows / max(1, index["rows"].sum())

    tally = Tally(DESCRIPTION_COLUMNS)
    chunks = []
    for table in _sampled_labels(dataset, tasks, cache, share, seed):
        if devices is not None:
            table = table.filter(pc.field("device").isin(pa.array(devices, pa.string())))
        tally.add(table)
        chunks.append(table.select(TIMING_SCHEMA.names).cast(TIMING_SCHEMA).to_pandas())
    if not chunks:
        return []
    descriptions = tally.frame()
    task_of = {
        (row.task, row.dtype): recorded_task(row.task, row.dtype, row.sizes) for row in descriptions.itertuples()
    }
    device_of = {row.device: recorded_device(row.device_spec) for row in descriptions.itertuples()}

    timings = _without_stale(pd.concat(chunks, ignore_index=True), task_of)
    _warn_of_mixed_toolchains(descriptions)
    medians = timings.groupby([*GROUP_KEY, "family", "schedule"], sort=True)["latency_us"].median().reset_index()
    return [
        Group(
            task=task_of[task, dtype],
            device=device_of[device],
            networks=tuple(sorted(weights_of.get(task, ()))),
            weights=weights_of.get(task, {}),
            schedules=list(map(recorded_schedule, rows["family"], rows["schedule"])),
            latency_us=rows["latency_us"].to_numpy(np.float64),
        )
        for (task, dtype, device, _), rows in medians.groupby(GROUP_KEY, sort=True)
    ]


def groups_digest(groups: Sequence[Group]) -> str:
    """Identifies measurements by their content, wherever and in whatever shards they are stored."""
    digest = hashlib.sha256()
    for group in groups:
        digest.update(json.dumps([group.task.name, group.task.dtype, group.device.json]).encode())
        digest.update("".join(schedule.family + schedule.json for schedule in group.schedules).encode())
        digest.update(group.latency_us.tobytes())
    return digest.hexdigest()


def recorded_task(name: str, dtype: str, sizes: str | None) -> Task:
    """Rebuilds a task from a record's `task`, `dtype` and `sizes`."""
    # Another tool's kernel may be named like one of our operators, but its records have no dtype.
    if dtype != UNKNOWN and names.is_operator_name(name):
        return names.task(name, dtype)
    if expression := names.recorded_expression(name, dtype, sizes):
        return expression
    named_sizes = json.loads(sizes) if isinstance(sizes, str) else {}
    return RecordedTask(label=name, dtype=dtype, sizes=tuple(named_sizes.items()))


@functools.cache
def recorded_device(spec: str) -> Device:
    """Rebuilds a device from a record's `device_spec`."""
    return Device.from_json(spec)


def _labelled_programs(table: pa.Table) -> pa.Table:
    """Leaves out a library's kernels, which have a model of their own. A user's kernel of that name has sizes."""
    is_library = (pc.field("family") == LIBRARY_FAMILY) & pc.field("sizes").is_null()
    return labelled(table).filter(~is_library)


def _sampled_labels(
    dataset: Dataset, tasks: Sequence[str] | None, cache: str | None, share: float, seed: int
) -> Iterator[pa.Table]:
    columns = list(dict.fromkeys([*DESCRIPTION_COLUMNS, *PROGRAM_COLUMNS, "cache", *LABEL_COLUMNS]))
    for table in scan(dataset, columns, tasks, coded=True):
        if cache is not None:
            table = table.filter(pc.field("cache") == cache)
        table = _labelled_programs(table)
        if share < 1:
            # By a hash of the program, so that its repeats stay together.
            table = table.filter(row_hashes(table, ["task", "schedule"], seed) < share * HASH_RANGE)
        yield table


def _without_stale(timings: pd.DataFrame, task_of: Mapping[tuple[str, str], Task]) -> pd.DataFrame:
    """Drops the timings of code that our generators no longer make, and adds the column `custom_version`."""
    current = _current_versions(timings, task_of)
    generated = current.notna()
    stale = generated & (current != timings["family_version"])
    if stale.any():
        warnings.warn(
            f"{stale.sum():,} rows are of another version of their kernel family, and are left out", stacklevel=3
        )
    return timings.assign(custom_version=timings["family_version"].where(~generated, 0))[~stale]


def _current_versions(timings: pd.DataFrame, task_of: Mapping[tuple[str, str], Task]) -> pd.Series:
    """Returns the version that each row's program has today, or NaN if none of our generators makes it."""
    versions = np.full(len(timings), np.nan)
    for (name, dtype, family), rows in timings.groupby(["task", "dtype", "family"]).indices.items():
        if isinstance(task_of[name, dtype], RecordedTask):
            continue  # a user's kernel, even if it has the name of one of our families
        if family in FAMILIES:
            versions[rows] = catalog.program_id(task_of[name, dtype], Schedule.of(family)).family_version
        elif family == chain.NAME:  # whose version depends on its stages
            schedules = [recorded_schedule(family, text) for text in timings["schedule"].iloc[rows]]
            versions[rows] = [catalog.program_id(task_of[name, dtype], each).family_version for each in schedules]
    return pd.Series(versions, timings.index)


def _warn_of_mixed_toolchains(descriptions: pd.DataFrame) -> None:
    for device, rows in descriptions.groupby("device"):
        for column in ("compiler", "driver"):
            versions = sorted(rows[column].dropna().unique())
            if len(versions) > 1:
                warnings.warn(f"the rows of {device} mix {column}s: {'; '.join(versions)}", stacklevel=3)
