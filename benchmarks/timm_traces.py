"""Traces the networks of timm's eager tables, for `whole_networks.py`. It needs timm, and so torchvision.

    python benchmarks/timm_traces.py TABLES TRACES [COUNT]

TABLES is the folder of the CSV files. TRACES gets a file for each network, and a second run adds those that it lacks.
"""

import gc
import gzip
import json
import re
import sys
import warnings
from pathlib import Path

import pandas as pd
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from collectors.files import replacing
from costmodel.cli.display import progress_bars
from costmodel.errors import TaskError
from costmodel.latency.operations import Call, EagerTrace, Operation, TensorSpec
from costmodel.latency.tracing import trace_eager

EAGER_TABLE = re.compile(r"benchmark-infer-amp-(?P<layout>nchw|nhwc)-pt\d+-cu\d+-(?P<gpu>[a-z0-9]+)\.csv")
GPU_NAMES = {"pro6000maxq": "rtx-pro-6000-max-q"}
PARAMETER_TOLERANCE = 0.01  # beyond it, today's timm builds another network under that name
# One trace serves every batch size: no layer's own size is a multiple of this prime, so those that are get scaled.
TRACED_BATCH = 1021


def read_tables(folder):
    """A row for each timing of an eager network: model, gpu, layout, size, batch, parameters and measured_us."""
    tables = []
    for path in sorted(Path(folder).rglob("*.csv")):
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
        sys.exit(f"{folder} has none of timm's tables, such as benchmark-infer-amp-nchw-pt240-cu124-rtx3090.csv")
    return pd.concat(tables, ignore_index=True)


def trace_key(row):
    return f"{row.layout}-{row.size}"


def traced_rows(tables, traces):
    """Yields each row of the tables that has a trace, with its network's architecture and the trace at its batch."""
    for model, rows in read_tables(tables).groupby("model"):
        path = Path(traces) / f"{model}.json.gz"
        if not path.exists():
            continue
        stored = json.loads(gzip.decompress(path.read_bytes()))
        for row in rows.itertuples():
            if trace_key(row) in stored["traces"] and _is_same_network(stored["parameters"], row):
                yield row, stored["architecture"], _decoded_trace(stored["traces"][trace_key(row)], row.batch)


def _is_same_network(parameters, row):
    return abs(parameters - row.parameters) <= PARAMETER_TOLERANCE * parameters + 1e4  # the tables round to 1e4


def _encoded_trace(trace):
    operations = {operation: None for operation, *_ in trace.calls}
    positions = {operation: position for position, operation in enumerate(operations)}
    calls = [(positions[call.operation], call.producers, call.host_steps) for call in trace.calls]
    return {"operations": [_encoded(operation) for operation in operations], "calls": calls}


def _encoded(value):
    if isinstance(value, TensorSpec):
        return {"tensor": value}
    return [_encoded(item) for item in value] if isinstance(value, tuple) else value


def _decoded_trace(stored, batch):
    operations = [Operation(*_decoded(operation, batch)) for operation in stored["operations"]]
    calls = [Call(operations[position], "", tuple(producers), steps) for position, producers, steps in stored["calls"]]
    return EagerTrace(calls, weight_bytes=0, activation_bytes=0)


def _decoded(value, batch):
    if isinstance(value, dict):
        shape, strides, dtype, item_bytes = value["tensor"]
        return TensorSpec(_scaled(shape, batch), _scaled(strides, batch), dtype, item_bytes)
    return tuple(_decoded(item, batch) for item in value) if isinstance(value, list) else value


def _scaled(sizes, batch):
    return tuple(size if size % TRACED_BATCH else size // TRACED_BATCH * batch for size in sizes)


class SkipInitialisers(TorchDispatchMode):
    """On the meta device they change nothing, yet they take most of the time of building a network."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator._schema.name.endswith("_") and torch.Tag.inplace_view not in operator.tags and args[0].is_meta:
            return args[0]
        return operator(*args, **(kwargs or {}))


def trace_network(model, rows):
    import timm

    with torch.device("meta"), SkipInitialisers():
        network = timm.create_model(model)
    parameters = sum(parameter.numel() for parameter in network.parameters())
    traces = {}
    for row in rows.sort_values("layout").itertuples():
        if not _is_same_network(parameters, row) or trace_key(row) in traces:
            continue
        images = torch.empty(TRACED_BATCH, 3, row.size, row.size, device="meta")
        if row.layout == "nhwc":
            network = network.to(memory_format=torch.channels_last)
            images = images.to(memory_format=torch.channels_last)
        try:
            traces[trace_key(row)] = _encoded_trace(trace_eager(network, images, autocast=torch.float16))
        except TaskError as error:
            print(f"{model}: {error}")
    return {"parameters": parameters, "traces": traces}


def main(tables, out, count=sys.maxsize):
    import timm

    warnings.simplefilter("ignore")
    gc.freeze()
    out = Path(out)
    out.mkdir(parents=True, exist_ok=True)
    rows = read_tables(tables)
    # A network's architecture is the file of timm that defines it.
    architectures = {model: module for module in timm.list_modules() for model in timm.list_models(module=module)}
    models = pd.Series([model for model in rows["model"].unique() if model in architectures]).sample(
        frac=1, random_state=0
    )
    # The architectures take turns, so that a run which is stopped has covered them all.
    turns = models.groupby(models.map(architectures)).cumcount()
    chosen = models[turns.sort_values(kind="stable").index][: int(count)]
    with progress_bars() as progress:
        for done, model in enumerate(chosen):
            progress("Networks", done, len(chosen))
            path = out / f"{model}.json.gz"
            if path.exists():
                continue
            try:
                traced = trace_network(model, rows[rows["model"] == model])
            except (RuntimeError, NotImplementedError) as error:
                print(f"{model} cannot be built on the meta device: {error}")
                continue
            with replacing(path) as partial:
                partial.write_bytes(
                    gzip.compress(json.dumps({"architecture": architectures[model], **traced}).encode())
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
