"""Runs a module through torch.compile and our backend, and shows what each of its graphs was compiled to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from costmodel.graphs.graph_cache import Entry, GraphCache
from costmodel.graphs.options import BackendOptions


@dataclass(frozen=True)
class GraphCall:
    entry: Entry | None
    arguments: Sequence[Any]
    result: Any


class CompiledModule:
    """Call it as the module. `calls` then has each graph that this ran, in order."""

    def __init__(self, module: Callable[..., Any], options: BackendOptions, fullgraph: bool = False) -> None:
        def forward(*inputs: Any, **keywords: Any) -> Any:
            return module(*inputs, **keywords)

        # Dynamo keeps its graphs with a function's code, and only a few, so each module gets code of its own.
        forward.__code__ = forward.__code__.replace()
        self.calls: list[GraphCall] = []
        self._options = options
        self._forward = torch.compile(forward, backend=self._backend, dynamic=False, fullgraph=fullgraph)

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        self.calls = []
        return self._forward(*inputs, **keywords)

    def _backend(self, module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        cache = GraphCache(module, examples, self._options)

        def call(*arguments: Any) -> Any:
            result = cache.call(*arguments)
            self.calls.append(GraphCall(cache.entry(arguments), arguments, result))
            return result

        return call
