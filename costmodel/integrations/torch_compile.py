"""`torch.compile(model, backend="costmodel")`: inference on our kernels."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from costmodel.graphs.compiling import CompileSettings
from costmodel.graphs.first_call import BackendOptions
from costmodel.graphs.graph_cache import GraphCache
from costmodel.graphs.passes import checked_names
from costmodel.graphs.reports import compile_summary

__all__ = ["backend", "compile_summary"]

AUTOTUNE_TRIALS = 16  # for each task, under `mode="max-autotune"`
OPTIONS = ("passes", "sequences", "trials", "model", "compare", "cuda_graphs", "freezing", "winograd", "strict")
SWITCHES = ("compare", "cuda_graphs", "winograd", "strict")


def backend(
    module: torch.fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The backend that `torch.compile` calls with each graph. It compiles the graph at its first call.

    Args:
        module: the graph.
        examples: its arguments, of which only the types are used.
        options: as given to `torch.compile`; docs/networks.md lists them.
        mode: as given to `torch.compile`.

    Example:
        >>> compiled = torch.compile(model.eval(), backend="costmodel", options={"freezing": True})
    """
    return graph_cache(module, examples, checked_options(options or {}, mode or "default")).call


def graph_cache(module: torch.fx.GraphModule, examples: Sequence[Any], options: BackendOptions) -> GraphCache:
    weights = set()
    for position, (node, example) in enumerate(zip(module.graph.find_nodes(op="placeholder"), examples, strict=True)):
        # Mistaking an input for a weight, or the reverse, costs only time.
        is_buffer = isinstance(example, torch.Tensor) and "_buffers_" in node.name
        if is_buffer or isinstance(example, torch.nn.Parameter):
            weights.add(position)
    return GraphCache(module, frozenset(weights), options)


def checked_options(given: Mapping[str, Any], mode: str) -> BackendOptions:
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
        strict=given.get("strict", False),
    )
