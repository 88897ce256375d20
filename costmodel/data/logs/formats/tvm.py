"""TVM's logs, a JSON value to a line: Ansor (and TenSet), AutoTVM and MetaSchedule."""

import hashlib
import json
import math
import re
from typing import Any

from collectors.measurement import Status
from costmodel.data.logs.rows import (
    Naming,
    Row,
    Unsupported,
    canonical,
    moment_ms,
    outcome,
    scaled,
    seconds,
    sizes_json,
)

ANSOR_VERSIONS = {f"v0.{minor}" for minor in range(2, 7)}
AUTOTVM_VERSION = 0.2
META_SCHEDULE_FAILURE_S = 1e10
# By MeasureErrorNo, which Ansor and AutoTVM share.
STATUS_OF_ERROR = {
    0: Status.OK,
    1: Status.COMPILE_ERROR,
    2: Status.COMPILE_ERROR,
    3: Status.COMPILE_ERROR,
    4: Status.RUN_ERROR,
    5: Status.WRONG_RESULT,
    6: Status.BUILD_TIMEOUT,
    7: Status.RUN_TIMEOUT,
}


def is_record(value: Any) -> bool:
    if isinstance(value, dict):
        return {"i", "r"} <= value.keys() or {"input", "result"} <= value.keys()
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], int) and isinstance(value[1], list)


def is_workload(value: Any) -> bool:
    """A line of a MetaSchedule workload file: a hash, and a module that we have no need to decode."""
    return isinstance(value, list) and len(value) == 2 and all(isinstance(part, str) for part in value)


class TvmReader:
    """Reads the records of one file."""

    def __init__(self, naming: Naming, database: str) -> None:
        self._naming, self._database = naming, database
        self._tasks: dict[tuple[str, str], Row] = {}

    def row(self, record: Any) -> Row:
        if isinstance(record, list):
            return self._meta_schedule(*record)
        if "input" in record:
            return self._autotvm(record)
        if len(record["i"]) != 2:  # AutoTVM's first format used Ansor's keys
            raise Unsupported(f"AutoTVM {record.get('v')}")
        return self._ansor(record)

    def _ansor(self, record: dict[str, Any]) -> Row:
        if record.get("v") not in ANSOR_VERSIONS:
            raise Unsupported(f"Ansor {record.get('v')}")
        (key, target, *_), (_, steps) = record["i"]
        return {**self._task("ansor", key, target), **_result(*record["r"][:4]), "schedule": canonical(list(steps))}

    def _autotvm(self, record: dict[str, Any]) -> Row:
        if record.get("version") != AUTOTVM_VERSION:
            raise Unsupported(f"AutoTVM {record.get('version')}")
        target, template, arguments, _ = record["input"]
        knobs = {name: value for name, _, value in record["config"]["entity"]}
        task = self._task("autotvm", canonical([template, *arguments]), target)
        return task | {"schedule": canonical(knobs)} | _result(*record["result"][:4])

    def _meta_schedule(self, workload: int, record: list[Any]) -> Row:
        (instructions, decisions), costs_s, target, arguments = record
        # Shapes alone do not tell operators apart. The number does, but only within its database.
        key = canonical([f"{self._database}-{workload}", *(arguments or [])])
        options = [target["kind"], f"-keys={','.join(target.get('keys', []))}"]
        options += [f"-{name}={target[name]}" for name in ("arch", "mcpu") if name in target]
        failed = not costs_s or min(costs_s) >= META_SCHEDULE_FAILURE_S
        result = outcome(Status.FAILED, math.nan, ()) if failed else _result(costs_s, 0, None, None)
        return (
            self._task("metaschedule", key, " ".join(options))
            | {"schedule": canonical([instructions, decisions])}
            | result
        )

    def _task(self, family: str, key: str, target: str) -> Row:
        if (key, target) not in self._tasks:
            kind, arch = target.split()[0], re.search(r"-(?:arch|mcpu)=(\S+)", target)
            gpu = "gpu" in target or kind in ("cuda", "rocm", "opencl", "metal", "vulkan")
            self._tasks[key, target] = {
                **self._naming.device_columns(None, f"{kind} {arch[1] if arch else ''}", gpu=gpu),
                "task": key,
                "sizes": sizes_json(json.loads(key) if key.startswith("[") else None),
                "family": family,
                "details": canonical({"target": target}),
            }
        return self._tasks[key, target]


def database_name(first_record: bytes) -> str:
    """A MetaSchedule database only grows, so its first record names it wherever it is copied."""
    return hashlib.sha256(first_record.strip()).hexdigest()[:8]


def _result(costs_s: list[float], error: int, total_s: float | None, stamp: float | None) -> Row:
    error = int(error)
    runs_us = [scaled(cost, 1e6) for cost in costs_s] if error == 0 else []
    mean_us = sum(runs_us) / len(runs_us) if runs_us else math.nan
    result = outcome(STATUS_OF_ERROR.get(error, Status.FAILED), mean_us, runs_us, f"TVM error {error}")
    result["overhead_s"], result["measured_at"] = seconds([total_s], 1), moment_ms(stamp)
    return result
