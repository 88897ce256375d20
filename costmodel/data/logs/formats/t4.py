"""T4, the results format that Kernel Tuner and KTT share."""

import math
from typing import Any

import pandas as pd

from collectors.measurement import Status
from costmodel.data.logs.rows import Naming, Row, Unsupported, canonical, moment_ms, outcome, scaled, seconds
from costmodel.data.schedules import recorded_schedule

# "miliseconds" is how Kernel Tuner spells it.
UNIT_US = {
    "seconds": 1e6,
    "s": 1e6,
    "milliseconds": 1e3,
    "miliseconds": 1e3,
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
INVALIDITY_OF_STATUS = {status: name for name, status in STATUS_OF_INVALIDITY.items()} | {
    Status.BUILD_TIMEOUT: "compile"
}
TIME_NAMES = ("time", "runtime", "duration", "totalduration")
OVERHEADS = ("framework", "search_algorithm", "validation")


def shared_columns(header: dict[str, Any], naming: Naming, file_stem: str) -> Row:
    """T4 has no field for the task, so unless we wrote the file, its name stands for one."""
    metadata = header.get("metadata", {})
    task = naming.task or metadata.get("task") or file_stem
    return {**naming.device_columns(metadata.get("device")), "task": task, "sizes": "{}", "family": "t4"}


def row(result: dict[str, Any], header: dict[str, Any]) -> Row:
    measurements = {entry["name"]: entry for entry in result.get("measurements", [])}
    objective = measurements.pop((result.get("objectives") or ["time"])[0], {})
    unit = objective.get("unit") or header.get("metadata", {}).get("timeunit")
    status, times = STATUS_OF_INVALIDITY.get(result["invalidity"], Status.FAILED), result.get("times", {})
    unit_us = UNIT_US.get(str(unit).lower(), math.nan)
    if status is not Status.OK:
        columns = outcome(status, math.nan, (), result["invalidity"])
    elif math.isnan(unit_us) or objective.get("name", "time").lower() not in TIME_NAMES:
        raise Unsupported(f"T4 whose objective is {objective.get('name')} in {unit or 'no stated unit'}")
    else:
        columns = outcome(
            status, scaled(objective["value"], unit_us), [scaled(time, unit_us) for time in times.get("runtimes", [])]
        )
    costs = {
        "compile_s": seconds([times.get("compilation", times.get("compilation_time"))], unit_us / 1e6),
        "overhead_s": seconds([times.get(name) for name in OVERHEADS], unit_us / 1e6),
    }
    return (
        columns
        | ({} if math.isnan(unit_us) else costs)
        | {
            "schedule": canonical(dict(result["configuration"])),
            "measured_at": moment_ms(result.get("timestamp")),
            "details": canonical({name: entry["value"] for name, entry in measurements.items()})
            if measurements
            else None,
        }
    )


def to_document(records: pd.DataFrame) -> dict[str, Any]:
    """The records of one task on one device."""
    first, several_families = records.iloc[0], records["family"].nunique() > 1
    results = []
    for record in records.itertuples():
        ok, times = record.status == Status.OK, {"runtimes": [float(time) / 1e3 for time in record.runs_us]}
        if pd.notna(record.compile_s):
            times["compilation_time"] = 1e3 * record.compile_s
        family = {"family": record.family} if several_families else {}
        results.append(
            {
                **({"timestamp": str(record.measured_at)} if pd.notna(record.measured_at) else {}),
                "configuration": {**family, **recorded_schedule(record.family, record.schedule)},
                "times": times,
                "invalidity": INVALIDITY_OF_STATUS.get(record.status, "runtime"),
                "correctness": int(ok),
                "measurements": [
                    {"name": "time", "value": record.latency_us / 1e3 if ok else record.status, "unit": "ms"}
                ],
                "objectives": ["time"],
            }
        )
    # Named apart from our own task, whose records have a family and a version that T4 cannot hold.
    metadata = {"timeunit": "milliseconds", "device": first["device"], "task": f"{first['task']} {first['dtype']}"}
    return {"schema_version": "1.0.0", "metadata": metadata, "results": results}
