"""What tells apart the calls of one of Dynamo's graphs that need different compiled graphs.

Dynamo's guards already hold the dtypes, the devices, the static shapes, which arguments are one tensor, and the global
state: gradients, autocast, the default dtype and the number of threads. A key has what they let vary but a trace fixes.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from costmodel.graphs.side_effects import all_nodes

READ_A_NUMBER = ("item", "_local_scalar_dense")
READ_THE_STORAGE_OFFSET = ("as_strided", "storage_offset", "sym_storage_offset")
# What these read differs between calls with equal keys.
READ_THE_IDENTITY = ("data_ptr", "const_data_ptr", "_tensor_version", "is_set_to", "is_pinned", "is_shared")
# The functions of these packages depend on their arguments alone.
TRUSTED_PACKAGES = ("torch", "builtins", "math", "operator", "_operator", "einops")


class CallKeys:
    """Makes the key of each call of one graph. `weights` are the positions of its parameters and buffers."""

    def __init__(self, module: torch.fx.GraphModule, weights: frozenset[int]) -> None:
        nodes = all_nodes(module)
        self.obstacle = next(filter(None, map(_hidden_dependence, nodes)), None)  # to any key
        self.reads_offsets = any(_target_name(node).startswith(READ_THE_STORAGE_OFFSET) for node in nodes)
        self.scalars: list[int] = []  # Dynamo passes a Python float that varies as a tensor, and reads it with `item`
        self._varying: list[int] = []
        self._offsets: list[int] = []
        for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
            example = node.meta.get("example_value")
            if any(_target_name(user) in READ_A_NUMBER for user in node.users):
                self.scalars.append(position)
            if position not in weights or example is None or has_free_symbols(example):
                self._varying.append(position)
            if self.reads_offsets and isinstance(example, torch.Tensor):
                self._offsets.append(position)

    def key(self, arguments: Sequence[Any]) -> Hashable:
        return (
            *[_described(arguments[position]) for position in self._varying],
            *[arguments[position].storage_offset() for position in self._offsets],
            self.numbers(arguments),
        )

    def numbers(self, arguments: Sequence[Any]) -> Hashable:
        """The part of a key that even a graph with symbolic sizes fixes."""
        return tuple(repr(arguments[position].item()) for position in self.scalars)


def transform_obstacle(arguments: Sequence[Any]) -> str | None:
    """Why PyTorch must see each operator of this call, if it must. Our kernels would bypass it."""
    if torch.is_grad_enabled() and any(getattr(argument, "requires_grad", False) for argument in arguments):
        return "gradients are needed; infer under torch.no_grad()"
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return "it is called under vmap, grad or forward-mode differentiation"
    if torch._C._len_torch_dispatch_stack():
        return "it is called under a dispatch mode"
    return None


def _hidden_dependence(node: torch.fx.Node) -> str | None:
    """Why a node may depend on something that neither a guard, nor a key, nor a trace can see."""
    name = _target_name(node)
    if name in READ_THE_IDENTITY:
        return f"it reads a tensor's {name}"
    if node.meta.get("unbacked_bindings") and name not in READ_A_NUMBER:
        return f"the size or value that {name} gives depends on the data"
    if node.op == "call_module":
        return "it calls a module that Dynamo did not trace"
    if getattr(node.target, "namespace", None) == "streams" or isinstance(node.meta.get("example_value"), torch.Stream):
        return "it uses streams"
    package = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    if node.op == "call_function" and package not in TRUSTED_PACKAGES:
        return f"it calls {name}, which Dynamo did not trace"
    return None


def _described(argument: Any) -> Hashable:
    if isinstance(argument, torch.Tensor):
        if argument.layout != torch.strided or argument.is_nested:
            return None  # tracing refuses it
        return argument.shape, argument.stride()
    # As numbers, 0.0 equals -0.0 and NaN differs from itself.
    return repr(argument) if isinstance(argument, float) else argument


def _target_name(node: torch.fx.Node) -> str:
    if node.op not in ("call_function", "call_method"):
        return ""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]
