"""Kernel Tuner's cache files, whose times are in milliseconds."""

import math
from typing import Any

from collectors.measurement import Status
from costmodel.data.logs.rows import Naming, Row, canonical, moment_ms, outcome, scaled, seconds, sizes_json

STATUS_OF_FAILURE = {"CompilationFailedConfig": Status.COMPILE_ERROR, "RuntimeFailedConfig": Status.RUN_ERROR}
OVERHEADS = ("verification_time", "benchmark_time", "strategy_time", "framework_time")
TAKEN = {"time", "times", "compile_time", "timestamp", *OVERHEADS}


def shared_columns(header: dict[str, Any], naming: Naming) -> Row:
    size = header.get("problem_size")
    sizes = size if isinstance(size, list) else [] if size is None else [size]
    return {
        **naming.device_columns(header.get("device_name")),
        "task": naming.task or "-".join(filter(None, [header["kernel_name"], "x".join(map(str, sizes))])),
        "sizes": sizes_json(sizes),
        "family": "kernel_tuner",
    }


def row(result: dict[str, Any], header: dict[str, Any]) -> Row:
    # Entries mix parameters with metrics, and only the header tells them apart.
    knobs = {name: result[name] for name in header["tune_params_keys"]}
    # A failure is written in the objective's place, which need not be the time's.
    objectives = result.get("time"), result.get(header.get("objective", "time"))
    failure = next((value for value in objectives if isinstance(value, str) and value[:1].isalpha()), None)
    if failure is None:
        columns = outcome(
            Status.OK, scaled(result.get("time"), 1e3), [scaled(time, 1e3) for time in result.get("times", [])]
        )
    else:
        columns = outcome(STATUS_OF_FAILURE.get(failure, Status.FAILED), math.nan, (), failure)
    metrics = {name: value for name, value in result.items() if name not in knobs and name not in TAKEN}
    return columns | {
        "schedule": canonical(knobs),
        "compile_s": seconds([result.get("compile_time")], 1e-3),
        "overhead_s": seconds([result.get(name) for name in OVERHEADS], 1e-3),
        "measured_at": moment_ms(result.get("timestamp")),
        "details": canonical(metrics) if metrics else None,
    }
