"""Compiles a traced graph: runs the passes, chooses and builds its kernels, and checks the result."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from collectors.device import Target
from collectors.targets import find_targets
from costmodel.backends.registry import BACKENDS, backend_of
from costmodel.graphs import passes
from costmodel.graphs.attention_calls import use_attention_routine
from costmodel.graphs.building import VersionBuilder, built_routines, work_of
from costmodel.graphs.built import BuiltGraph, BuiltKernel, TaskVersions, Version
from costmodel.graphs.comparison import LibraryComparison
from costmodel.graphs.cpu_execution import CpuExecution
from costmodel.graphs.execution import Execution
from costmodel.graphs.graph import Buffer, Graph, KernelNode, LibraryNode
from costmodel.graphs.packed_weights import layouts_in_use, note_layouts
from costmodel.graphs.passes.selector import selected_passes
from costmodel.graphs.routines.exactness import truncated_buffers
from costmodel.graphs.routines.registry import routine_calls
from costmodel.graphs.scratch_inputs import ScratchInputs
from costmodel.graphs.tracing import Trace
from costmodel.graphs.translation import call_key, translate
from costmodel.graphs.updates import update_in_place
from costmodel.kernels.lowering.loops import loads
from costmodel.models.registry import ModelLike
from costmodel.search.arguments import whole_number
from costmodel.search.in_process import InProcessRunner
from costmodel.search.network import NetworkScheduler
from costmodel.tasks.dtypes import dtype_name
from costmodel.tasks.expressions import formula_task, resized
from costmodel.tasks.formula import Formula, has_symbols
from costmodel.tasks.operators import Operator
from costmodel.tasks.symbols import Point

DTYPES = {kind: tuple(getattr(torch, name) for name in backend.dtypes) for kind, backend in BACKENDS.items()}
TOLERANCE = {torch.float32: 2e-3, torch.float16: 5e-2, torch.bfloat16: 2e-1}  # of an output's largest value


@dataclass(frozen=True, kw_only=True)
class CompileSettings:
    passes: Sequence[str] | None = None  # None lets the selector choose
    trials: int = 0  # for each task, of a full search in a worker
    model: ModelLike | None = None
    compare: bool = True  # whether to time our kernels against PyTorch's
    winograd: bool = True  # whether a CPU may use Winograd's method, which spreads a NaN to a whole tile of outputs

    def __post_init__(self) -> None:
        whole_number("trials", self.trials or 0)


@dataclass(frozen=True)
class CompiledGraph:
    built: BuiltGraph
    passes: tuple[str, ...]
    slower: frozenset[str]  # the calls for which the library measured faster

    @property
    def graph(self) -> Graph:
        return self.built.graph

    @cached_property
    def execution(self) -> Execution | CpuExecution:
        return CpuExecution(self.built) if self.built.target.device.kind == "cpu" else Execution(self.built)


def target_of(device: torch.device) -> Target:
    """On a CPU, it has as many threads as PyTorch uses."""
    threads = min(torch.get_num_threads(), find_targets("cpu")[0].device.units)
    return find_targets(f"cpu:{threads}" if device.type == "cpu" else f"cuda:{device.index}")[0]


def translated(trace: Trace, device: torch.device, kind: str, library: Collection[LibraryNode] = ()) -> Graph:
    """A new graph, with a kernel node for each operation that we cover. Those in `library` stay with PyTorch."""
    library_outputs = {buffer for node in library for buffer in node.writes}
    if kind == "cpu":
        library_outputs |= truncated_buffers(trace.graph)

    def covers(buffer: Buffer) -> bool:
        return buffer.device == device and buffer.dtype in DTYPES[kind] and buffer not in library_outputs

    graph = trace.fresh()
    return translate(use_attention_routine(graph) if kind == "cpu" else graph, covers)


def kernel_tasks(graph: Graph, dtype: str | None = None) -> dict[KernelNode, tuple[Operator, list[Buffer]]]:
    """Each kernel node's task, and the buffer of each of its inputs."""
    available_in_advance = graph.folded | graph.constants.keys() | set(graph.inputs.values())
    tasks = {}
    for node in graph.kernels:
        formula, inputs = graph.formula(node)
        frozen = []
        if node.packed:
            frozen = [index for index, buffer in enumerate(inputs) if buffer.static and buffer in available_in_advance]
        if graph.scope and _reads_with_symbols(formula, frozen):
            frozen = []
        task = formula_task(formula, dtype or dtype_name(node.output.dtype), frozen)
        tasks[node] = (task, inputs)
    return tasks


def _reads_with_symbols(formula: Formula, frozen: Sequence[int]) -> bool:
    """Whether the part of a frozen input that a formula uses depends on the shape, so that it cannot be packed."""
    names = {formula.inputs[position][0] for position in frozen}
    for statement in formula.statements:
        if has_symbols(*(load for load in loads(statement.value) if load.tensor in names)):
            return True
        if names.issuperset(statement.reads):
            names.add(statement.name)
    return False


class TasksListed(Exception):
    """Ends a compilation under `listing_tasks`, so that its graph runs in PyTorch."""


_listed_tasks: ContextVar[list[Operator] | None] = ContextVar("listed_tasks", default=None)


@contextmanager
def listing_tasks() -> Iterator[list[Operator]]:
    """Inside it, `compile_trace` builds nothing, and only adds each kernel's task to the list that this yields."""
    tasks: list[Operator] = []
    token = _listed_tasks.set(tasks)
    try:
        yield tasks
    finally:
        _listed_tasks.reset(token)


def compile_trace(
    trace: Trace, device: torch.device, settings: CompileSettings, target: Target | None = None
) -> CompiledGraph:
    """Runs the passes, chooses and builds each kernel, and hands back to PyTorch what measures faster there.

    Handing an operation back changes the fusions and layouts around it, so the graph is then compiled again.
    """
    target = target or target_of(device)
    builder = _version_builder(trace.graph, target, device, settings)
    # PyTorch's calls are repeated on the same weights, so here ours are too.
    comparison = LibraryComparison(trace, InProcessRunner(target, ScratchInputs(target, device).bind))
    graph = translated(trace, device, target.device.kind)
    names = tuple(selected_passes(graph) if settings.passes is None else settings.passes)
    library: set[LibraryNode] = set()
    compares = settings.compare and not graph.scope  # one shape says little about the others
    while True:
        kernels = _unbuilt_kernels(passes.apply(graph, names))
        counts = Counter(kernel.programs for kernel in kernels.values())
        if (listed := _listed_tasks.get()) is not None:
            listed += (resized(programs.task, graph.hints) for programs in counts.elements())
            raise TasksListed
        layouts = layouts_in_use(graph, kernels)
        builder.add(builder.choose(counts, graph.hints, layouts, timed=graph.tunes, searched=True), graph.hints)
        losers: set[LibraryNode] = set()
        if compares:
            for node, kernel in kernels.items():
                losers.update(comparison.faster_in_library(node, kernel.programs))
        if losers <= library:
            break
        library |= losers
        graph = translated(trace, device, target.device.kind, library)
        # Where only GEMMs are compared, each has now had its turn.
        compares = backend_of(target.device).compares_every_operator
    builder.add_other_scales(counts, layouts)
    note_layouts(graph, kernels)
    if graph.updated:
        update_in_place(graph, routine_calls(graph, target.device))
        kernels = _unbuilt_kernels(graph, counts)  # it has replaced the nodes that read an updated input
    built = BuiltGraph(
        graph=graph,
        kernels=kernels,
        routines=built_routines(graph, target.device),
        target=target,
        device=device,
        add_version=partial(_add_version, graph, target, device, settings),
    )
    return CompiledGraph(built, names, frozenset(map(call_key, library)))


def _unbuilt_kernels(graph: Graph, known: Iterable[TaskVersions] = ()) -> dict[KernelNode, BuiltKernel]:
    programs = {found.task: found for found in known}
    kernels = {}
    for node, (task, inputs) in kernel_tasks(graph).items():
        if task not in programs:
            programs[task] = TaskVersions(task, work_of(task))
        kernels[node] = BuiltKernel(programs[task], inputs)
    return kernels


def _version_builder(graph: Graph, target: Target, device: torch.device, settings: CompileSettings) -> VersionBuilder:
    weight_bytes = sum(graph.inputs[position].size_bytes for position in graph.weights.positions)
    runner = InProcessRunner(target, ScratchInputs(target, device, weight_bytes).bind)
    scheduler = NetworkScheduler(runner, settings.model, settings.trials, settings.winograd)
    return VersionBuilder(scheduler, runner.device, graph.scope)


def _add_version(
    graph: Graph, target: Target, device: torch.device, settings: CompileSettings, programs: TaskVersions, point: Point
) -> Version:
    return _version_builder(graph, target, device, settings).add_version(programs, point)


def require_agreement(outputs: Sequence[Any], result: Any) -> None:
    """Raises ArithmeticError unless the flattened outputs are close to the result that PyTorch gave."""
    for index, (got, expected) in enumerate(zip(outputs, tree_leaves(result), strict=True)):
        if not isinstance(expected, torch.Tensor) or not expected.numel():
            continue
        allowed = 0.0
        if expected.is_floating_point():
            largest = float(expected.nan_to_num(nan=0, posinf=0, neginf=0).abs().max())
            allowed = largest * TOLERANCE.get(expected.dtype, TOLERANCE[torch.float32])
        if got.shape != expected.shape or not torch.allclose(got, expected, rtol=0, atol=allowed, equal_nan=True):
            raise ArithmeticError(f"output {index} of our kernels differs from PyTorch's by more than {allowed:.3g}")
