"""The timings of a function's variants, as rows of a dataset."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from collectors.device import Device
from collectors.measurement import Measurement
from collectors.records import ProgramId, measured_columns
from collectors.schema import SCHEMA, UNKNOWN
from collectors.shards import list_shards
from costmodel.data.reading import read
from costmodel.dispatch.variant_selector import Observations

FAMILY = "variants"
CONSTANT_COLUMNS = {"dtype": UNKNOWN, "cache": "warm", "repeat": 0, "timing": "python-call"}
READ_COLUMNS = ["device", "family", "schedule", "status", "latency_us", "details"]


def task_name(function: str, features: Sequence[float]) -> str:
    return f"{function}{json.dumps(features)}"


def record_table(
    function: str,
    features: Sequence[float],
    device: Device,
    device_features: Mapping[str, float],
    results: Mapping[str, Measurement],
) -> pa.Table:
    """A row for each variant that was measured on one input."""
    shared = {
        "task": task_name(function, features),
        "device": device.name,
        "device_spec": device.json,
        "details": json.dumps({"function": function, "input": features, "facts": device_features}),
        **CONSTANT_COLUMNS,
    }
    rows = [
        shared | measured_columns(ProgramId(FAMILY, 0, json.dumps({"variant": variant})), result)
        for variant, result in results.items()
    ]
    return pa.Table.from_pylist(rows, SCHEMA)


def read_records(folders: Iterable[Path], function: str) -> pd.DataFrame:
    """One function's rows, each with its `variant`, its `input` features and its device's `facts`."""
    stored = []
    for folder in folders:
        if os.access(folder, os.R_OK) and list_shards(folder):
            stored += read(folder, columns=READ_COLUMNS).to_dict("records")
    rows = []
    for row in stored:
        if row["family"] != FAMILY:
            continue
        details = json.loads(row["details"])
        if details["function"] == function:
            variant = json.loads(row["schedule"])["variant"]
            rows.append(row | {"variant": variant, "input": tuple(details["input"]), "facts": details["facts"]})
    return pd.DataFrame(rows, columns=[*READ_COLUMNS, "variant", "input", "facts"])


def observations(records: pd.DataFrame, variants: Sequence[str]) -> list[Observations]:
    """For each device that has timed any of these variants, their speeds on each input."""
    observed = []
    for _, rows in records.groupby("device"):
        times_us = rows.pivot_table("latency_us", index="input", columns="variant", aggfunc="median")
        times_us = times_us.reindex(columns=variants).dropna(how="all")
        if len(times_us):
            speeds = times_us.rdiv(times_us.min(axis=1), axis=0).to_numpy(float)
            observed.append(Observations(rows["facts"].iloc[-1], np.array(list(times_us.index), float), speeds))
    return observed
