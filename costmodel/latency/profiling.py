"""Measures each kernel of a compiled module in place, and sets the predictions beside that."""

import statistics
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import pandas as pd
import torch

from costmodel.backends.registry import backend_of
from costmodel.graphs.built import BuiltGraph
from costmodel.graphs.graph import KernelNode, Node
from costmodel.graphs.module_calls import CompiledModule
from costmodel.graphs.modules import as_tuple, evaluating
from costmodel.graphs.observing import observing
from costmodel.graphs.options import checked_options
from costmodel.latency.compiled import library_estimate, node_shapes, task_estimate
from costmodel.models.registry import ModelLike
from costmodel.search.arguments import whole_number
from costmodel.tasks.errors import TaskError

WARM_UP_S = 0.3  # for the caches, the clocks, and the placing of threads on cores


def profile(
    module: torch.nn.Module,
    inputs: Any,
    keywords: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    calls: int = 20,
) -> pd.DataFrame:
    """Compiles a module in eval mode where its tensors are, and returns a row for each kernel that a call runs.

    A row has the path of its `module`, the `layer`, its `shapes`, and what it `runs_in`: a `kernel` of ours with its
    `task` and `schedule`, a `routine`, or `pytorch`. `measured_us` is its median time within whole calls, so with the
    caches as the network leaves them. `predicted_us` comes from the `source` that the row names.

    Args:
        inputs: The one input, or a tuple of them.
        keywords: The keyword inputs.
        options: The backend's, as torch.compile takes them.
        calls: How many calls are timed.

    Example:
        >>> layers = costmodel.profile(model, (x,), options={"freezing": True})
        >>> layers.groupby("module")[["measured_us", "predicted_us"]].sum()
    """
    whole_number("calls", calls, 1)
    backend_options = checked_options({**(options or {}), "cuda_graphs": False})
    compiled = CompiledModule(module, backend_options)
    with evaluating(module):
        call = partial(compiled, *as_tuple(inputs), **(keywords or {}))
        call()
        warm_at = time.perf_counter() + WARM_UP_S
        while time.perf_counter() < warm_at:
            call()
        entries = [graph_call.entry for graph_call in compiled.calls if graph_call.entry]
        graphs = [entry.compilation.compiled.built for entry in entries if entry.compilation and entry.report.kernels]
        if not graphs:
            causes = "; ".join(dict.fromkeys(entry.report.pytorch for entry in entries)) or "Dynamo finds no graph"
            raise TaskError(f"torch.compile leaves all of {type(module).__name__} to PyTorch ({causes})")
        stopwatch = Stopwatch(graphs)
        with observing(stopwatch.timing):
            for _ in range(calls):
                stopwatch.calls.append([])
                call()
    return _table(stopwatch, backend_options.settings.model)


class Stopwatch:
    """Times each node by the host's clock. On a GPU it waits for the node, so the time includes one launch."""

    def __init__(self, graphs: list[BuiltGraph]) -> None:
        self.graph_of = {node: built for built in graphs for node in built.graph.call_nodes}
        self.calls: list[list[tuple[Node, float]]] = []
        self._backends = {backend_of(built.target.device) for built in graphs}

    @contextmanager
    def timing(self, node: Node) -> Iterator[None]:
        start = self._now_us()
        yield
        self.calls[-1].append((node, self._now_us() - start))

    def _now_us(self) -> float:
        for backend in self._backends:
            backend.synchronize()
        return time.perf_counter() * 1e6


def _table(stopwatch: Stopwatch, model: ModelLike | None) -> pd.DataFrame:
    nodes = [node for node, _ in stopwatch.calls[0]]
    if any([node for node, _ in call] != nodes for call in stopwatch.calls):
        raise TaskError("the module runs other graphs from call to call, so its layers have no one time")
    estimate_of = cache(lambda task, device, schedule: task_estimate(task, device, model, [schedule]))
    rows = []
    for position, node in enumerate(nodes):
        built = stopwatch.graph_of[node]
        row: dict[str, Any] = {"module": node.module, "layer": node.label, "shapes": node_shapes(node)}
        if isinstance(node, KernelNode):
            programs = built.kernels[node].programs
            schedule = programs.versions[0].schedule
            estimate = estimate_of(programs.task, built.target.device, schedule)
            row |= {"runs_in": "kernel", "task": programs.task.name, "schedule": str(schedule)}
        else:
            estimate = library_estimate(node, built.target.device)
            row |= {"runs_in": "routine" if node in built.routines else "pytorch", "task": None, "schedule": None}
        row["flops"] = node.flops
        row["measured_us"] = statistics.median(call[position][1] for call in stopwatch.calls)
        rows.append(row | {"predicted_us": estimate.predicted_us, "source": estimate.source})
    return pd.DataFrame(rows)
