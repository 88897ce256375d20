"""`torch.compile(model, backend="costmodel")`: inference on our kernels."""

import itertools
import logging
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch._C._dynamo.guards import GlobalStateGuard
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from costmodel.graphs.call_keys import CallKeys, transform_obstacle
from costmodel.graphs.compiling import CompiledGraph, CompileSettings, compile_trace, require_agreement, translated
from costmodel.graphs.graph import LibraryNode
from costmodel.graphs.output_forms import require_same_form
from costmodel.graphs.passes import checked_names
from costmodel.graphs.passes.selector import selected_passes
from costmodel.graphs.recorder import Untraceable
from costmodel.graphs.replay import Replayer, capture_obstacle
from costmodel.graphs.side_effects import EffectLog
from costmodel.graphs.streams import is_capturing
from costmodel.graphs.tracing import Trace, first_line, main_device, trace
from costmodel.graphs.weight_watch import Freezing, frozen_weights

__all__ = ["backend", "compile_summary"]

MAX_SHAPES = 16  # sets of shapes for one graph; further ones stay with PyTorch
MAX_REPORTS = 4096
AUTOTUNE_TRIALS = 16  # for each task, under `mode="max-autotune"`
OPTIONS = ("passes", "sequences", "trials", "model", "compare", "cuda_graphs", "freezing", "winograd")
SWITCHES = ("compare", "cuda_graphs", "winograd")

log = logging.getLogger("costmodel")


@dataclass
class CompileReport:
    """A row of `compile_summary`."""

    graph: int
    shapes: str
    calls: int = 0
    operations: int = 0
    ours: int = 0
    flops_share: float = 0.0
    kernels: int = 0
    compile_s: float = 0.0
    passes: tuple[str, ...] = ()
    pytorch: str = ""  # what stays there, and why
    replays: int = 0  # the calls that were one CUDA graph launch
    frozen_share: float = 0.0  # of the weights' bytes


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    settings: CompileSettings
    sequences: Path | None
    cuda_graphs: bool
    freezing: Freezing


_reports: deque[CompileReport] = deque(maxlen=MAX_REPORTS)
_graph_numbers = itertools.count()


def compile_summary(clear: bool = False) -> pd.DataFrame:
    """A row for each graph and set of shapes that this process has compiled: how much of it runs on our kernels.

    Args:
        clear: whether to forget these rows afterwards.

    Example:
        >>> compile_summary()[["shapes", "flops_share", "pytorch"]]
    """
    table = pd.DataFrame(map(asdict, list(_reports)), columns=[field.name for field in fields(CompileReport)])
    if clear:
        _reports.clear()
    return table


def backend(
    module: torch.fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The backend that `torch.compile` calls with each graph. Each set of shapes is compiled at its first call.

    Args:
        module: the graph.
        examples: its arguments, of which only the types are used.
        options: as given to `torch.compile`; docs/networks.md lists them.
        mode: as given to `torch.compile`.

    Example:
        >>> compiled = torch.compile(model.eval(), backend="costmodel", options={"freezing": True})
    """
    weights = set()
    for position, (node, example) in enumerate(zip(module.graph.find_nodes(op="placeholder"), examples, strict=True)):
        # Mistaking an input for a weight, or the reverse, costs only time.
        is_buffer = isinstance(example, torch.Tensor) and "_buffers_" in node.name
        if is_buffer or isinstance(example, torch.nn.Parameter):
            weights.add(position)
    return _GraphCache(module, frozenset(weights), _checked_options(options or {}, mode or "default")).call


def _checked_options(given: Mapping[str, Any], mode: str) -> BackendOptions:
    if unknown := given.keys() - OPTIONS:
        raise ValueError(f"the costmodel backend has no option {min(unknown)!r}, only {', '.join(OPTIONS)}")
    for name in SWITCHES:
        if given.get(name, True) not in (True, False):
            raise ValueError(f"the option {name} must be True or False, not {given[name]!r}")
    freezing = given.get("freezing", "auto")
    if freezing not in ("auto", True, False):
        raise ValueError(f'the option freezing must be "auto", True or False, not {freezing!r}')
    passes = given.get("passes", "auto")
    settings = CompileSettings(
        passes=None if passes == "auto" else checked_names(passes),
        trials=given.get("trials", AUTOTUNE_TRIALS if "autotune" in mode else 0),
        model=given.get("model"),
        compare=given.get("compare", True),
        winograd=given.get("winograd", True),
    )
    return BackendOptions(
        settings=settings,
        sequences=Path(given["sequences"]) if given.get("sequences") else None,
        cuda_graphs=given.get("cuda_graphs", mode != "max-autotune-no-cudagraphs"),
        freezing=freezing,
    )


class _GraphCache:
    """One of Dynamo's graphs, and how to run it for each key that it has been called with."""

    def __init__(self, module: torch.fx.GraphModule, weights: frozenset[int], options: BackendOptions) -> None:
        self._module = module
        self._weights = weights
        self._options = options
        self._keys = CallKeys(module, weights)
        self._number = next(_graph_numbers)
        self._lock = threading.Lock()
        # A key that is a text is a reason to leave calls to PyTorch.
        self._known: dict[Hashable, tuple[CompileReport, Callable[..., Any]]] = {}

    def call(self, *arguments: Any) -> Any:
        key = self._keys.obstacle or transform_obstacle(arguments) or self._keys.key(arguments)
        if key not in self._known:
            if _is_being_captured(arguments):
                # Compiling times kernels and reads their results, and a capture allows neither.
                return self._module.forward(*arguments)
            with self._lock:
                if key not in self._known and not isinstance(key, str) and len(self._known) >= MAX_SHAPES:
                    key = f"it has had {MAX_SHAPES} sets of shapes"
                if key not in self._known:
                    return self._first_call(key, arguments)
        report, run = self._known[key]
        report.calls += 1
        return run(*arguments)

    def _first_call(self, key: Hashable, arguments: Sequence[Any]) -> Any:
        """Returns what a plain run in PyTorch gives, which alone has any effects. Our kernels must then match it."""
        start = time.perf_counter()
        report = CompileReport(self._number, self._shapes(arguments), calls=1)
        run: Callable[..., Any] = self._module.forward
        if isinstance(key, str):
            report.pytorch = f"all: {key}"
            result = run(*arguments)
        else:
            before = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)  # the run may reshape them in place
            state = GlobalStateGuard()
            effects = EffectLog(self._module)
            with effects.recording():
                result = run(*arguments)
            try:
                if not state.check():
                    raise Untraceable(f"it changes PyTorch's global state: {state.reason().strip()}")
                traced = self._traced(before, result, effects)
                run = self._compiled(traced, before, effects, report) or run
            except Untraceable as refusal:
                report.pytorch = f"all: {refusal}"
            except Exception as error:
                report.pytorch = f"all: {first_line(error)}"
                warnings.warn(f"costmodel leaves a graph to PyTorch: {first_line(error)}", stacklevel=2)
        report.compile_s = time.perf_counter() - start
        self._known[key] = report, run
        _reports.append(report)
        log.info("%s", report)
        return result

    def _shapes(self, arguments: Sequence[Any]) -> str:
        inputs = (argument for position, argument in enumerate(arguments) if position not in self._weights)
        tensors = (tensor for tensor in inputs if isinstance(tensor, torch.Tensor) and not tensor.is_nested)
        return " ".join(str(list(tensor.shape)) for tensor in tensors)

    def _traced(self, arguments: Sequence[Any], result: Any, effects: EffectLog) -> Trace:
        if any(getattr(output, "requires_grad", False) for output in tree_leaves(result)):
            raise Untraceable("an output needs gradients")
        weights = frozen_weights(arguments, self._weights, self._options.freezing)
        with effects.replaying():
            traced = trace(self._module, arguments, weights, self._keys.scalars)
        return replace(traced, result=result)

    def _compiled(
        self, traced: Trace, arguments: Sequence[Any], effects: EffectLog, report: CompileReport
    ) -> Callable[..., Any] | None:
        """None if running the graph ourselves would gain nothing."""
        report.operations = len(traced.graph.nodes)
        device = main_device(traced.graph)
        if device is None:
            raise Untraceable("it has nothing for a kernel to do")
        settings = self._options.settings
        if self._options.sequences and settings.passes is None:
            passes = selected_passes(translated(traced, device, device.type), self._options.sequences)
            settings = replace(settings, passes=passes)
        with torch.no_grad(), torch._C._DisableAutocast():
            compiled = compile_trace(traced, device, settings)

        wants_replay = self._options.cuda_graphs and device.type == "cuda"
        obstacle = capture_obstacle(compiled.graph, device) if wants_replay else None
        replayer = Replayer(compiled.execution) if wants_replay and not obstacle else None
        execution = replayer or compiled.execution
        expected, layout = tree_flatten(traced.result)
        with effects.replaying():
            outputs = execution(arguments)
        require_same_form(outputs, expected, arguments)
        require_agreement(outputs, traced)
        _describe(compiled, report)
        if obstacle:
            report.pytorch += f" (no CUDA graph, since {obstacle})"

        def run(*given: Any) -> Any:
            outputs = execution(given)
            if replayer:
                report.replays = replayer.replays
            return tree_unflatten(outputs, layout)

        return run if report.kernels or replayer else None  # PyTorch's own kernels also gain from a CUDA graph


def _is_being_captured(arguments: Sequence[Any]) -> bool:
    devices = {argument.device for argument in arguments if isinstance(argument, torch.Tensor)}
    if torch.cuda.is_initialized():
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    return any(map(is_capturing, devices))


def _describe(compiled: CompiledGraph, report: CompileReport) -> None:
    graph = compiled.graph
    kernels = graph.kernels
    routines = compiled.execution.routines
    calls = [node for node in graph.nodes if isinstance(node, LibraryNode) and not graph.is_folded(node)]
    library = [node for node in calls if node.operations and node not in routines]
    report.kernels = len(kernels) + len(routines)
    report.passes = compiled.passes
    report.ours = sum(len(node.origins) for node in kernels) + sum(node.operations for node in routines)
    report.operations = report.ours + len(library)
    if flops := sum(node.flops for node in graph.nodes):
        report.flops_share = sum(node.flops for node in (*kernels, *routines)) / flops
    else:
        report.flops_share = report.ours / max(1, report.operations)
    weights = [graph.inputs[position] for position in graph.weights.positions]
    if weight_bytes := sum(buffer.size_bytes for buffer in weights):
        report.frozen_share = sum(buffer.size_bytes for buffer in weights if buffer.static) / weight_bytes
    report.pytorch = ", ".join(sorted({node.label for node in library}))
    if compiled.slower:
        report.pytorch += f" ({len(compiled.slower)} kinds of call measured faster there)"
