"""Any `nn.Module`'s graph and tasks, through torch.export."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from costmodel.graphs import passes
from costmodel.graphs.compiling import kernel_tasks, translated
from costmodel.graphs.graph import Graph, KernelNode, Weights
from costmodel.graphs.operator_names import operator_name
from costmodel.graphs.passes.selector import selected_passes
from costmodel.graphs.tracing import Trace, trace
from costmodel.tasks import names
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Operator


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


def module_graph(module: torch.nn.Module, inputs: Any, keywords: Mapping[str, Any] | None) -> Graph:
    traced, _ = module_trace(module, inputs, keywords)
    places = [buffer.device for node in traced.graph.nodes for buffer in node.writes]
    return translated(traced, Counter(places).most_common(1)[0][0] if places else torch.device("cpu"), "cuda")


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Inside it the module is in eval mode, and no gradients are taken. Afterwards it is as it was."""
    if not isinstance(module, torch.nn.Module):
        raise TaskError(f"an nn.Module is needed, not a {type(module).__name__}")
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes.items():
            part.training = training


def as_tuple(inputs: Any) -> tuple[Any, ...]:
    return inputs if isinstance(inputs, tuple) else (inputs,)


def module_trace(
    module: torch.nn.Module, inputs: Any, keywords: Mapping[str, Any] | None = None
) -> tuple[Trace, Sequence[Any]]:
    """Of inference, whichever mode the module is in; and the arguments that the graph takes."""
    with evaluating(module):
        given = as_tuple(inputs)
        try:
            exported = torch.export.export(module, given, dict(keywords or {}))
        except Exception as error:
            cause = str(error).strip()[:500]
            raise TaskError(f"torch.export cannot export {type(module).__name__}: {cause}") from error
    held, own = {**exported.state_dict, **exported.constants}, iter(tree_leaves((given, dict(keywords or {}))))
    specifications = exported.graph_signature.input_specs
    arguments = [held[spec.target].detach() if spec.target else next(own) for spec in specifications]
    with torch.no_grad():
        positions = frozenset(at for at, spec in enumerate(specifications) if spec.target)
        weights = Weights(positions, frozen=positions, promised=True)
        return trace(exported.graph_module, arguments, weights, strict=False), arguments
