"""Writes a dataset as T4 files, one for each task, dtype, device and cache mode."""

import hashlib
import json
from collections import Counter
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from collectors.device import slug
from collectors.errors import DatasetError
from collectors.files import write_text
from collectors.measurement import CacheMode, Status
from collectors.progress import Progress, silent
from costmodel.data.logs.formats.t4 import STATUS_OF_INVALIDITY
from costmodel.data.merging import task_batches
from costmodel.data.reading import Dataset, enclosing_dataset, require_shards, scan
from costmodel.data.schedules import recorded_schedule

FILE_KEY = ["task", "dtype", "device", "cache"]
MAX_TASK_CHARACTERS = 80  # in a file's name
MAX_DEVICE_CHARACTERS = 60
INVALIDITY_OF_STATUS = {status: name for name, status in STATUS_OF_INVALIDITY.items()}
INVALIDITY_OF_STATUS[Status.BUILD_TIMEOUT] = "compile"


def export_t4(dataset: Dataset, out: Path, progress: Progress = silent) -> int:
    """Returns how many files it wrote. Flagged rows are left out, since T4 could only show them as sound."""
    if out.is_file():
        raise DatasetError(f"{out} is a file, and T4 files need a folder")
    if folder := enclosing_dataset(out, dataset):
        raise DatasetError(f"T4 files in the dataset {folder} would keep pandas from opening it; set out= outside it")
    shards = require_shards(dataset)
    batches = task_batches(shards)
    file_count = 0
    for done, tasks in enumerate(batches, 1):
        records = pa.concat_tables(scan(shards, tasks=tasks)).to_pandas()
        for key, rows in records[records["flags"].isna()].groupby(FILE_KEY):
            _write_without_loss(out / _file_name(key), _document(rows))
            file_count += 1
        progress("Exporting", done, len(batches))
    return file_count


def _file_name(key: tuple[str, str, str, str]) -> str:
    task, _dtype, device, _cache = key
    tag = hashlib.sha256(repr(key).encode()).hexdigest()[:8]  # slugs alone could collide
    return f"{slug(task)[:MAX_TASK_CHARACTERS]}-{slug(device)[:MAX_DEVICE_CHARACTERS]}-{tag}.t4.json"


def _write_without_loss(path: Path, document: dict[str, Any]) -> None:
    """Writes a document. It replaces a file only if it has all that the file has, as a later export does."""
    if path.exists() and not _is_part_of(path, document):
        raise DatasetError(f"{path} holds something that this export would lose; move it, or set out= to a new folder")
    write_text(path, json.dumps(document))


def _is_part_of(path: Path, document: dict[str, Any]) -> bool:
    try:
        existing = json.loads(path.read_bytes())
        same_fields = existing.keys() == document.keys() and existing["metadata"].keys() == document["metadata"].keys()
        lost = Counter(map(json.dumps, existing["results"])) - Counter(map(json.dumps, document["results"]))
        return same_fields and not lost
    except (OSError, ValueError, TypeError, AttributeError, RecursionError):
        return False


def _document(records: pd.DataFrame) -> dict[str, Any]:
    """Returns the T4 document of the records of one task on one device."""
    first = records.iloc[0]
    # Named apart from our own task, whose records have a family and a version that T4 cannot hold.
    task = f"{first['task']} {first['dtype']}"
    if first["cache"] == CacheMode.WARM:
        task += " warm"
    # Programs that have equal knobs but different code must differ in their configurations.
    extra_knobs = []
    if records["family"].nunique() > 1:
        extra_knobs.append("family")
    if records.groupby(["family", "schedule"])["family_version"].nunique().max() > 1:
        extra_knobs.append("family_version")
    return {
        "schema_version": "1.0.0",
        "metadata": {"timeunit": "milliseconds", "device": first["device"], "task": task},
        "results": [_result(record, extra_knobs) for record in records.itertuples()],
    }


def _result(record: Any, extra_knobs: list[str]) -> dict[str, Any]:
    succeeded = record.status == Status.OK
    times: dict[str, Any] = {"runtimes": [float(time_us) / 1e3 for time_us in record.runs_us]}
    if pd.notna(record.compile_s):
        times["compilation_time"] = 1e3 * record.compile_s
    configuration = {column: getattr(record, column) for column in extra_knobs}
    configuration.update(recorded_schedule(record.family, record.schedule))
    time_ms = record.latency_us / 1e3 if succeeded else record.status

    result: dict[str, Any] = {}
    if pd.notna(record.measured_at):
        result["timestamp"] = str(record.measured_at)
    return result | {
        "configuration": configuration,
        "times": times,
        "invalidity": INVALIDITY_OF_STATUS.get(record.status, "runtime"),
        "correctness": int(succeeded),
        "measurements": [{"name": "time", "value": time_ms, "unit": "ms"}],
        "objectives": ["time"],
    }
