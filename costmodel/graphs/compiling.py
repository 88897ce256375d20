"""Compiles a traced graph: runs the passes, chooses and builds its kernels, and checks the result."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from collectors.builder import Builder, Executable
from collectors.device import Target
from collectors.targets import find_targets
from costmodel.backends.registry import BACKENDS, backend_of
from costmodel.graphs import passes
from costmodel.graphs.attention_calls import use_attention_routine
from costmodel.graphs.comparison import LibraryComparison
from costmodel.graphs.execution import Built, BuiltRoutine, Execution
from costmodel.graphs.graph import Buffer, Graph, KernelNode, LibraryNode, Node
from costmodel.graphs.passes.selector import selected_passes
from costmodel.graphs.routines.exactness import truncated_buffers
from costmodel.graphs.routines.registry import routine_calls
from costmodel.graphs.scratch_inputs import ScratchInputs
from costmodel.graphs.tracing import Trace
from costmodel.graphs.translation import call_key, translate
from costmodel.kernels.schedule import Schedule
from costmodel.models.registry import ModelLike
from costmodel.programs.errors import TuningError
from costmodel.search.arguments import whole_number
from costmodel.search.in_process import InProcessRunner
from costmodel.search.network import NetworkScheduler
from costmodel.tasks.dtypes import dtype_name
from costmodel.tasks.expressions import formula_task
from costmodel.tasks.operators import Operator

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
    execution: Execution
    graph: Graph
    passes: tuple[str, ...]
    slower: frozenset[str]  # the calls for which the library measured faster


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
        task = formula_task(formula, dtype or dtype_name(node.output.dtype), frozen)
        tasks[node] = (task, inputs)
    return tasks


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
    runner = InProcessRunner(target, ScratchInputs(target, device).bind)
    scheduler = NetworkScheduler(runner, settings.model, settings.trials, settings.winograd)
    comparison = LibraryComparison(trace, runner)
    graph = translated(trace, device, target.device.kind)
    names = tuple(selected_passes(graph) if settings.passes is None else settings.passes)
    library: set[LibraryNode] = set()
    compares = settings.compare
    while True:
        tasks = kernel_tasks(passes.apply(graph, names))
        counts = Counter(task for task, _ in tasks.values())
        if (listed := _listed_tasks.get()) is not None:
            listed += counts.elements()
            raise TasksListed
        schedules = scheduler.choose(counts, timed=graph.tunes)
        programs = _build(schedules, runner)
        losers: set[LibraryNode] = set()
        if compares:
            for node, (task, _) in tasks.items():
                losers.update(comparison.faster_in_library(node, task, programs[task]))
        if losers <= library:
            break
        library |= losers
        graph = translated(trace, device, target.device.kind, library)
        # Where only GEMMs are compared, each has now had its turn.
        compares = backend_of(target.device).compares_every_operator
    built: dict[Node, Built] = {node: Built(task, inputs, programs[task]) for node, (task, inputs) in tasks.items()}
    execution = Execution(graph, built, target, device, _built_routines(graph, target))
    return CompiledGraph(execution, graph, names, frozenset(map(call_key, library)))


def _built_routines(graph: Graph, target: Target) -> dict[LibraryNode, BuiltRoutine]:
    calls = routine_calls(graph, target.device)
    routines = {}
    for (node, call), built in zip(
        calls.items(), Builder().link([call.program for call in calls.values()]), strict=True
    ):
        if not isinstance(built, Executable):
            raise TuningError(f"the routine for {node.label} does not build ({built.status}): {built.message}")
        routines[node] = BuiltRoutine(call.buffers, built)
    return routines


def _build(schedules: Mapping[Operator, Schedule], runner: InProcessRunner) -> dict[Operator, Executable]:
    programs = {}
    for task, built in zip(schedules, runner.build(schedules.items()), strict=True):
        if not isinstance(built, Executable):
            raise TuningError(f"a kernel does not build ({built.status}): {built.message}")
        programs[task] = built
    return programs


def require_agreement(outputs: Sequence[Any], trace: Trace) -> None:
    """Raises ArithmeticError unless the outputs are close to those that PyTorch gave when the graph was traced."""
    for index, (got, expected) in enumerate(zip(outputs, tree_leaves(trace.result), strict=True)):
        if not isinstance(expected, torch.Tensor) or not expected.numel():
            continue
        allowed = 0.0
        if expected.is_floating_point():
            largest = float(expected.nan_to_num(nan=0, posinf=0, neginf=0).abs().max())
            allowed = largest * TOLERANCE.get(expected.dtype, TOLERANCE[torch.float32])
        if got.shape != expected.shape or not torch.allclose(got, expected, rtol=0, atol=allowed, equal_nan=True):
            raise ArithmeticError(f"output {index} of our kernels differs from PyTorch's by more than {allowed:.3g}")
