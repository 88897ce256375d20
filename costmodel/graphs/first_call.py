"""Compiles one of Dynamo's graphs at a call, and checks the result against what PyTorch gives for that call."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch._C._dynamo.guards import GlobalStateGuard
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map_only, tree_structure, tree_unflatten

from costmodel.graphs.compiling import CompiledGraph, compile_trace, require_agreement, translated
from costmodel.graphs.cpu_execution import CpuExecution
from costmodel.graphs.execution import Execution
from costmodel.graphs.options import BackendOptions
from costmodel.graphs.output_forms import require_same_form
from costmodel.graphs.passes.selector import selected_passes
from costmodel.graphs.recorder import CHANGES_INPUTS, Untraceable, is_dense, is_plain
from costmodel.graphs.replay import Replayer, capture_obstacle
from costmodel.graphs.reports import NO_WORK, CompileReport
from costmodel.graphs.side_effects import EffectLog
from costmodel.graphs.symbolic_shapes import SymbolicCall, SymbolicShapes
from costmodel.graphs.tracing import Trace, main_device, trace
from costmodel.graphs.updates import changed_inputs, shares_memory
from costmodel.graphs.weight_watch import frozen_weights
from costmodel.tasks.symbols import Point

Run = Callable[[Sequence[Any]], Any]  # of a graph's arguments

log = logging.getLogger("costmodel")


@dataclass(frozen=True)
class Compilation:
    """A compiled graph that has matched PyTorch."""

    module: torch.fx.GraphModule
    compiled: CompiledGraph
    report: CompileReport
    results: TreeSpec
    symbolic: SymbolicCall | None  # None if it serves one set of shapes
    replayer: Replayer | None

    def run_at(self, point: Point) -> Run:
        """The function that runs it, for these values of its symbols."""
        if not self.report.kernels and not self.replayer:  # PyTorch's own kernels also gain from a CUDA graph
            return partial(run_in_pytorch, self.module)
        graph = self.compiled.graph
        execution = self.compiled.execution
        launch = execution.at(point) if isinstance(execution, CpuExecution) else self.replayer or execution
        tensors = list(graph.inputs)
        is_flat_tuple = self.results == tree_structure((0,) * self.results.num_leaves)  # as Dynamo's graphs return

        def run(arguments: Sequence[Any]) -> Any:
            if graph.updated and shares_memory(arguments, graph.updated, tensors):
                return run_in_pytorch(self.module, arguments)
            outputs = launch(arguments)
            if self.replayer:
                self.report.replays = self.replayer.replays
            return tuple(outputs) if is_flat_tuple else tree_unflatten(outputs, self.results)

        return run


class FirstCall:
    """Runs the graph in PyTorch, which alone has any effects. `result` is what the caller must get."""

    def __init__(self, module: torch.fx.GraphModule, arguments: Sequence[Any]) -> None:
        self._module = module
        self._arguments = arguments
        # The run may reshape its arguments in place, and write to them.
        self._before = list(tree_map_only(torch.Tensor, torch.Tensor.detach, arguments))
        self._changed = [position for position in changed_inputs(module) if is_dense(arguments[position])]
        tensors = [position for position, argument in enumerate(arguments) if is_plain(argument)]
        if self._changed and shares_memory(arguments, self._changed, tensors):
            self._changed = []
        for position in self._changed:
            self._before[position] = self._before[position].clone()
        state = GlobalStateGuard()
        self._effects = EffectLog(module)
        with self._effects.recording():
            self.result = run_in_pytorch(module, arguments)
        self._changed_state = None if state.check() else state.reason().strip()

    def compile(
        self,
        weights: Collection[int],
        scalars: Collection[int],
        shapes: SymbolicShapes | None,
        options: BackendOptions,
        report: CompileReport,
    ) -> Compilation:
        """With `shapes`, the graph serves every value of their symbols if it can.

        Raises:
            Untraceable: if the graph must stay with PyTorch.
            Exception: of any other kind, if our kernels fail to build or to match.
        """
        if self._changed_state:
            raise Untraceable(f"it changes PyTorch's global state: {self._changed_state}")
        if any(getattr(output, "requires_grad", False) for output in tree_leaves(self.result)):
            raise Untraceable("an output needs gradients")
        fixed = set(weights) - set(self._changed) - (shapes.numbers.keys() if shapes else set())
        frozen = frozen_weights(self._before, fixed, options.freezing)
        record = partial(trace, self._module, self._before, frozen, scalars, changed=self._changed)
        if shapes and not self._effects.is_needed:
            try:
                symbolic = SymbolicCall(shapes, self._before, kept=scalars)
                traced = record(symbolic=symbolic)
                symbolic.close()
                return self._checked(traced, symbolic, options, report)
            except Exception as error:  # the real tensors then show whether the graph can be compiled at all
                log.info("a graph is compiled for one set of shapes at a time", exc_info=error)
        with self._effects.replaying():
            traced = record()
        return self._checked(traced, None, options, report)

    def _checked(
        self, traced: Trace, symbolic: SymbolicCall | None, options: BackendOptions, report: CompileReport
    ) -> Compilation:
        report.operations = len(traced.graph.nodes)
        device = main_device(traced.graph)
        if device is None:
            raise Untraceable(NO_WORK)
        if traced.graph.updated and device.type != "cpu":
            raise Untraceable(CHANGES_INPUTS)
        settings = options.settings
        if options.sequences and settings.passes is None:
            passes = selected_passes(translated(traced, device, device.type), options.sequences)
            settings = replace(settings, passes=passes)
        with torch.no_grad(), torch._C._DisableAutocast():
            compiled = compile_trace(traced, device, settings)

        execution = compiled.execution
        obstacle = None
        replayer = None
        if options.cuda_graphs and isinstance(execution, Execution):
            obstacle = capture_obstacle(compiled.graph, device)
            replayer = None if obstacle else Replayer(execution)
        expected, results = tree_flatten(self.result)
        arguments = [part.clone() if position in self._changed else part for position, part in enumerate(self._before)]
        with self._effects.replaying():
            outputs = (replayer or execution)(arguments)
        require_same_form(outputs, arguments, expected, self._arguments)
        changed = [arguments[position] for position in self._changed]
        require_agreement([*outputs, *changed], [expected, [self._arguments[position] for position in self._changed]])
        report.describe(compiled)
        if obstacle:
            report.pytorch += f" (no CUDA graph, since {obstacle})"
        return Compilation(self._module, compiled, report, results, symbolic, replayer)


def run_in_pytorch(module: torch.fx.GraphModule, arguments: Sequence[Any]) -> Any:
    return module.forward(*arguments)
