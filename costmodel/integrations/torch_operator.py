"""The operator `costmodel::kernel`, which stands for a tuned kernel in compiled, exported and traced graphs.

It is functional: an in-out tensor comes back as a new one, which the graph then copies into the old. This module is
imported with PyTorch, so it imports little else until a kernel has to be loaded.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active as is_transforming
from torch._C import _is_tracing as is_jit_tracing
from torch._C import _len_torch_dispatch_stack as dispatch_mode_count
from torch.compiler import is_dynamo_compiling

from costmodel.programs import traceable
from costmodel.programs.traceable import Traceable

_kernels: dict[str, Traceable] = {}  # they stay, since a CUDA graph may outlive its module and use their workspaces


def is_traced(arrays: Sequence[Any]) -> bool:
    """Whether something records this thread's operators, and would miss a plain call on these arrays."""
    if is_dynamo_compiling() or is_jit_tracing() or dispatch_mode_count():
        return any(isinstance(array, torch.Tensor) for array in arrays)
    return is_transforming() and any(map(_is_functional, arrays))


def call_operator(kernel: Traceable, arrays: Sequence[Any]) -> list[Any]:
    """Has the results and the effects of `kernel.run(arrays)`."""
    device = next(array.device for array in arrays if isinstance(array, torch.Tensor))
    inputs = [_as_tensor(kernel, position, array, device) for position, array in enumerate(arrays)]
    outputs = torch.ops.costmodel.kernel(kernel.key, kernel.description, inputs)
    if isinstance(arrays[0], torch.Tensor):
        results: list[Any] = list(outputs)
    elif torch.jit.is_tracing():
        raise TypeError("a trace cannot follow NumPy results; give the kernel a tensor as its first input")
    else:
        results = [output.cpu().numpy() for output in outputs]
    for input_position, result_position in kernel.updated:
        original = arrays[input_position]
        if not isinstance(original, torch.Tensor):
            raise TypeError("a graph can update only tensors; give the kernel a tensor for each in-out array")
        traceable.require_no_gradient(original)
        results[result_position] = original.copy_(outputs[result_position])
    return results


def _is_functional(array: Any) -> bool:
    """The memory of a tensor under `torch.func.functionalize` does not hold its values."""
    return isinstance(array, torch.Tensor) and torch._is_functional_tensor(array)


def _as_tensor(kernel: Traceable, position: int, argument: Any, device: torch.device) -> torch.Tensor:
    if isinstance(argument, torch.Tensor):
        return argument
    if type(argument) in (int, float, torch.SymInt, torch.SymFloat) and position < len(kernel.input_dtypes):
        dtype = getattr(torch, kernel.input_dtypes[position])
        if dtype.is_floating_point:
            return torch.ones((), dtype=dtype, device=device) * argument  # it need not be a constant of the graph
    return torch.as_tensor(argument, device=device)


def _run(key: str, description: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    kernel = _kernel(key, description)
    for position, _ in kernel.updated:
        inputs[position] = inputs[position].detach().clone(memory_format=torch.contiguous_format)
    return kernel.run(inputs)


def _fake_run(key: str, description: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    types = _kernel(key, description).result_types(inputs)
    return [inputs[0].new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in types]


def _kernel(key: str, description: str) -> Traceable:
    if key not in _kernels:
        _kernels[key] = traceable.LIVE.get(key) or _load(description)
    return _kernels[key]


def _load(description: str) -> Traceable:
    from costmodel.dispatch.dynamic_kernel import load_dynamic_kernel
    from costmodel.programs.callable import load_kernel

    loaders: dict[str, Callable[[str], Traceable]] = {"tuned": load_kernel, "dynamic": load_dynamic_kernel}
    with traceable.reading(description) as fields:
        load = loaders[fields["kind"]]
    return load(description)


# `torch.library.custom_op` would import Dynamo at the first call, which takes seconds.
_library = torch.library.Library("costmodel", "DEF")
_library.define(
    "kernel(str key, str description, Tensor[] inputs) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_contiguous_strides),
)
_library.impl("kernel", _run, "CompositeExplicitAutograd")
_library.impl("kernel", torch.library.fallthrough_kernel, "Autograd")  # as in a plain call, no gradients are tracked
torch.library.register_fake("costmodel::kernel", _fake_run, lib=_library)

traceable.call_operator = call_operator
traceable.is_traced = is_traced
