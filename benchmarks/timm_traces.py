"""Traces the networks of timm's eager tables, for `whole_networks.py`. It needs timm, and so torchvision.

    python benchmarks/timm_traces.py TABLES TRACES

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
from tqdm import tqdm

from collectors.files import replacing
from costmodel.errors import TaskError
from costmodel.latency.operations import Call, EagerTrace, Operation, TensorSpec
from costmodel.latency.tracing import trace_eager

EAGER_TABLE = re.compile(r"benchmark-infer-amp-(?P<layout>nchw|nhwc)-pt\d+-cu\d+-(?P<gpu>[a-z0-9]+)\.csv")
GPU_NAMES = {"pro6000maxq": "rtx-pro-6000-max-q"}
PARAMETER_TOLERANCE = 0.01  # beyond it, today's timm builds another network under that name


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
    return f"{row.layout}-{row.size}-{row.batch}"


def read_traces(folder, model):
    """Returns the network's architecture, and its traces by `trace_key`. Without a file there are none."""
    path = Path(folder) / f"{model}.json.gz"
    if not path.exists():
        return "", {}
    stored = json.loads(gzip.decompress(path.read_bytes()))
    return stored["architecture"], {key: _decoded_trace(trace) for key, trace in stored["traces"].items()}


def _encoded_trace(trace):
    operations = {operation: None for operation, *_ in trace.calls}
    positions = {operation: position for position, operation in enumerate(operations)}
    calls = [(positions[call.operation], call.producers, call.host_steps) for call in trace.calls]
    return {"operations": [_encoded(operation) for operation in operations], "calls": calls}


def _encoded(value):
    if isinstance(value, TensorSpec):
        return {"tensor": value}
    return [_encoded(item) for item in value] if isinstance(value, tuple) else value


def _decoded_trace(stored):
    operations = [Operation(*_decoded(operation)) for operation in stored["operations"]]
    calls = [Call(operations[position], "", tuple(producers), steps) for position, producers, steps in stored["calls"]]
    return EagerTrace(calls, weight_bytes=0, activation_bytes=0)


def _decoded(value):
    if isinstance(value, dict):
        return TensorSpec(*_decoded(value["tensor"]))
    return tuple(map(_decoded, value)) if isinstance(value, list) else value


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
        if abs(parameters - row.parameters) > PARAMETER_TOLERANCE * parameters + 1e4 or trace_key(row) in traces:
            continue
        images = torch.empty(row.batch, 3, row.size, row.size, device="meta")
        if row.layout == "nhwc":
            network = network.to(memory_format=torch.channels_last)
            images = images.to(memory_format=torch.channels_last)
        try:
            traces[trace_key(row)] = _encoded_trace(trace_eager(network, images, autocast=torch.float16))
        except TaskError as error:
            tqdm.write(f"{model}: {error}")
    return traces


def main(tables, out):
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
    for model in tqdm(models[turns.sort_values(kind="stable").index], mininterval=10):
        path = out / f"{model}.json.gz"
        if path.exists():
            continue
        try:
            traces = trace_network(model, rows[rows["model"] == model])
        except (RuntimeError, NotImplementedError) as error:
            tqdm.write(f"{model} cannot be built on the meta device: {error}")
            continue
        text = json.dumps({"architecture": architectures[model], "traces": traces})
        with replacing(path) as partial:
            partial.write_bytes(gzip.compress(text.encode()))


if __name__ == "__main__":
    main(*sys.argv[1:])
