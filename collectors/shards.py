"""A dataset on disk: a folder of Parquet shards, each whole or absent.

Everything else in the folder starts with `.` or `_`, which Parquet readers pass over.
"""

import hashlib
import re
import threading
import time
import uuid
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from collectors.errors import DatasetError
from collectors.files import locked, replacing
from collectors.journal import finish_swap, pending_swap
from collectors.schema import SCHEMA, VERSION, VERSION_KEY, check_schema

FLUSH_S = 2.0  # the most measuring time whose rows a kill can lose
ROW_GROUP_ROWS = 1 << 17
MIN_ROWS_FOR_THREADS = 20_000  # a smaller shard is decoded on the calling thread
ZSTD_LEVEL = 3
TEXT_COLUMNS = [field.name for field in SCHEMA if field.type == pa.string()]
DICTIONARY_TEXT = pa.dictionary(pa.int32(), pa.string())
TASK_SHARD = re.compile(r"task-([0-9a-f]{12})-[0-9a-f]{16}\.parquet")
OWN_SHARD = re.compile(r"(rows|task-[0-9a-f]{12})-[0-9a-f]{16}\.parquet")  # any name that `new_name` gives


class DamagedShard(DatasetError):
    def __init__(self, path: Path, cause: Exception) -> None:
        super().__init__(f"{path} is damaged ({str(cause).splitlines()[0]})")
        self.path = path


def task_tag(task: str) -> str:
    """Returns the hash that stands for a task in file names."""
    return hashlib.sha256(task.encode()).hexdigest()[:12]


def new_name(task: str | None = None) -> str:
    """Returns a fresh name for a shard. That of a single task's shard has its tag, so that readers can skip it."""
    prefix = "rows" if task is None else f"task-{task_tag(task)}"
    return f"{prefix}-{uuid.uuid4().hex[:16]}.parquet"


def list_shards(folder: Path, tasks: Iterable[str] | None = None) -> list[Path]:
    """Returns the folder's shards, or only those that may hold rows of these tasks."""
    names = {path.name for path in folder.glob("*.parquet") if not is_hidden(path)}
    if swap := pending_swap(folder):
        names = swap.visible_names(names)
    if tasks is not None:
        tags = {task_tag(task) for task in tasks}
        names = {name for name in names if _may_hold(name, tags)}
    return [folder / name for name in sorted(names)]


def is_hidden(path: Path) -> bool:
    """Whether Parquet readers pass over this file or folder."""
    return path.name.startswith((".", "_"))


def _may_hold(shard_name: str, task_tags: set[str]) -> bool:
    single_task = TASK_SHARD.fullmatch(shard_name)
    return single_task is None or single_task[1] in task_tags


def read_shard(
    path: Path, columns: Sequence[str] | None = None, tasks: Iterable[str] | None = None, *, coded: bool = False
) -> Iterator[pa.Table]:
    """Yields a shard's rows, a row group at a time. Groups without any of the tasks are never decoded.

    With `coded`, text stays dictionary-encoded, which is several times faster to read and to count.
    """
    schema = _schema_of(tuple(columns or SCHEMA.names), coded)
    wanted = None if tasks is None else set(tasks)
    try:
        with pa.OSFile(str(path)) as source:
            for table in _row_groups(_open_checked(source, path), schema.names, wanted):
                yield table if table.schema == schema else table.select(schema.names).cast(schema)
    except (FileNotFoundError, PermissionError):
        raise
    except (OSError, pa.ArrowException) as error:
        raise DamagedShard(path, error) from None


def _open_checked(source: pa.NativeFile, path: Path) -> pq.ParquetFile:
    try:
        file = pq.ParquetFile(source, read_dictionary=TEXT_COLUMNS, page_checksum_verification=True)
    except KeyError:  # it lacks a column, which the check below names
        file = pq.ParquetFile(source)
    # Only our writer sets the version, and it writes every column. With thousands of shards, looking costs seconds.
    version = (file.metadata.metadata or {}).get(VERSION_KEY)
    if version != str(VERSION).encode() or file.metadata.num_columns != len(SCHEMA):
        check_schema(file.schema_arrow, path)
    return file


def _row_groups(file: pq.ParquetFile, columns: list[str], tasks: set[str] | None) -> Iterator[pa.Table]:
    use_threads = file.metadata.num_rows > MIN_ROWS_FOR_THREADS
    for group in range(file.num_row_groups):
        if tasks is None:
            yield file.read_row_group(group, columns, use_threads=use_threads)
        elif _spans_any(file, group, tasks):
            wanted = pc.is_in(file.read_row_group(group, ["task"])["task"], pa.array(tasks, pa.string()))
            if pc.any(wanted).as_py():
                yield file.read_row_group(group, columns, use_threads=use_threads).filter(wanted)


def _spans_any(file: pq.ParquetFile, group: int, tasks: set[str]) -> bool:
    """Whether any of the tasks lies between the least and the greatest task of a row group."""
    bounds = file.metadata.row_group(group).column(file.schema.names.index("task")).statistics
    if not bounds or not bounds.has_min_max:
        return bool(tasks)
    return any(bounds.min <= task <= bounds.max for task in tasks)


@cache
def _schema_of(columns: tuple[str, ...], coded: bool) -> pa.Schema:
    types = {name: SCHEMA.field(name).type for name in columns}
    if coded:
        types |= {name: DICTIONARY_TEXT for name in columns if name in TEXT_COLUMNS}
    return pa.schema([(name, types[name]) for name in columns])


def write_shard(path: Path, tables: Iterable[pa.Table], level: int = ZSTD_LEVEL) -> None:
    """Writes the tables as one shard, which appears only once it is whole. `level` is zstd's."""
    options = {"compression": "zstd", "compression_level": level, "write_page_checksum": True}
    try:
        with replacing(path) as temporary, pq.ParquetWriter(temporary, SCHEMA, **options) as file:
            for table in tables:
                file.write_table(table, ROW_GROUP_ROWS)
    except OSError as error:
        raise DatasetError(f"cannot write to {path.parent}: {error}. The shards already there are whole") from None


def set_aside(damage: DamagedShard) -> None:
    """Hides a damaged shard from readers, without destroying what may be left in it."""
    hidden = damage.path.rename(damage.path.with_name(f"_damaged-{damage.path.name}"))
    warnings.warn(f"{damage}; it is now {hidden.name}, and its programs count as unmeasured", stacklevel=2)


@contextmanager
def opened_for_writing(folder: Path, *, alone: bool = False) -> Iterator[None]:
    """Locks a dataset. Any number of jobs may add shards at once, but replacing shards needs the dataset `alone`."""
    if folder.is_file():
        raise DatasetError(f"{folder} is a file, and a dataset is a folder")
    with locked(folder / ".locks/dataset", wait=not alone, shared=not alone) as held:
        if not held:
            raise DatasetError(f"a job is writing to {folder}; try again when it has ended")
        with locked(folder / ".locks/journal"):
            finish_swap(folder)
        yield


class ShardWriter:
    """Holds the rows of one task for at most a few seconds before they become a shard."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._rows: list[dict[str, Any]] = []
        self._first_added_s = 0.0

    def add(self, row: dict[str, Any]) -> None:
        with self._lock:
            if not self._rows:
                self._first_added_s = time.monotonic()
            self._rows.append(row)
        self.flush(older_than_s=FLUSH_S)

    def flush(self, older_than_s: float = 0) -> None:
        """Writes the waiting rows as a shard, if the first of them has waited this long."""
        with self._lock:
            if self._rows and time.monotonic() - self._first_added_s >= older_than_s:
                # Taken first: if the write is interrupted, losing the rows is safe and writing them twice is not.
                rows = self._rows
                self._rows = []
                write_shard(self._folder / new_name(rows[0]["task"]), [pa.Table.from_pylist(rows, SCHEMA)])
