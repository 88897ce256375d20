"""timm's tables of eager networks, and the files that hold those networks' traces.

The tables are `results/benchmark-infer-amp-*.csv` of huggingface/pytorch-image-models (Apache-2.0).
"""

import gzip
import json
import re
from pathlib import Path
from typing import Any

import pandas as pd

from collectors.errors import DatasetError
from collectors.files import replacing
from collectors.progress import Progress, silent
from costmodel.devices.catalog import find_gpu
from costmodel.latency.operations import Call, EagerTrace, Operation, TensorSpec
from costmodel.latency.timed.networks import Timing

CREDIT = "the inference benchmarks of timm, huggingface/pytorch-image-models (Apache-2.0, Ross Wightman)"
EAGER_TABLE = re.compile(r"benchmark-infer-amp-(?P<layout>nchw|nhwc)-pt\d+-cu\d+-(?P<gpu>[a-z0-9]+)\.csv")
GPU_NAMES = {"pro6000maxq": "rtx-pro-6000-max-q"}
TRACE_SUFFIX = ".json.gz"
PARAMETER_TOLERANCE = 0.01  # beyond it, today's timm builds another network under that name
PARAMETER_ROUNDING = 1e4  # of the tables
# One trace serves every batch size: no layer's own size is a multiple of this prime, so those that are get scaled.
TRACED_BATCH = 1021


def read_tables(folder: Path) -> pd.DataFrame:
    """A row for each timing of an eager network: model, gpu, layout, size, batch, parameters and measured_us."""
    tables = []
    for path in sorted(folder.rglob("*.csv")):
        if match := EAGER_TABLE.fullmatch(path.name):
            table = pd.read_csv(path)
            columns = {
                "model": table["model"],
                "gpu": GPU_NAMES.get(match["gpu"], match["gpu"]),
                "layout": match["layout"],
                "size": table["infer_img_size"],
                "batch": table["infer_batch_size"],
                "parameters": table["param_count"] * 1e6,
                "measured_us": table["infer_step_time"] * 1e3,
            }
            tables.append(pd.DataFrame(columns))
    if not tables:
        example = "benchmark-infer-amp-nchw-pt240-cu124-rtx3090.csv"
        raise DatasetError(f"{folder} has none of timm's tables, such as {example}")
    return pd.concat(tables, ignore_index=True).dropna()


def trace_key(row: Any) -> str:
    return f"{row.layout}-{row.size}"


def is_same_network(parameters: int, row: Any) -> bool:
    return abs(parameters - row.parameters) <= PARAMETER_TOLERANCE * parameters + PARAMETER_ROUNDING


def trace_path(folder: Path, model: str) -> Path:
    return folder / "traces" / f"{model}{TRACE_SUFFIX}"


def write_traces(path: Path, architecture: str, parameters: int, traces: dict[str, EagerTrace]) -> None:
    """`traces` are at `TRACED_BATCH`, by their `trace_key`."""
    encoded = {key: _encoded_trace(trace) for key, trace in traces.items()}
    stored = {"architecture": architecture, "parameters": parameters, "traces": encoded}
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as partial:
        partial.write_bytes(gzip.compress(json.dumps(stored).encode()))


def timm_timings(folder: Path, progress: Progress = silent) -> list[Timing]:
    """The rows of the folder's tables that have a trace."""
    models = [
        (model, rows) for model, rows in read_tables(folder).groupby("model") if trace_path(folder, model).exists()
    ]
    timings = []
    for done, (model, rows) in enumerate(models, 1):
        stored = json.loads(gzip.decompress(trace_path(folder, model).read_bytes()))
        for row in rows.itertuples():
            if trace_key(row) in stored["traces"] and is_same_network(stored["parameters"], row):
                trace = _decoded_trace(stored["traces"][trace_key(row)], int(row.batch))
                name = f"{model}-{trace_key(row)}"
                timings.append(Timing.of(name, stored["architecture"], find_gpu(row.gpu), row.measured_us, trace))
        progress("Networks", done, len(models))
    if not timings:
        raise DatasetError(f"{folder} has no traces of timm's networks; benchmarks/timm_traces.py makes them")
    return timings


def _encoded_trace(trace: EagerTrace) -> dict[str, Any]:
    operations = dict.fromkeys(call.operation for call in trace.calls)
    positions = {operation: position for position, operation in enumerate(operations)}
    calls = [(positions[call.operation], call.producers, call.host_steps) for call in trace.calls]
    return {"operations": [_encoded(operation) for operation in operations], "calls": calls}


def _encoded(value: Any) -> Any:
    if isinstance(value, TensorSpec):
        return {"tensor": value}
    return [_encoded(item) for item in value] if isinstance(value, tuple) else value


def _decoded_trace(stored: dict[str, Any], batch: int) -> EagerTrace:
    operations = [Operation(*_decoded(operation, batch)) for operation in stored["operations"]]
    calls = [Call(operations[position], "", tuple(producers), steps) for position, producers, steps in stored["calls"]]
    return EagerTrace(calls, weight_bytes=0, activation_bytes=0)


def _decoded(value: Any, batch: int) -> Any:
    if isinstance(value, dict):
        shape, strides, dtype, item_bytes = value["tensor"]
        return TensorSpec(_scaled(shape, batch), _scaled(strides, batch), dtype, item_bytes)
    if isinstance(value, list):
        return tuple([_decoded(item, batch) for item in value])
    return _scaled([value], batch)[0] if type(value) is int else value  # such as a group for each image


def _scaled(sizes: list[int], batch: int) -> tuple[int, ...]:
    return tuple([size if size % TRACED_BATCH else size // TRACED_BATCH * batch for size in sizes])
