"""Finds each file's format, and adds its records to a dataset."""

import codecs
import itertools
import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa

from collectors.errors import DatasetError
from collectors.progress import Progress, silent
from collectors.schema import SCHEMA, UNKNOWN
from collectors.shards import new_name, write_shard
from costmodel.data.logs.archives import READ_ERRORS, LogFile, log_files
from costmodel.data.logs.formats import kernel_tuner, t4, tvm
from costmodel.data.logs.json_document import parse_document
from costmodel.data.logs.rows import MALFORMED, ImportReport, Naming, Row, Unsupported
from costmodel.data.merging import merge

LARGEST_DOCUMENT_BYTES = 512 << 20  # a cache or T4 file is held in memory; logs of lines stream
SHARD_BYTES = 32 << 20
LINES_TO_RECOGNISE = 20
DOCUMENT_START = re.compile(rb'\s*\{\s*($|"(?!(i|r|v|input|config|result|version|tvm_version)"))')
NOT_A_NUMBER = re.compile(r"(?<=[\[ ,-])(nan|inf)(?=[\] ,])")
CONSTANT_COLUMNS = {"dtype": UNKNOWN, "cache": UNKNOWN, "family_version": 0, "timing": "imported"}


def import_logs(
    source: Path, out: Path, *, device: str | None = None, task: str | None = None, progress: Progress = silent
) -> ImportReport:
    """Importing a log again adds only what is new in it."""
    if not source.exists():
        raise DatasetError(f"there is nothing at {source}")
    report = ImportReport()
    with tempfile.TemporaryDirectory() as staging:
        files = (file for file in log_files(source, report.complain) if file.place.suffix != ".parquet")
        rows = (row for file in files for row in _file_rows(file, Naming(device, task, file.container, report)))
        for batch in _batches(rows):
            write_shard(Path(staging, new_name()), [_table(batch)], level=1)
            report.statuses.update(row["status"] for row in batch)
            progress("Records read", report.statuses.total(), 0)
        if report.statuses:
            report.rows_in_dataset = merge(Path(staging), out, progress)
    return report


def _file_rows(file: LogFile, naming: Naming) -> Iterator[Row]:
    lines = _lines(file, naming.report)
    opening = list(itertools.islice(lines, LINES_TO_RECOGNISE))
    first = next((line for line in opening if line.strip()), b"")
    read = _document_rows if DOCUMENT_START.match(first) else _line_rows
    seen: dict[int, int] = {}
    origin = str(file.place).encode(errors="replace").decode()
    for row in read(file, itertools.chain(opening, lines), naming):
        program = hash((row["task"], row["device"], row["schedule"]))
        row["origin"], row["repeat"] = origin, seen.get(program, 0)
        seen[program] = row["repeat"] + 1
        yield row


def _lines(file: LogFile, report: ImportReport) -> Iterator[bytes]:
    number = 0
    try:
        for number, line in enumerate(iter(partial(file.stream.readline, LARGEST_DOCUMENT_BYTES + 1), b""), 1):
            yield line.removeprefix(codecs.BOM_UTF8) if number == 1 else line
    except READ_ERRORS as error:
        report.complain(file.place, f"is cut short or damaged after line {number} ({error})")


def _line_rows(file: LogFile, lines: Iterable[bytes], naming: Naming) -> Iterator[Row]:
    reader, report, unreadable = None, naming.report, []
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.lstrip().startswith(b"#"):
            continue
        record = _parsed(line)
        if reader is None and tvm.is_workload(record):
            return
        if tvm.is_record(record):
            reader = reader or tvm.TvmReader(naming, tvm.database_name(line))
            if (row := _converted(reader.row, record, report)) is not None:
                if row:
                    yield row
                continue
        unreadable.append(number)
        if reader is None and len(unreadable) > LINES_TO_RECOGNISE:
            break
    if reader is None:
        report.passed_over.append(str(file.place))
    elif unreadable:
        torn = " (a torn tail)" if unreadable == [number] else ""
        report.complain(file.place, f"has no whole record on line {_listed(unreadable)}{torn}")


def _document_rows(file: LogFile, lines: Iterable[bytes], naming: Naming) -> Iterator[Row]:
    stem = file.place.name.split(".")[0]
    content, report, naming = bytearray(), naming.report, replace(naming, container=stem)  # a file is one device's
    for line in lines:
        content += line
        if len(content) > LARGEST_DOCUMENT_BYTES:
            report.complain(file.place, f"is larger than {LARGEST_DOCUMENT_BYTES >> 20} MiB, and was not read")
            return
    text = content.decode(errors="replace")
    document, unreadable = parse_document(text), []
    try:
        if document.records_key == "cache" and "tune_params_keys" in document.header:
            shared, convert = kernel_tuner.shared_columns(document.header, naming), kernel_tuner.row
        elif document.records_key == "results" and "configuration" in document.records[0]:
            shared, convert = t4.shared_columns(document.header, naming, stem), t4.row
        else:
            raise KeyError
    except MALFORMED:
        report.passed_over.append(str(file.place))
        return
    for number, record in enumerate(document.records, 1):
        if row := _converted(partial(convert, header=document.header), record, report):
            yield shared | row
        elif row is None:
            unreadable.append(number)
    if unreadable:
        report.complain(file.place, f"lacks needed fields in record {_listed(unreadable)}")
    if document.torn_at is not None:
        position = f"line {text.count(chr(10), 0, document.torn_at) + 1}, character {document.torn_at:,}"
        report.complain(
            file.place, f"has a torn tail from {position}; the {len(document.records):,} whole records were kept"
        )


def _converted(convert: Callable[[Any], Row], record: Any, report: ImportReport) -> Row | None:
    """The row; an empty one for an unsupported record, which is counted; or None for a malformed one."""
    try:
        return convert(record)
    except Unsupported as version:
        report.unsupported[str(version)] += 1
        return {}
    except MALFORMED:
        return None


def _parsed(line: bytes) -> Any:
    try:
        return orjson.loads(line)
    except ValueError:
        # Strict JSON has no NaN or infinity. Python writes them one way, and TVM's C++ another.
        text = NOT_A_NUMBER.sub(lambda match: "NaN" if match[1] == "nan" else "Infinity", line.decode(errors="replace"))
        try:
            return json.loads(text.replace("-NaN", "NaN"))
        except (ValueError, RecursionError):
            return None


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers[:5])) + (f" and {len(numbers) - 5:,} more" if len(numbers) > 5 else "")


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += 1000 + len(row["schedule"])
        if size > SHARD_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _table(rows: list[Row]) -> pa.Table:
    present = set().union(*rows)
    columns = [
        pa.array([row.get(field.name) for row in rows], field.type)
        if field.name in present
        else pa.repeat(pa.scalar(CONSTANT_COLUMNS.get(field.name), field.type), len(rows))
        for field in SCHEMA
    ]
    return pa.Table.from_arrays(columns, schema=SCHEMA)
