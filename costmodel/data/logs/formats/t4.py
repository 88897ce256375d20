"""T4, the results format that Kernel Tuner and KTT share. `t4_export.py` writes it."""

import re
from functools import partial
from typing import Any

from collectors.measurement import Status
from costmodel.data.logs.device_names import Hardware, file_stem
from costmodel.data.logs.formats.interface import ImportContext
from costmodel.data.logs.json_document import document_rows, opens_with, read_document
from costmodel.data.logs.log_file import LogFile
from costmodel.data.logs.rows import (
    Row,
    Unsupported,
    canonical,
    failure_columns,
    microseconds,
    success_columns,
    timestamp_ms,
    total_seconds,
)

RESULTS = re.compile(rb'"results"\s*:\s*\[')
CONFIGURATION = re.compile(rb'"configuration"\s*:')
UNIT_US = {
    "seconds": 1e6,
    "s": 1e6,
    "milliseconds": 1e3,
    "miliseconds": 1e3,  # as some releases of Kernel Tuner spell it
    "ms": 1e3,
    "microseconds": 1,
    "us": 1,
    "nanoseconds": 1e-3,
    "ns": 1e-3,
}
STATUS_OF_INVALIDITY = {
    "correct": Status.OK,
    "compile": Status.COMPILE_ERROR,
    "runtime": Status.RUN_ERROR,
    "timeout": Status.RUN_TIMEOUT,
    "correctness": Status.WRONG_RESULT,
}
TIME_NAMES = ("time", "runtime", "duration", "totalduration")
OVERHEAD_KEYS = ("framework", "search_algorithm", "validation")


class T4Format:
    description = "T4 file"

    def __init__(self, context: ImportContext) -> None:
        self._context = context

    def recognises(self, file: LogFile) -> bool:
        return opens_with(file, RESULTS) and opens_with(file, CONFIGURATION)

    def rows(self, file: LogFile) -> list[Row]:
        document = read_document(file, "results", self._context.report)
        metadata = document.header.get("metadata")
        if not isinstance(metadata, dict):
            metadata = {}
        rows = document_rows(file, document, partial(_row, metadata.get("timeunit")), self._context.report)
        if not rows:
            return []

        device = self._context.devices.of_file(file, Hardware(name=str(metadata.get("device") or "")))
        shared = {**device, "sizes": "{}", "family": "t4"}
        # T4 has no field for the task, so only the files that we wrote state one.
        if not metadata.get("task"):
            path = [*file.location.parent.parts, file_stem(file)]
            return self._context.tasks.named_after_path(file, path, [row | shared for row in rows])
        shared["task"] = self._context.tasks.stated(str(metadata["task"]))
        return [row | shared for row in rows]


def _row(file_unit: Any, result: dict[str, Any]) -> Row:
    measurements = {entry["name"]: entry for entry in result.get("measurements") or []}
    time_name = _time_name(result, measurements)
    time = measurements.pop(time_name, {})
    unit = time.get("unit") or file_unit
    unit_us = UNIT_US.get(str(unit).lower())
    times = result.get("times") or {}

    status = STATUS_OF_INVALIDITY.get(str(result["invalidity"]).strip().lower(), Status.FAILED)
    if status is not Status.OK:
        row = failure_columns(status, str(result["invalidity"]))
    elif unit_us is None or time_name.lower() not in TIME_NAMES:
        raise Unsupported(f"T4 whose objective is {time_name} in {unit or 'no stated unit'}")
    else:
        runs_us = [microseconds(run, unit_us) for run in times.get("runtimes") or []]
        row = success_columns(microseconds(time["value"], unit_us), runs_us)

    row["schedule"] = canonical(dict(result["configuration"]))
    row["measured_at"] = timestamp_ms(result.get("timestamp"))
    if unit_us is not None:
        row["compile_s"] = total_seconds([times.get("compilation", times.get("compilation_time"))], unit_us)
        row["overhead_s"] = total_seconds([times.get(key) for key in OVERHEAD_KEYS], unit_us)
    if measurements:
        row["details"] = canonical({name: entry["value"] for name, entry in measurements.items()})
    return row


def _time_name(result: dict[str, Any], measurements: dict[str, Any]) -> str:
    """Returns which measurement is the latency: the first objective, unless that is no time and another is."""
    objective = (result.get("objectives") or ["time"])[0]
    for name in (objective, *measurements):
        if name in measurements and str(name).lower() in TIME_NAMES:
            return name
    return objective
