"""Kernel Tuner's cache files, whose times are in milliseconds."""

import re
from functools import partial
from typing import Any

from collectors.measurement import Status
from costmodel.data.logs.device_names import Hardware, file_stem
from costmodel.data.logs.formats.interface import ImportContext
from costmodel.data.logs.json_document import document_rows, opens_with, read_document
from costmodel.data.logs.log_file import LogFile
from costmodel.data.logs.rows import (
    US_PER_MS,
    Row,
    canonical,
    failure_columns,
    microseconds,
    sizes_json,
    success_columns,
    timestamp_ms,
    total_seconds,
)

# The header or the entries, whichever comes first.
SIGNATURE = re.compile(rb'"tune_params_keys"\s*:|"cache"\s*:\s*\{\s*"[^"]*"\s*:\s*\{')
ERROR_KEY = "__error__"
STATUS_OF_FAILURE = {"CompilationFailedConfig": Status.COMPILE_ERROR, "RuntimeFailedConfig": Status.RUN_ERROR}
OVERHEAD_KEYS = ("verification_time", "benchmark_time", "strategy_time", "framework_time")
KEYS_WITH_COLUMNS = {"time", "times", "compile_time", "timestamp", ERROR_KEY, *OVERHEAD_KEYS}
COMPUTED_SIZE = "callable"  # written in the place of a size that a function computes


class KernelTunerFormat:
    description = "Kernel Tuner cache"

    def __init__(self, context: ImportContext) -> None:
        self._context = context

    def recognises(self, file: LogFile) -> bool:
        return opens_with(file, SIGNATURE)

    def rows(self, file: LogFile) -> list[Row]:
        report = self._context.report
        document = read_document(file, "cache", report)
        header = document.header
        if not document.records:
            return []
        if not isinstance(header.get("kernel_name"), str) or not isinstance(header.get("tune_params_keys"), list):
            report.complain(file.place, "lacks the kernel_name or tune_params_keys of a Kernel Tuner cache")
            return []
        rows = document_rows(file, document, partial(_row, header), report)
        if not rows:
            return []

        sizes = _as_list(header.get("problem_size"))
        device = self._context.devices.of_file(file, Hardware(name=str(header.get("device_name") or "")))
        shared = {**device, "sizes": sizes_json(sizes), "family": "kernel_tuner"}
        name = "-".join(filter(None, [header["kernel_name"], "x".join(map(str, sizes))]))
        states_task = bool(sizes) and sizes != [COMPUTED_SIZE]
        path = [*file.location.parent.parts, file_stem(file), name]
        rows = [row | shared for row in rows]
        return self._context.tasks.named_after_path(file, path, rows, states_task=states_task)


def _row(header: dict[str, Any], entry: dict[str, Any]) -> Row:
    # Entries mix parameters with metrics, and only the header tells them apart.
    knobs = {name: entry[name] for name in header["tune_params_keys"]}
    metrics = {name: value for name, value in entry.items() if name not in knobs and name not in KEYS_WITH_COLUMNS}
    if failure := _failure(entry, _as_list(header.get("objective"))):
        outcome = failure_columns(STATUS_OF_FAILURE.get(failure, Status.FAILED), failure)
    else:
        runs_us = [microseconds(time, US_PER_MS) for time in entry.get("times") or []]
        outcome = success_columns(microseconds(entry.get("time"), US_PER_MS), runs_us)
    return {
        **outcome,
        "schedule": canonical(knobs),
        "compile_s": total_seconds([entry.get("compile_time")], US_PER_MS),
        "overhead_s": total_seconds([entry.get(key) for key in OVERHEAD_KEYS], US_PER_MS),
        "measured_at": timestamp_ms(entry.get("timestamp")),
        "details": canonical(metrics) if metrics else None,
    }


def _failure(entry: dict[str, Any], objectives: list[str]) -> str | None:
    """Returns the name of an entry's failure. Older releases wrote it in the place of the time or the objective."""
    if ERROR_KEY in entry:
        return str(entry[ERROR_KEY] or "ErrorConfig")
    for key in ("time", *objectives):
        value = entry.get(key)
        if isinstance(value, str) and value[:1].isalpha():
            return value
    return None


def _as_list(value: Any) -> list[Any]:
    """Returns a field of the header that may be missing, one value, or several."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
