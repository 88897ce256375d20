"""Traces the networks of timm's eager tables, for the graph model and its boards. It needs timm, and so torchvision.

    python benchmarks/timm_traces.py TABLES [COUNT]

TABLES is the folder of the CSV files. `traces` in it gets a file for each network, and a second run adds those that it
lacks.
"""

import gc
import sys
import warnings
from pathlib import Path

import pandas as pd
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from costmodel.cli.display import progress_bars
from costmodel.errors import TaskError
from costmodel.latency.timed.timm_tables import (
    TRACED_BATCH,
    is_same_network,
    read_tables,
    trace_key,
    trace_path,
    write_traces,
)
from costmodel.latency.tracing import trace_eager

YOUNG_OBJECTS = 200_000  # between collections; at the default, the collector keeps walking the cached operations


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
        if not is_same_network(parameters, row) or trace_key(row) in traces:
            continue
        images = torch.empty(TRACED_BATCH, 3, row.size, row.size, device="meta")
        if row.layout == "nhwc":
            network = network.to(memory_format=torch.channels_last)
            images = images.to(memory_format=torch.channels_last)
        try:
            traces[trace_key(row)] = trace_eager(network, images, autocast=torch.float16)
        except TaskError as error:
            print(f"{model}: {error}")
    return parameters, traces


def main(tables, count=sys.maxsize):
    import timm

    warnings.simplefilter("ignore")
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
    rows = read_tables(Path(tables))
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
            path = trace_path(Path(tables), model)
            if path.exists():
                continue
            try:
                parameters, traces = trace_network(model, rows[rows["model"] == model])
            except (RuntimeError, NotImplementedError) as error:
                print(f"{model} cannot be built on the meta device: {error}")
                continue
            write_traces(path, architectures[model], parameters, traces)


if __name__ == "__main__":
    main(*sys.argv[1:])
