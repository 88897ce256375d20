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
from collectors.files import typed_path
from collectors.progress import Progress, silent
from collectors.schema import SCHEMA
from collectors.shards import TASK_SHARD, DamagedShard, is_hidden, list_shards, read_shard
from costmodel.shipped import shipped

Location = str | os.PathLike[str]
Dataset = Location | Sequence[Location]  # folders, shard files and names of shipped datasets
SHIPPED = {
    "h100": ("h100",),
    "h200": ("h200",),
    "h200-32sm": ("h200-32sm",),
    "hopper": ("h100", "h200", "h200-32sm"),
    "cpu": ("cpu",),
    "cpu-networks": ("cpu-networks",),
}
# `scan` yields a chunk once it has this many rows, or the rows of this many row groups.
CHUNK_ROWS = 1 << 17
CHUNK_TABLES = 256
READ_AHEAD_SHARDS = 64
READER_THREADS = 4
PARQUET_MAGIC = b"PAR1"
IMPORT_ADVICE = "Another tuner's logs must first become a dataset, with `costmodel import source=LOGS out=DIR`"

TableSource = Callable[[], Iterable[pa.Table]]


def read(
    dataset: Dataset, *, task: str | Sequence[str] | None = None, columns: Sequence[str] | None = None
) -> pd.DataFrame:
    """Reads a dataset's records into a DataFrame.

    Args:
        dataset: A folder, a folder of datasets, one shard, a shipped name such as "h100", or a list of these.
        task: The name of a task, or several, if only their records are wanted.
        columns: The columns to read. By default all are, and each knob gets a column too.

    Example:
        records = costmodel.read("h100", task="linear-128x768x3072", columns=["schedule", "latency_us"])
    """
    columns = [columns] if isinstance(columns, str) else columns
    for name in columns or ():
        if name not in SCHEMA.names:
            raise DatasetError(f"records have no column {name!r}; they have {', '.join(SCHEMA.names)}")
    tasks = [task] if isinstance(task, str) else task
    tables = list(scan(dataset, columns, tasks))
    if not tables:
        tables = [SCHEMA.empty_table().select(columns or SCHEMA.names)]
    records = pa.concat_tables(tables).to_pandas()
    if columns is not None:
        return records
    return pd.concat([records, _knob_columns(records["schedule"])], axis=1)


def locate(dataset: Dataset) -> list[Path]:
    """Returns the folders and shard files that a dataset stands for, each once."""
    locations = [dataset] if isinstance(dataset, str | os.PathLike) else dataset
    paths = [path for location in locations for path in _paths_at(location)]
    return list({path.resolve(): path for path in paths}.values())


def shards_of(dataset: Dataset, tasks: Iterable[str] | None = None) -> list[Path]:
    """Returns a dataset's shards, or only those that may hold rows of these tasks."""
    shards = []
    for path in locate(dataset):
        shards += list_shards(path, tasks) if path.is_dir() else [path]
    return shards


def require_shards(dataset: Dataset) -> list[Path]:
    """Returns a dataset's shards. If it has none, raises an error that says how to make some."""
    shards = shards_of(dataset)
    if not shards:
        places = ", ".join(map(str, locate(dataset))) or "the dataset"
        raise DatasetError(f"{places} holds no Parquet shards. {IMPORT_ADVICE}")
    return shards


def enclosing_dataset(path: Path, known: Dataset) -> Path | None:
    """Returns the dataset whose readers would come upon a folder at `path`: itself, or one of the `known` above it."""
    path = path.resolve()
    if list_shards(path):
        return path
    for folder in map(Path.resolve, locate(known)):
        if folder in path.parents and list_shards(folder):
            steps_down = map(Path, path.relative_to(folder).parts)
            if not any(map(is_hidden, steps_down)):
                return folder
    return None


def scan(
    dataset: Dataset,
    columns: Sequence[str] | None = None,
    tasks: Sequence[str] | None = None,
    *,
    damaged: list[DamagedShard] | None = None,
    coded: bool = False,
    progress: Progress = silent,
) -> Iterator[pa.Table]:
    """Yields a dataset's rows in chunks of bounded size. `columns`, `tasks` and `coded` are as for `read_shard`.

    A damaged shard is added to the list `damaged`. Without that list, it is named in a warning.
    """
    shards = shards_of(dataset, tasks)
    read_one = partial(read_shard, columns=columns, tasks=tasks, coded=coded)
    chunk: list[pa.Table] = []
    chunk_rows = 0
    for done, tables_of_shard in enumerate(_read_ahead(shards, read_one), 1):
        try:
            for table in tables_of_shard():
                chunk.append(table)
                chunk_rows += len(table)
                if chunk_rows >= CHUNK_ROWS or len(chunk) >= CHUNK_TABLES:
                    yield pa.concat_tables(chunk)
                    chunk = []
                    chunk_rows = 0
        except DamagedShard as damage:
            if damaged is None:
                warnings.warn(f"{damage}; its rows are left out", stacklevel=2)
            else:
                damaged.append(damage)
        progress("Reading shards", done, len(shards))
    if chunk_rows:
        yield pa.concat_tables(chunk)


def _paths_at(location: Location) -> list[Path]:
    """Resolves one location. A path that exists comes before a shipped dataset of the same name."""
    path = typed_path(location)
    if path.is_dir() and not list_shards(path):
        inner_datasets = [child for child in sorted(path.iterdir()) if not is_hidden(child) and list_shards(child)]
        return inner_datasets or [path]
    if path.is_file() and not is_parquet(path):
        raise DatasetError(f"{path} is not a Parquet shard. {IMPORT_ADVICE}")
    if path.exists():
        return [path]
    if str(location) in SHIPPED:
        return [shipped("datasets") / name for name in SHIPPED[str(location)]]
    raise DatasetError(f"there is no dataset at {path}; the shipped ones are {', '.join(SHIPPED)}")


def is_parquet(path: Path) -> bool:
    """Whether a file is meant to be Parquet. It may still be damaged."""
    if path.suffix == ".parquet":
        return True
    with path.open("rb") as file:
        return file.read(len(PARQUET_MAGIC)) == PARQUET_MAGIC


def _read_ahead(shards: Sequence[Path], read_one: Callable[[Path], Iterable[pa.Table]]) -> Iterator[TableSource]:
    """Yields, for each shard, a function that gives its tables.

    A job leaves thousands of small shards, whose cost is in opening them, so those are read ahead on threads.
    Large shards are read only when they are asked for, a row group at a time.
    """

    def read_whole(shard: Path) -> list[pa.Table]:
        return list(read_one(shard))

    with ThreadPoolExecutor(min(READER_THREADS, pa.cpu_count())) as pool:
        for first in range(0, len(shards), READ_AHEAD_SHARDS):
            sources: list[TableSource] = []
            for shard in shards[first : first + READ_AHEAD_SHARDS]:
                if TASK_SHARD.fullmatch(shard.name):
                    sources.append(pool.submit(read_whole, shard).result)
                else:
                    sources.append(partial(read_one, shard))
            yield from sources


def _knob_columns(schedules: pd.Series) -> pd.DataFrame:
    """Returns a column for each knob. A schedule that is a list of steps has none."""
    positions, distinct = pd.factorize(schedules, use_na_sentinel=False)
    knobs = pd.DataFrame([json.loads(text) if str(text).startswith("{") else {} for text in distinct])
    knobs = knobs.convert_dtypes().drop(columns=SCHEMA.names, errors="ignore")
    return knobs.iloc[positions].reset_index(drop=True)
