"""`torch.compile(model, backend="costmodel")`: inference on our kernels."""

import itertools
import logging
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from costmodel.graphs.compiling import (
    DTYPES,
    CompiledGraph,
    CompileSettings,
    compile_trace,
    require_agreement,
    translated,
)
from costmodel.graphs.graph import KernelNode, LibraryNode
from costmodel.graphs.passes import checked_names
from costmodel.graphs.passes.selector import selected_passes
from costmodel.graphs.replay import Replayer, capture_obstacle
from costmodel.graphs.streams import is_capturing
from costmodel.graphs.tracing import Trace, is_scalar_argument, trace

__all__ = ["backend", "compile_summary"]

MOST_SHAPES = 16  # of one graph; further ones stay with PyTorch
MOST_REPORTS = 4096
OPTIONS = ("passes", "sequences", "trials", "model", "compare", "cuda_graphs")

log = logging.getLogger("costmodel")


@dataclass
class Report:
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


_reports: deque[Report] = deque(maxlen=MOST_REPORTS)
_numbers = itertools.count()


def compile_summary(clear: bool = False) -> pd.DataFrame:
    """A row for each graph and set of shapes that this process has compiled: how much of it runs on our kernels."""
    table = pd.DataFrame([asdict(report) for report in _reports], columns=list(Report.__annotations__))
    if clear:
        _reports.clear()
    return table


def backend(
    module: torch.fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Each set of shapes is compiled at its first call, whose result comes from PyTorch and is what ours must match."""
    options = {"trials": 16 if "autotune" in (mode or "") else 0, **(options or {})}
    if unknown := options.keys() - OPTIONS:
        raise ValueError(f"the costmodel backend has no option {min(unknown)!r}, only {', '.join(OPTIONS)}")
    names, sequences = options.pop("passes", "auto"), options.pop("sequences", None)
    cuda_graphs = options.pop("cuda_graphs", mode != "max-autotune-no-cudagraphs")
    settings = CompileSettings(passes=None if names == "auto" else checked_names(names), **options)
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    weights = {
        at
        for at, (node, example) in enumerate(zip(placeholders, examples, strict=True))
        if isinstance(example, torch.nn.Parameter) or (isinstance(example, torch.Tensor) and "_buffers_" in node.name)
    }
    return _Graph(module, weights, settings, Path(sequences) if sequences else None, cuda_graphs).call


class _Graph:
    def __init__(
        self,
        module: torch.fx.GraphModule,
        weights: set[int],
        settings: CompileSettings,
        sequences: Path | None,
        cuda_graphs: bool,
    ) -> None:
        self._cuda_graphs = cuda_graphs
        self._module, self._weights, self._settings, self._sequences = module, weights, settings, sequences
        self._number, self._lock = next(_numbers), threading.Lock()
        self._known: dict[Any, tuple[Report, Callable[..., Any]]] = {}

    def call(self, *arguments: Any) -> Any:
        needs_gradients = torch.is_grad_enabled() and any(
            getattr(argument, "requires_grad", False) for argument in arguments
        )
        key = (
            "gradients"
            if needs_gradients
            else tuple(_kind(a) for at, a in enumerate(arguments) if at not in self._weights)
        )
        if key not in self._known:
            if any(map(is_capturing, self._devices(arguments))):
                # Compiling times kernels and reads their results, and neither is possible in a capture.
                return self._module.forward(*arguments)
            with self._lock:
                key = "many" if len(self._known) >= MOST_SHAPES and key not in self._known else key
                if key not in self._known:
                    return self._first_call(key, arguments)
        report, run = self._known[key]
        report.calls += 1
        return run(*arguments)

    def _devices(self, arguments: Sequence[Any]) -> set[torch.device]:
        devices = {argument.device for argument in arguments if isinstance(argument, torch.Tensor)}
        if torch.cuda.is_initialized():
            devices.add(torch.device("cuda", torch.cuda.current_device()))
        return devices

    def _first_call(self, key: Any, arguments: Sequence[Any]) -> Any:
        given = [a for at, a in enumerate(arguments) if at not in self._weights and isinstance(a, torch.Tensor)]
        report, start = (
            Report(self._number, " ".join(str(list(tensor.shape)) for tensor in given), calls=1),
            time.perf_counter(),
        )
        run: Callable[..., Any] = self._module.forward
        if key in ("gradients", "many"):
            report.pytorch = (
                "all: gradients are needed; infer under torch.no_grad()"
                if key == "gradients"
                else f"all: it has had {MOST_SHAPES} sets of shapes"
            )
            result = run(*arguments)
        else:
            try:
                traced = trace(self._module.forward, arguments, self._weights)
            except Exception as error:  # a fault of the model's own comes again from the plain run
                result, report.pytorch = run(*arguments), f"all: it cannot be traced ({_first_line(error)})"
            else:
                result, run = traced.result, self._compiled(traced, arguments, report) or run
        report.compile_s, self._known[key] = time.perf_counter() - start, (report, run)
        _reports.append(report)
        log.info("%s", report)
        return result

    def _compiled(self, traced: Trace, arguments: Sequence[Any], report: Report) -> Callable[..., Any] | None:
        expected, layout = tree_flatten(traced.result)
        places = [
            buffer.device for node in traced.graph.nodes for buffer in node.writes if buffer.device.type in DTYPES
        ]
        report.operations = len(traced.graph.nodes)
        if traced.refusal or not places or any(getattr(output, "requires_grad", False) for output in expected):
            report.pytorch = f"all: {traced.refusal or 'it has nothing for a kernel to do'}"
            return None
        place, settings = max(places, key=lambda place: place.type == "cuda"), self._settings
        if self._sequences and settings.passes is None:
            settings = replace(settings, passes=selected_passes(translated(traced, place, place.type), self._sequences))
        try:
            with torch.no_grad(), torch._C._DisableAutocast():
                compiled = compile_trace(traced, place, settings)
            replays = self._cuda_graphs and place.type == "cuda"
            obstacle = capture_obstacle(compiled.graph, place) if replays else None
            replayer = Replayer(compiled.execution) if replays and not obstacle else None
            execution = replayer or compiled.execution
            require_agreement(execution(arguments), traced)
        except Exception as error:
            report.pytorch = f"all: {_first_line(error)}"
            warnings.warn(f"costmodel leaves a graph to PyTorch: {_first_line(error)}", stacklevel=2)
            return None
        _describe(compiled, report)
        if obstacle:
            report.pytorch += f" (no CUDA graph, since {obstacle})"

        def run(*given: Any) -> Any:
            outputs = execution(given)
            if replayer:
                report.replays = replayer.replays
            return tree_unflatten(outputs, layout)

        # PyTorch's own kernels also gain from a CUDA graph.
        return run if report.kernels or replayer else None


def _kind(argument: Any) -> Any:
    if is_scalar_argument(argument):
        return argument.item()
    return (argument.shape, argument.stride()) if isinstance(argument, torch.Tensor) else argument


def _describe(compiled: CompiledGraph, report: Report) -> None:
    graph = compiled.graph
    kernels = [node for node in graph.nodes if isinstance(node, KernelNode)]
    library = [
        n for n in graph.nodes if isinstance(n, LibraryNode) and n.operations and graph.folded.isdisjoint(n.writes)
    ]
    report.ours, report.kernels, report.passes = (
        sum(len(node.origins) for node in kernels),
        len(kernels),
        compiled.passes,
    )
    report.operations, flops = report.ours + len(library), sum(node.flops for node in graph.nodes)
    report.flops_share = (
        sum(node.flops for node in kernels) / flops if flops else report.ours / max(1, report.operations)
    )
    report.pytorch = ", ".join(sorted({node.label for node in library}))
    if compiled.slower:
        report.pytorch += f" ({len(compiled.slower)} kinds of product measured faster there)"


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
