"""Keeps a custom operator from running more than once in a graph's first call.

That call runs the graph three times: in PyTorch, to trace it, and to check our kernels. A custom operator may count,
log or draw random numbers, so the two later runs are given the results of the first.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


def all_nodes(module: torch.fx.GraphModule) -> list[torch.fx.Node]:
    """A graph's nodes, with those of its subgraphs, such as a checkpointed block."""
    return [node for part in module.modules() if isinstance(part, torch.fx.GraphModule) for node in part.graph.nodes]


def may_have_effects(function: Any) -> bool:
    """Whether this is an operator that may do more than compute its results."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        return any(may_have_effects(getattr(function, overload)) for overload in function.overloads())
    if not isinstance(function, torch._ops.OpOverload):
        return False
    return function.namespace not in ("aten", "prim", "prims") or function is torch.ops.aten._print.default


class EffectLog:
    """The results of the calls with effects in one run of a graph."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        self.is_needed = any(may_have_effects(node.target) for node in all_nodes(module))
        self._results: list[Any] = []

    def recording(self) -> AbstractContextManager[Any]:
        return _Recording(self._results) if self.is_needed else nullcontext()

    def replaying(self) -> AbstractContextManager[Any]:
        return _Replaying(self._results) if self.is_needed else nullcontext()


class _Recording(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, results: list[Any]) -> None:
        super().__init__()
        self._results = results

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        if may_have_effects(function):
            self._results.append(_cloned(result))
        return result


class _Replaying(TorchDispatchMode):
    def __init__(self, results: list[Any]) -> None:
        super().__init__()
        self._results = iter(results)

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if may_have_effects(function):
            return _cloned(next(self._results))
        return function(*arguments, **(keywords or {}))


def _cloned(result: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.Tensor.clone, result)
