"""Finds a dataset's shards and streams their rows."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pandas as pd
import pyarrow as pa

from collectors.errors import DatasetError
from collectors.progress import Progress, silent
from collectors.schema import SCHEMA
from collectors.shards import TASK_SHARD, DamagedShard, list_shards, read_shard
from costmodel.shipped import shipped

Location = str | os.PathLike[str]
Dataset = Location | Sequence[Location]  # folders, shard files and names of shipped datasets
SHIPPED = {
    "h100": ("h100",),
    "h200": ("h200",),
    "h200-32sm": ("h200-32sm",),
    "hopper": ("h100", "h200", "h200-32sm"),
    "cpu": ("cpu",),
}
CHUNK_ROWS = 1 << 17
CHUNK_TABLES = 256
READ_AHEAD = 64
READER_THREADS = 4


def locate(dataset: Dataset) -> list[Path]:
    """A path that exists comes before a shipped dataset of the same name."""
    paths: list[Path] = []
    for location in [dataset] if isinstance(dataset, str | os.PathLike) else dataset:
        path = Path(location).expanduser()
        if path.is_dir() and not list_shards(path) and (inner := [p for p in sorted(path.iterdir()) if list_shards(p)]):
            paths += [folder for folder in inner if folder.name[0] not in "._"]
        elif path.exists():
            paths.append(path)
        elif str(location) in SHIPPED:
            paths += [shipped("datasets") / name for name in SHIPPED[str(location)]]
        else:
            raise DatasetError(f"there is no dataset at {path}; the shipped ones are {', '.join(SHIPPED)}")
    return list({path.resolve(): path for path in paths}.values())


def shards_of(dataset: Dataset, tasks: Iterable[str] | None = None) -> list[Path]:
    return [shard for path in locate(dataset) for shard in (list_shards(path, tasks) if path.is_dir() else [path])]


def scan(
    dataset: Dataset,
    columns: Sequence[str] | None = None,
    tasks: Sequence[str] | None = None,
    *,
    damaged: list[DamagedShard] | None = None,
    coded: bool = False,
    progress: Progress = silent,
) -> Iterator[pa.Table]:
    """The rows in chunks of bounded size. A damaged shard is added to `damaged`, or else named in a warning."""
    waiting: list[pa.Table] = []
    rows, shards = 0, shards_of(dataset, tasks)
    for done, tables in enumerate(
        _read_ahead(shards, partial(read_shard, columns=columns, tasks=tasks, coded=coded)), 1
    ):
        try:
            for table in tables():
                waiting.append(table)
                rows += len(table)
                if rows >= CHUNK_ROWS or len(waiting) >= CHUNK_TABLES:
                    yield pa.concat_tables(waiting)
                    waiting, rows = [], 0
        except DamagedShard as damage:
            if damaged is None:
                warnings.warn(f"{damage}; its rows are left out", stacklevel=2)
            else:
                damaged.append(damage)
        progress("Reading shards", done, len(shards))
    if rows:
        yield pa.concat_tables(waiting)


def _read_ahead(
    shards: Sequence[Path], read_one: Callable[[Path], Iterable[pa.Table]]
) -> Iterator[Callable[[], Iterable[pa.Table]]]:
    """A job leaves thousands of small shards, whose cost is in opening them, so those are read on threads."""
    with ThreadPoolExecutor(min(READER_THREADS, pa.cpu_count())) as pool:
        for first in range(0, len(shards), READ_AHEAD):
            yield from [
                pool.submit(lambda path: list(read_one(path)), shard).result
                if TASK_SHARD.fullmatch(shard.name)
                else partial(read_one, shard)
                for shard in shards[first : first + READ_AHEAD]
            ]


def read(
    dataset: Dataset, *, task: str | Sequence[str] | None = None, columns: Sequence[str] | None = None
) -> pd.DataFrame:
    """A dataset's records, or only those of some tasks. Without `columns`, each knob gets a column too."""
    if unknown := [name for name in columns or () if name not in SCHEMA.names]:
        raise DatasetError(f"records have no column {unknown[0]!r}; they have {', '.join(SCHEMA.names)}")
    tasks = [task] if isinstance(task, str) else task
    tables = list(scan(dataset, columns, tasks)) or [SCHEMA.empty_table().select(columns or SCHEMA.names)]
    records = pa.concat_tables(tables).to_pandas()
    if columns is not None:
        return records
    codes, schedules = pd.factorize(records["schedule"], use_na_sentinel=False)
    # A list of schedule steps has no knobs to show.
    knobs = pd.DataFrame([json.loads(text) if str(text).startswith("{") else {} for text in schedules]).convert_dtypes()
    knobs = knobs.drop(columns=SCHEMA.names, errors="ignore")
    return pd.concat([records, knobs.iloc[codes].reset_index(drop=True)], axis=1)
