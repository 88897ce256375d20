"""`torch.compile(model, backend="costmodel")`: inference on our kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from costmodel.graphs.graph_cache import GraphCache
from costmodel.graphs.options import checked_options
from costmodel.graphs.reports import compile_summary

__all__ = ["backend", "compile_summary"]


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
    return GraphCache(module, examples, checked_options(options or {}, mode or "default")).call
