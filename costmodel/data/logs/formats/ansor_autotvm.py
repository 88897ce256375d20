"""The logs of TVM's Ansor (which TenSet uses too) and AutoTVM. One file may hold records of both."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from collectors.measurement import Status
from costmodel.data.logs.formats.interface import ImportContext
from costmodel.data.logs.formats.tvm import TaskColumns, timed_columns
from costmodel.data.logs.json_lines import line_rows, opening_lines, parse_line
from costmodel.data.logs.log_file import LogFile
from costmodel.data.logs.rows import US_PER_S, Row, Unsupported, canonical, failure_columns, timestamp_ms, total_seconds

ANSOR_VERSIONS = ("v0.2", "v0.3", "v0.4", "v0.5", "v0.6")
AUTOTVM_VERSION = 0.2
# By TVM's MeasureErrorNo, in which 0 is a success.
STATUS_OF_ERROR = {
    1: Status.COMPILE_ERROR,
    2: Status.COMPILE_ERROR,
    3: Status.COMPILE_ERROR,
    4: Status.RUN_ERROR,
    5: Status.WRONG_RESULT,
    6: Status.BUILD_TIMEOUT,
    7: Status.RUN_TIMEOUT,
}


class AnsorAutoTvmFormat:
    description = "Ansor, TenSet or AutoTVM log"

    def __init__(self, context: ImportContext) -> None:
        self._context = context

    def recognises(self, file: LogFile) -> bool:
        return any(_is_record(parse_line(line)) for line in opening_lines(file))

    def rows(self, file: LogFile) -> Iterator[Row]:
        tasks = TaskColumns(file, self._context.devices)
        return line_rows(file, partial(_row, tasks), self._context.report)


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and ({"i", "r"} <= value.keys() or {"input", "result"} <= value.keys())


def _row(tasks: TaskColumns, line: bytes) -> Row:
    record = parse_line(line)
    if not _is_record(record):
        raise ValueError("the line holds no record")
    if "input" in record:
        return _autotvm_row(tasks, record)
    if len(record["i"]) != 2:  # AutoTVM's first format used Ansor's keys
        raise Unsupported(f"AutoTVM {record.get('v')}")
    return _ansor_row(tasks, record)


def _ansor_row(tasks: TaskColumns, record: dict[str, Any]) -> Row:
    if record.get("v") not in ANSOR_VERSIONS:
        raise Unsupported(f"Ansor {record.get('v')}")
    task, state = record["i"]
    key, target = task[:2]
    _stages, steps = state
    return {**_result_columns(record["r"]), "schedule": canonical(list(steps)), **tasks.of("ansor", key, target)}


def _autotvm_row(tasks: TaskColumns, record: dict[str, Any]) -> Row:
    if record.get("version") != AUTOTVM_VERSION:
        raise Unsupported(f"AutoTVM {record.get('version')}")
    target, template, arguments, keywords = record["input"]
    key = [template, *arguments]
    if keywords:
        key.append(dict(keywords))
    knobs = {name: value for name, _, value in record["config"]["entity"]}
    return {
        **_result_columns(record["result"]),
        "schedule": canonical(knobs),
        **tasks.of("autotvm", canonical(key), target),
    }


def _result_columns(result: list[Any]) -> Row:
    costs_s, error, total_s, timestamp = result[:4]
    error = int(error)
    if error == 0:
        columns = timed_columns(costs_s)
    else:
        columns = failure_columns(STATUS_OF_ERROR.get(error, Status.FAILED), f"TVM error {error}")
    columns["overhead_s"] = total_seconds([total_s], US_PER_S)
    columns["measured_at"] = timestamp_ms(timestamp)
    return columns
