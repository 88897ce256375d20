"""A dataset on disk: a folder of Parquet shards, each whole or absent.

Everything else in the folder starts with `.` or `_`, which Parquet readers pass over.
"""

import hashlib
import json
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
from collectors.files import locked, replacing, write_text
from collectors.schema import SCHEMA, VERSION, VERSION_KEY, check_schema

FLUSH_S = 2.0
ROW_GROUP_ROWS = 1 << 17
THREADED_ROWS = 20_000
TEXT = [field.name for field in SCHEMA if field.type == pa.string()]
CODED_TEXT = pa.dictionary(pa.int32(), pa.string())
JOURNAL = "_replacing.json"
STAGED = "_staged-"
TASK_SHARD = re.compile(r"task-([0-9a-f]{12})-[0-9a-f]{16}\.parquet")


class DamagedShard(DatasetError):
    def __init__(self, path: Path, cause: Exception) -> None:
        super().__init__(f"{path} is damaged ({str(cause).splitlines()[0]})")
        self.path = path


def task_tag(task: str) -> str:
    return hashlib.sha256(task.encode()).hexdigest()[:12]


def new_name(task: str | None = None) -> str:
    """A shard of a single task says so in its name, which spares opening it to look for another."""
    return f"{'rows' if task is None else f'task-{task_tag(task)}'}-{uuid.uuid4().hex[:16]}.parquet"


def list_shards(folder: Path, tasks: Iterable[str] | None = None) -> list[Path]:
    """The shards that may hold rows of these tasks."""
    names = {path.name for path in folder.glob("*.parquet") if path.name[0] not in "._"}
    if journal := _read_journal(folder):
        names = names - set(journal["old"]) | {STAGED + name for name in journal["new"] if name not in names}
    if tasks is not None:
        tags = set(map(task_tag, tasks))
        names = {name for name in names if not (match := TASK_SHARD.fullmatch(name)) or match[1] in tags}
    return [folder / name for name in sorted(names)]


def read_shard(
    path: Path, columns: Sequence[str] | None = None, tasks: Iterable[str] | None = None, *, coded: bool = False
) -> Iterator[pa.Table]:
    """A shard's rows, a row group at a time. Groups without any of the tasks are never decoded.

    With `coded`, text stays in dictionaries, which is several times faster to read and to count.
    """
    schema, wanted = _schema_of(tuple(columns or SCHEMA.names), coded), None if tasks is None else set(tasks)
    try:
        with pa.OSFile(str(path)) as source:
            file = _opened(source, path)
            for group in range(file.num_row_groups):
                keep = None if wanted is None else _rows_of_tasks(file, group, wanted)
                if wanted is None or keep is not None:
                    table = file.read_row_group(group, schema.names, use_threads=file.metadata.num_rows > THREADED_ROWS)
                    table = table if keep is None else table.filter(keep)
                    yield table if table.schema == schema else table.select(schema.names).cast(schema)
    except (FileNotFoundError, PermissionError):
        raise
    except (OSError, pa.ArrowException) as error:
        raise DamagedShard(path, error) from None


def _opened(source: pa.NativeFile, path: Path) -> pq.ParquetFile:
    try:
        file = pq.ParquetFile(source, read_dictionary=TEXT, page_checksum_verification=True)
    except KeyError:  # it lacks a column, which the check below names
        file = pq.ParquetFile(source)
    # Only our writer sets the version, and it writes every column. With thousands of shards, looking costs seconds.
    version = (file.metadata.metadata or {}).get(VERSION_KEY)
    if version != str(VERSION).encode() or file.metadata.num_columns != len(SCHEMA):
        check_schema(file.schema_arrow, path)
    return file


@cache
def _schema_of(columns: tuple[str, ...], coded: bool) -> pa.Schema:
    return pa.schema([(name, CODED_TEXT if coded and name in TEXT else SCHEMA.field(name).type) for name in columns])


def _rows_of_tasks(file: pq.ParquetFile, group: int, tasks: set[str]) -> pa.ChunkedArray | None:
    bounds = file.metadata.row_group(group).column(file.schema.names.index("task")).statistics
    if not tasks or (bounds and bounds.has_min_max and not any(bounds.min <= task <= bounds.max for task in tasks)):
        return None
    names = file.read_row_group(group, ["task"])["task"]
    keep = pc.is_in(names, pa.array(tasks, pa.string()))
    return keep if pc.any(keep).as_py() else None


def write_shard(path: Path, tables: Iterable[pa.Table], level: int = 3) -> None:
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
    """Any number of jobs may add shards at once, but replacing shards needs the dataset `alone`."""
    if folder.is_file():
        raise DatasetError(f"{folder} is a file, and a dataset is a folder")
    with locked(folder / ".locks/dataset", wait=not alone, shared=not alone) as held:
        if not held:
            raise DatasetError(f"a job is writing to {folder}; try again when it has ended")
        with locked(folder / ".locks/journal"):
            _finish_replacing(folder)
        yield


def replace_shards(folder: Path, old: Sequence[Path], staged: Sequence[Path]) -> None:
    """Swaps one set of shards for another. Once the journal is written, a kill cannot undo the swap."""
    journal = {"old": [path.name for path in old], "new": [path.name.removeprefix(STAGED) for path in staged]}
    write_text(folder / JOURNAL, json.dumps(journal))
    _finish_replacing(folder)


def _read_journal(folder: Path) -> dict[str, list[str]] | None:
    if not (folder / JOURNAL).exists():
        return None
    return {
        side: [Path(name).name for name in names] for side, names in json.loads((folder / JOURNAL).read_text()).items()
    }


def _finish_replacing(folder: Path) -> None:
    if journal := _read_journal(folder):
        for name in journal["new"]:
            if (folder / (STAGED + name)).exists():
                (folder / (STAGED + name)).rename(folder / name)
        for name in journal["old"]:
            (folder / name).unlink(missing_ok=True)
        (folder / JOURNAL).unlink()


class ShardWriter:
    """Holds the rows of one task for at most a few seconds before they become a shard."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._rows: list[dict[str, Any]] = []
        self._since = 0.0

    def add(self, row: dict[str, Any]) -> None:
        with self._lock:
            if not self._rows:
                self._since = time.monotonic()
            self._rows.append(row)
        self.flush(older_than_s=FLUSH_S)

    def flush(self, older_than_s: float = 0) -> None:
        with self._lock:
            if self._rows and time.monotonic() - self._since >= older_than_s:
                # Taken first: if the write is interrupted, losing the rows is safe and writing them twice is not.
                rows, self._rows = self._rows, []
                write_shard(self._folder / new_name(rows[0]["task"]), [pa.Table.from_pylist(rows, SCHEMA)])
