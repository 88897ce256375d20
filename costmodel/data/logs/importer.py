"""Finds each file's format, and adds its records to a dataset."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from collectors.errors import DatasetError
from collectors.progress import Progress, silent
from collectors.schema import MAX_REPEAT, SCHEMA, UNKNOWN
from collectors.shards import new_name, write_shard
from costmodel.data.logs.archives import Bomb, log_files
from costmodel.data.logs.device_names import DeviceNames
from costmodel.data.logs.formats.interface import ImportContext
from costmodel.data.logs.formats.registry import LOG_FORMATS
from costmodel.data.logs.log_file import LogFile
from costmodel.data.logs.report import ImportReport
from costmodel.data.logs.rows import Row
from costmodel.data.logs.superseded import superseded_rows
from costmodel.data.logs.task_names import TaskNames
from costmodel.data.merging import merge

BATCH_BYTES = 32 << 20  # of rows that wait in memory to be written
ROW_BYTES = 1000  # roughly what a row takes in memory, apart from its schedule
STAGING_ZSTD_LEVEL = 1  # the fastest, since these shards last only until the merge
CONSTANT_COLUMNS = {"dtype": UNKNOWN, "cache": UNKNOWN, "family_version": 0, "timing": "imported"}


def import_logs(
    source: Path, out: Path, *, device: str | None = None, task: str | None = None, progress: Progress = silent
) -> ImportReport:
    """Adds the records of other tuners' logs to a dataset. Importing a log again adds only what is new in it.

    Args:
        source: A file, a folder or an archive.
        out: The dataset's folder. It is left alone if no record can be read.
        device: The name of the device that measured them, in place of what the logs say.
        task: The name of the task, for formats that have one task in a file.
        progress: Is told of the records that have been read, and then of the shards that have been written.
    """
    if not source.exists():
        raise DatasetError(f"there is nothing at {source}")
    report = ImportReport()
    context = ImportContext(DeviceNames(device, report), TaskNames(task, out, report), report)
    with tempfile.TemporaryDirectory() as temporary:
        staging = Path(temporary)
        try:
            for batch in _batches(_rows(source, context)):
                write_shard(staging / new_name(), [_table(batch)], STAGING_ZSTD_LEVEL)
                report.statuses.update(row["status"] for row in batch)
                progress("Records read", report.statuses.total(), 0)
        except Bomb as bomb:
            raise DatasetError(f"{bomb}, so nothing was imported. If it is really a log, unpack it first") from None
        if report.statuses:
            superseded = superseded_rows(staging, out, context.devices)
            report.rows_in_dataset = merge(staging, out, progress, superseded=superseded)
    context.devices.note_pooling()
    context.tasks.note_pooling()
    return report


def _rows(source: Path, context: ImportContext) -> Iterator[Row]:
    formats = [log_format(context) for log_format in LOG_FORMATS]
    for file in log_files(source, context.report):
        log_format = next((each for each in formats if each.recognises(file)), None)
        if log_format is None:
            context.report.passed_over.append(file.place)
        else:
            yield from _numbered(log_format.rows(file), file, context.report)


def _numbered(rows: Iterable[Row], file: LogFile, report: ImportReport) -> Iterator[Row]:
    """Gives each row of a file its `origin`, and its `repeat` among that file's rows of the same program."""
    counts: Counter[int] = Counter()
    for row in rows:
        program = hash((row["task"], row.get("dtype"), row["device"], row["schedule"]))
        row["origin"] = file.place
        row["repeat"] = counts[program]
        counts[program] += 1
        if row["repeat"] <= MAX_REPEAT:
            yield row
        elif row["repeat"] == MAX_REPEAT + 1:
            report.complain(file.place, f"repeats a program more than {MAX_REPEAT + 1:,} times; the rest are left out")


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch = []
    size_bytes = 0
    for row in rows:
        batch.append(row)
        size_bytes += ROW_BYTES + len(row["schedule"])
        if size_bytes > BATCH_BYTES:
            yield batch
            batch = []
            size_bytes = 0
    if batch:
        yield batch


def _table(rows: list[Row]) -> pa.Table:
    """Builds a table column by column, which spares a look at each row for the columns that none has."""
    present = set().union(*rows)
    columns = []
    for field in SCHEMA:
        default = CONSTANT_COLUMNS.get(field.name)
        if field.name in present:
            columns.append(pa.array([row.get(field.name, default) for row in rows], field.type))
        else:
            columns.append(pa.repeat(pa.scalar(default, field.type), len(rows)))
    return pa.Table.from_arrays(columns, schema=SCHEMA)
