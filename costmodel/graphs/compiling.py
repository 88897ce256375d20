"""From a trace to something that runs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from collectors.device import Target
from collectors.targets import find_targets
from costmodel.graphs import passes
from costmodel.graphs.choosing import Chooser
from costmodel.graphs.execution import Built, Execution
from costmodel.graphs.graph import Buffer, Graph, KernelNode, Node
from costmodel.graphs.launching import time_us
from costmodel.graphs.passes.selector import selected_passes
from costmodel.graphs.tracing import Trace
from costmodel.graphs.translation import call_key, translate
from costmodel.kernels.schedule import Schedule
from costmodel.models.registry import ModelLike
from costmodel.search.tuning import tune_network
from costmodel.tasks.expressions import dtype_name, formula_task
from costmodel.tasks.operators import Operator

DTYPES = {"cpu": (torch.float32,), "cuda": (torch.float32, torch.float16, torch.bfloat16)}
# The library's bare product must beat our fused one by this much, since it also costs the fusion and the layout.
LIBRARY_MARGIN = 0.8
SHORTEST_COMPARED_US = 20
TOLERANCE = {torch.float32: 2e-3, torch.float16: 5e-2, torch.bfloat16: 2e-1}  # of an output's largest value


@dataclass(frozen=True, kw_only=True)
class Settings:
    passes: Sequence[str] | None = None  # None lets the selector choose
    trials: int = 0  # for each task, of a full search in a worker
    model: ModelLike | None = None
    compare: bool = True


@dataclass(frozen=True)
class Compiled:
    execution: Execution
    graph: Graph
    passes: tuple[str, ...]
    slower: frozenset[str]  # the calls for which the library measured faster


def target_of(place: torch.device) -> Target:
    threads = min(torch.get_num_threads(), find_targets("cpu")[0].device.units)
    return find_targets(f"cpu:{threads}" if place.type == "cpu" else f"cuda:{place.index}")[0]


def translated(trace: Trace, place: torch.device, kind: str, library: frozenset[str] = frozenset()) -> Graph:
    return translate(trace.fresh(), lambda buffer: buffer.device == place and buffer.dtype in DTYPES[kind], library)


def kernel_tasks(graph: Graph, dtype: str | None = None) -> dict[KernelNode, tuple[Operator, list[Buffer]]]:
    """Each kernel node's task, and the buffer of each of its inputs."""
    tasks, ready = {}, graph.folded | graph.constants.keys() | set(graph.inputs.values())
    for node in graph.nodes:
        if isinstance(node, KernelNode):
            formula, inputs = graph.formula(node)
            frozen = [at for at, buffer in enumerate(inputs) if node.packed and buffer.static and buffer in ready]
            tasks[node] = formula_task(formula, dtype or dtype_name(node.output.dtype), frozen), inputs
    return tasks


def compile_trace(trace: Trace, place: torch.device, settings: Settings, target: Target | None = None) -> Compiled:
    target, slower = target or target_of(place), frozenset[str]()
    chooser, graph = Chooser(target, place, settings.model), translated(trace, place, target.device.kind)
    names = tuple(selected_passes(graph) if settings.passes is None else settings.passes)
    while True:
        tasks = kernel_tasks(passes.apply(graph, names))
        counts = Counter(task for task, _ in tasks.values())
        chosen = (
            _searched(counts, target, settings) if settings.trials and counts else chooser.choose(counts, graph.tunes)
        )
        if slower or not settings.compare or not (slower := _slower_than_library(trace, tasks, chosen, chooser, place)):
            break
        graph = translated(trace, place, target.device.kind, slower)
    programs = dict(zip(chosen, chooser.build(chosen.items()), strict=True))
    built: dict[Node, Built] = {node: Built(task, inputs, programs[task]) for node, (task, inputs) in tasks.items()}
    return Compiled(Execution(graph, built, target, place), graph, names, slower)


def require_agreement(outputs: Sequence[Any], trace: Trace) -> None:
    for at, (got, wanted) in enumerate(zip(outputs, tree_leaves(trace.result), strict=True)):
        if isinstance(wanted, torch.Tensor) and wanted.numel():
            scale = float(wanted.nan_to_num(0, 0, 0).abs().max()) if wanted.is_floating_point() else 0
            allowed = scale * TOLERANCE.get(wanted.dtype, TOLERANCE[torch.float32])
            if got.shape != wanted.shape or not torch.allclose(got, wanted, 0, allowed, equal_nan=True):
                raise ArithmeticError(f"output {at} of our kernels differs from PyTorch's by more than {allowed:.3g}")


def _searched(counts: Counter[Operator], target: Target, settings: Settings) -> dict[Operator, Schedule]:
    device = f"cpu:{target.device.units}" if target.device.kind == "cpu" else f"cuda:{target.ordinal}"
    results = tune_network(counts, settings.trials * len(counts), device=device, model=settings.model)
    return {task: result.schedule for task, result in zip(counts, results, strict=True)}


def _slower_than_library(
    trace: Trace,
    tasks: dict[KernelNode, tuple[Operator, list[Buffer]]],
    chosen: dict[Operator, Schedule],
    chooser: Chooser,
    place: torch.device,
) -> frozenset[str]:
    """Products alone are compared. One timing each settles most, and a close one is repeated."""
    slower: set[str] = set()
    for task, node in {task: node for node, (task, _) in tasks.items() if node.flops}.items():
        products = [origin for origin in node.origins if origin.flops]
        calls = [partial(origin.function, *trace.given[origin][0], **trace.given[origin][1]) for origin in products]
        timer, ours_us, library_us = chooser.timer(task, chosen[task]), float("inf"), float("inf")
        for _ in range(4):
            ours_us, library_us = min(ours_us, timer()), min(library_us, sum(time_us(call, place) for call in calls))
            if ours_us < max(SHORTEST_COMPARED_US, library_us / LIBRARY_MARGIN):
                break
        else:
            slower.update(map(call_key, products))
    return frozenset(slower)
