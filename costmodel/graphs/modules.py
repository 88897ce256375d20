"""Any `nn.Module`'s tasks, and its predicted latency, through torch.export."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils._pytree import tree_leaves

from collectors.device import Device
from costmodel.graphs import passes
from costmodel.graphs.compiling import kernel_tasks, translated
from costmodel.graphs.graph import Graph, KernelNode, LibraryNode, Node
from costmodel.graphs.operator_names import operator_name
from costmodel.graphs.passes.selector import selected_passes
from costmodel.graphs.tracing import Trace, trace
from costmodel.models.registry import ModelLike, known_device
from costmodel.programs import catalog
from costmodel.search.ranking import rank_quickly
from costmodel.tasks import names
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Operator

# For what stays with PyTorch, by kind of device: a unit's bytes and FLOPs in a cycle.
LIBRARY_RATES = {"cpu": (4.0, 20.0), "cuda": (8.0, 1500.0)}
# Microseconds around each kind of row, with the interpreter in cache and after a network has pushed it out. The CPU's
# were profiled on the selector's training networks. A GPU works meanwhile.
CALL_US = {
    "cpu": {"overhead": (40, 1100), "model": (4, 14), "roofline": (15, 120)},
    "cuda": {"model": (0, 0), "roofline": (4, 4)},
}
EVICTING_BYTES = 16 << 20


def extract_tasks(
    module: torch.nn.Module, inputs: Any, keywords: Mapping[str, Any] | None = None, *, fused: bool = False
) -> Counter[Operator]:
    """The module's tasks for these example inputs, and how often each runs. Their dtype is left to the device.

    They are its layers, such as `linear-…` and `conv2d-…`; or if `fused`, the kernels that the backend would run.
    """
    graph = module_graph(module, inputs, keywords)
    if fused:
        passes.apply(graph, selected_passes(graph))
    else:
        passes.apply(graph, ["propagate_layouts"])
    tasks, counts = kernel_tasks(graph), Counter[Operator]()
    for node in graph.nodes:
        origin = node.origins[0] if isinstance(node, KernelNode) else node
        if not fused and (name := operator_name(origin)):
            counts[names.task(name)] += 1
        elif isinstance(node, KernelNode) and (fused or node.kinds[0] not in ("elementwise", "batch_norm")):
            counts[tasks[node][0].with_dtype(None)] += 1
    return counts


def predict_latency(
    module: torch.nn.Module,
    inputs: Any,
    keywords: Mapping[str, Any] | None = None,
    *,
    device: str = "auto",
    model: ModelLike | None = None,
    dtype: Any = None,
) -> pd.DataFrame:
    """A row for each kernel that the backend would run on that device, with its `predicted_us`. Nothing is measured."""
    described, graph = known_device(device, model), module_graph(module, inputs, keywords)
    passes.apply(graph, selected_passes(graph))
    wanted = names.dtype_name(dtype) or catalog.default_dtype(described)
    tasks = {node: catalog.on_device(task, described) for node, (task, _) in kernel_tasks(graph, wanted).items()}
    times_us = {task: rank_quickly(task, described, model).predicted_us[0] for task in set(tasks.values())}
    touched = sum(sum(task.tensor_bytes) for task in tasks.values())
    call_us = {source: np.interp(touched, (0, EVICTING_BYTES), us) for source, us in CALL_US[described.kind].items()}
    rows = [
        (node.label, tasks[node].name, "model", times_us[tasks[node]] + call_us["model"])
        if isinstance(node, KernelNode)
        else (node.label, None, "roofline", _library_us(node, described) + call_us["roofline"])
        for node in graph.nodes
        if not graph.folded.issuperset(node.writes)
    ]
    if "overhead" in call_us:
        rows.append(("torch.compile's checks", None, "overhead", call_us["overhead"]))
    return pd.DataFrame(rows, columns=["layer", "task", "source", "predicted_us"])


def module_graph(module: torch.nn.Module, inputs: Any, keywords: Mapping[str, Any] | None) -> Graph:
    traced, _ = module_trace(module, inputs, keywords)
    places = [buffer.device for node in traced.graph.nodes for buffer in node.writes]
    return translated(traced, Counter(places).most_common(1)[0][0] if places else torch.device("cpu"), "cuda")


def module_trace(
    module: torch.nn.Module, inputs: Any, keywords: Mapping[str, Any] | None = None
) -> tuple[Trace, Sequence[Any]]:
    """Of inference, whichever mode the module is in; and the arguments that the graph takes."""
    if not isinstance(module, torch.nn.Module):
        raise TaskError(f"an nn.Module is needed, not a {type(module).__name__}")
    given, modes = (
        inputs if isinstance(inputs, tuple) else (inputs,),
        {part: part.training for part in module.modules()},
    )
    try:
        with torch.no_grad():
            exported = torch.export.export(module.eval(), given, dict(keywords or {}))
    except Exception as error:
        raise TaskError(f"torch.export cannot export {type(module).__name__}: {str(error).strip()[:500]}") from error
    finally:
        for part, training in modes.items():
            part.training = training
    held, own = {**exported.state_dict, **exported.constants}, iter(tree_leaves((given, dict(keywords or {}))))
    specifications = exported.graph_signature.input_specs
    # Each is an alias, since tied weights would be one tensor given twice.
    arguments = [held[spec.target].detach() if spec.target else next(own) for spec in specifications]
    with torch.no_grad():
        weights = [at for at, spec in enumerate(specifications) if spec.target]
        return trace(exported.graph_module.forward, arguments, weights), arguments


def _library_us(node: Node, device: Device) -> float:
    assert isinstance(node, LibraryNode)
    bytes_per_cycle, flops_per_cycle = LIBRARY_RATES[device.kind]
    written = sum(buffer.size_bytes for buffer in node.writes)
    read = sum(math.prod(view.shape) * view.buffer.dtype.itemsize for view in node.views)
    moved = written + (min(read, written) if node.label in ("embedding", "index", "gather") else read)
    return max(moved / bytes_per_cycle, node.flops / flops_per_cycle) / (device.units * device.clock_mhz)
