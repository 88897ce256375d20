"""The predicted latency of our own kernels, as the torch.compile backend would run them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from collectors.device import Device
from costmodel.backends.registry import backend_of
from costmodel.graphs import passes
from costmodel.graphs.compiling import kernel_tasks
from costmodel.graphs.graph import KernelNode, LibraryNode, Node
from costmodel.graphs.modules import module_graph
from costmodel.graphs.passes.selector import selected_passes
from costmodel.graphs.routines.registry import WRITERS
from costmodel.kernels.schedule import Schedule
from costmodel.latency.rows import Row, uncalibrated_interval
from costmodel.models.interface import CostModel, require_latencies
from costmodel.models.novelty import knows_device
from costmodel.models.registry import ModelLike
from costmodel.programs import catalog
from costmodel.search.ranking import ANALYTIC, choose_predictor, rank_quickly
from costmodel.tasks.operators import Operator

EVICTING_BYTES = 16 << 20  # a network that touches so much has pushed the interpreter out of the caches
GATHERS = ("embedding", "index", "gather")
# What bounds a plan, by its longest operation. Any other reads or writes memory.
OPERATION_BOUNDS = {"multiply": "compute", "compute": "compute", "stream": "cache", "reread": "cache"}
MIN_BOUNDING_SHARE = 1 / 3  # of a plan's time; below it, most of that is the kernel's start


class Estimate(NamedTuple):
    source: str
    predicted_us: float
    low_us: float
    high_us: float
    bound: str
    kernel_us: float

    def after(self, call_us: float) -> "Estimate":
        """With the host's time around the call."""
        bound = "host" if call_us > self.predicted_us else self.bound
        times_us = {name: getattr(self, name) + call_us for name in ("predicted_us", "low_us", "high_us")}
        return self._replace(bound=bound, **times_us)


def module_table(
    module: torch.nn.Module,
    inputs: Any,
    keywords: Mapping[str, Any] | None,
    device: Device,
    model: ModelLike | None,
    dtype: str | None,
) -> pd.DataFrame:
    """A row for each node that the default passes leave."""
    graph = module_graph(module, inputs, keywords)
    passes.apply(graph, selected_passes(graph))
    found = kernel_tasks(graph, dtype or catalog.default_dtype(device))
    tasks = {node: catalog.on_device(task, device) for node, (task, _) in found.items()}
    estimates = {task: task_estimate(task, device, model) for task in set(tasks.values())}
    touched_bytes = sum(sum(task.tensor_bytes) for task in tasks.values())
    call_us = {
        source: float(np.interp(touched_bytes, (0, EVICTING_BYTES), us))
        for source, us in backend_of(device).host_costs.call_us.items()
    }
    rows = []
    for node in graph.nodes:
        if graph.folded.issuperset(node.writes):
            continue
        if isinstance(node, KernelNode):
            task_name = tasks[node].name
            estimate = estimates[tasks[node]].after(call_us["model"])
        else:
            task_name = None
            is_routine = device.kind == "cpu" and node.label in WRITERS
            estimate = library_estimate(node, device).after(call_us["model" if is_routine else "roofline"])
        rows.append(Row(node.label, task_name, *estimate, module=node.module, shapes=node_shapes(node)))
    if "overhead" in call_us:
        us = call_us["overhead"]
        rows.append(Row("torch.compile's checks", None, "overhead", us, *uncalibrated_interval(us), "host", 0, "", ""))
    return pd.DataFrame(rows, columns=Row._fields)


def task_table(task: Operator, device: Device, model: ModelLike | None) -> pd.DataFrame:
    """One row, for the task's predicted best schedule."""
    estimate = task_estimate(catalog.on_device(task, device), device, model)
    return pd.DataFrame([Row(task.name.partition("-")[0], task.name, *estimate, module="", shapes="")])


def task_estimate(
    task: Operator, device: Device, model: ModelLike | None, schedules: Sequence[Schedule] | None = None
) -> Estimate:
    """For the best of the schedules, by default of all."""
    ranking = rank_quickly(task, device, model, schedules)
    best = ranking.schedules[0]
    predicted_us = float(ranking.predicted_us[0])
    answering = require_latencies(choose_predictor(task, device, model, ranking.schedules).load())
    source = _source(answering, device)
    low_us, high_us = answering.interval([best], ranking.predicted_us[:1])[:, 0]
    if source != "model" or np.isnan(low_us):
        low_us, high_us = uncalibrated_interval(predicted_us)
    return Estimate(source, predicted_us, low_us, high_us, _bound(task, best, device), predicted_us)


def _source(model: CostModel, device: Device) -> str:
    if model.kind == ANALYTIC:
        return "analytic"
    is_new_device = model.provenance.devices and not knows_device(model.provenance, device)
    return "extrapolated" if is_new_device else "model"


def _bound(task: Operator, schedule: Schedule, device: Device) -> str:
    ((_, _, plan),) = catalog.plans(task, [schedule], device)
    longest = max(plan.operations, key=lambda operation: np.max(operation.time_us))
    if np.max(longest.time_us) < MIN_BOUNDING_SHARE * np.max(plan.time_us):
        return "launch"
    return OPERATION_BOUNDS.get(longest.name, "memory")


def library_estimate(node: LibraryNode, device: Device) -> Estimate:
    costs = backend_of(device).host_costs
    written_bytes = sum(buffer.size_bytes for buffer in node.writes)
    read_bytes = sum(math.prod(view.shape) * view.buffer.dtype.itemsize for view in node.views)
    if node.label in GATHERS:
        read_bytes = min(read_bytes, written_bytes)
    memory_cycles = (read_bytes + written_bytes) / costs.library_bytes_per_cycle
    compute_cycles = node.flops / costs.library_flops_per_cycle
    us = max(memory_cycles, compute_cycles) / (device.units * device.clock_mhz)
    bound = "compute" if compute_cycles > memory_cycles else "memory"
    return Estimate("roofline", us, *uncalibrated_interval(us), bound, us)


def node_shapes(node: Node) -> str:
    sides = [" ".join(f"[{','.join(map(str, buffer.shape))}]" for buffer in side) for side in (node.reads, node.writes)]
    return " -> ".join(sides)
