"""Traces an FX graph by running it on real tensors, which is many times quicker than on fake ones."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from costmodel.backends.registry import BACKENDS
from costmodel.graphs.decompositions import COMPOSITE_DECOMPOSITIONS
from costmodel.graphs.graph import Graph, LibraryNode, SameTensor, View, Weights
from costmodel.graphs.recorder import CHANGES_INPUTS, Recorder, Untraceable
from costmodel.graphs.symbolic_shapes import SymbolicCall


@dataclass
class Trace:
    graph: Graph  # all of library nodes
    result: Any
    given: dict[LibraryNode, tuple[Any, Any]]  # each node's real arguments, to time the library with
    refusal: str | None  # why the graph cannot stand for other calls

    def fresh(self) -> Graph:
        """A copy of the graph that passes may rewrite."""
        graph = self.graph
        return replace(graph, nodes=list(graph.nodes), outputs=list(graph.outputs), orders={}, folded=set())


def trace(
    module: torch.fx.GraphModule,
    arguments: Sequence[Any],
    weights: Weights,
    known_scalars: Collection[int] = (),
    *,
    strict: bool = True,
    changed: Collection[int] = (),
    symbolic: SymbolicCall | None = None,
) -> Trace:
    """Records the ATen calls of one run. A strict run changes no argument and draws no random number.

    Args:
        known_scalars: the positions of one-value tensors whose values are the same at each use of the graph.
        strict: if false, a graph that could not stand for other calls is returned anyway, with its `refusal`.
        changed: the positions of the tensors that the graph may write to.
        symbolic: the same call on fake tensors, to trace in its place. The graph then has symbolic sizes.

    Raises:
        Untraceable: if the graph could not stand for calls with other values.
    """
    recorder = Recorder(strict, symbolic.size if symbolic else None)
    inputs = list(symbolic.arguments if symbolic else arguments)
    for position, argument in enumerate(inputs):
        if isinstance(argument, torch.Tensor):
            alias = argument.detach()  # tied weights would otherwise be one tensor given twice
            with recorder.refusing():
                recorder.add_input(position, alias, position in weights.frozen, position in known_scalars)
            inputs[position] = torch._to_functional_tensor(alias)
    with symbolic.faking() if symbolic else nullcontext(), recorder:
        with _functionalisation():
            functional_result = _Interpreter(module, recorder).run_to_the_end(inputs)
        updated: dict[int, torch.Tensor] = {}
        with recorder.refusing():
            updated = _new_values(inputs, changed, tree_leaves(functional_result))
        result = tree_map_only(torch.Tensor, _unwrapped, functional_result)

    graph = recorder.graph
    graph.weights = weights
    graph.scope = symbolic.scope if symbolic else None
    _record_outputs(recorder, inputs, tree_leaves(functional_result), tree_leaves(result))
    graph.updated = tuple(updated)
    graph.outputs += map(recorder.view, updated.values())
    with recorder.refusing():
        _require_separate_updates(graph)
    graph.drop_unused()
    return Trace(graph, result, recorder.given, recorder.refusal)


def _new_values(inputs: Sequence[Any], changed: Collection[int], outputs: Sequence[Any]) -> dict[int, torch.Tensor]:
    """The final value of each input that the graph has written to."""
    values = {}
    for position, tensor in enumerate(inputs):
        if not isinstance(tensor, torch.Tensor):
            continue
        is_written = torch._functionalize_has_data_mutation(tensor)  # type: ignore[attr-defined]
        if _has_other_form(tensor) or (is_written and position not in changed):
            raise Untraceable(CHANGES_INPUTS)
        if not is_written:
            continue
        views = (output for output in outputs if isinstance(output, torch.Tensor) and output is not tensor)
        if any(torch._C._is_alias_of(tensor, view) for view in views):  # type: ignore[attr-defined]
            raise Untraceable(f"{CHANGES_INPUTS}, and returns a view of one")
        values[position] = _unwrapped(tensor)
    return values


def _require_separate_updates(graph: Graph) -> None:
    """The new values are copied to their inputs last, and one after another."""
    changed = {graph.inputs[position] for position in graph.updated}
    if not changed.isdisjoint(graph.returned):
        raise Untraceable(f"{CHANGES_INPUTS}, and keeps the old value of one")
    results = {output.buffer for output in graph.results if isinstance(output, View)}
    if any(view.buffer in results for _, view in graph.updates):
        raise Untraceable(f"{CHANGES_INPUTS}, and also returns the new value of one")


def _record_outputs(recorder: Recorder, inputs: list[Any], functional_outputs: list[Any], outputs: list[Any]) -> None:
    graph = recorder.graph
    seen = {id(tensor): SameTensor("argument", position) for position, tensor in enumerate(inputs)}
    for position, (functional, output) in enumerate(zip(functional_outputs, outputs, strict=True)):
        if not isinstance(output, torch.Tensor):
            graph.outputs.append(recorder.number(output))
            continue
        with recorder.refusing():
            graph.outputs.append(seen.get(id(functional)) or recorder.view(output))
        seen.setdefault(id(functional), SameTensor("output", position))
    with recorder.refusing():
        if any(buffer in graph.constants and not buffer.static for buffer in graph.returned):
            raise Untraceable("it returns a tensor that is not among its inputs")
        visible = graph.returned | set(graph.inputs.values())
        if len(set(map(recorder.memory_of, visible))) < len(visible):
            raise Untraceable("it returns a view, with another dtype, of an input or of another output")


def main_device(graph: Graph) -> torch.device | None:
    """Where a graph's kernels would run: on an accelerator if it uses one, else on the CPU. None if it uses neither."""
    devices = [buffer.device for node in graph.nodes for buffer in node.writes if buffer.device.type in BACKENDS]
    return max(devices, key=lambda device: device.type != "cpu", default=None)


class _Interpreter(torch.fx.Interpreter):
    """Carries on after a node fails, so that the later nodes that leave `autocast`, `vmap` and the like still run."""

    def __init__(self, module: torch.fx.GraphModule, recorder: Recorder) -> None:
        super().__init__(module)
        self._recorder = recorder
        self._error: Exception | None = None

    def run_to_the_end(self, inputs: Sequence[Any]) -> Any:
        result = self.run(*inputs)
        if isinstance(self._error, Untraceable):
            raise self._error
        if self._error:
            raise Untraceable(f"it cannot be traced ({first_line(self._error)})") from self._error
        return result

    def run_node(self, node: torch.fx.Node) -> Any:
        if self._error and any(isinstance(self.env[source], torch.Tensor) for source in node.all_input_nodes):
            return None
        self._recorder.module = _module_path(node)
        try:
            return super().run_node(node)
        except Exception as error:
            self._error = self._error or error
            return None

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = COMPOSITE_DECOMPOSITIONS[target](*args, **kwargs) if target in COMPOSITE_DECOMPOSITIONS else None
        return super().call_function(target, args, kwargs) if result is None else result


def _module_path(node: torch.fx.Node) -> str:
    """As `named_modules` gives it. Dynamo spells it as the source of a value, such as `L['self'].layers[0]`."""
    modules = list(node.meta.get("nn_module_stack", {}).values())
    path = modules[-1][0] if modules else ""
    if "[" not in path:
        return path
    below_root = re.sub(r"^.*cell_contents|^.*?\]", "", path, count=1)  # the root is in a closure, or is a variable
    return ".".join(name for name in re.findall(r"\w+", below_root) if name != "_modules")


@contextmanager
def _functionalisation() -> Iterator[None]:
    """Turns in-place calls into pure ones, below `vmap` and `grad` and inside composite operators too.

    `torch.func.functionalize` does neither, and writes changes back to the arguments.
    """
    torch._enable_functionalization(reapply_views=True)
    try:
        yield
    finally:
        torch._disable_functionalization()


def _has_other_form(functional: torch.Tensor) -> bool:
    return (
        torch._functionalize_has_metadata_mutation(functional)
        or torch._functionalize_was_storage_changed(functional)
        or functional.requires_grad
    )


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    if not torch._is_functional_tensor(tensor):
        return tensor
    torch._sync(tensor)
    return torch._from_functional_tensor(tensor)


def first_line(error: Exception) -> str:
    """An error's type and the start of its message."""
    message = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message[:200]}"
