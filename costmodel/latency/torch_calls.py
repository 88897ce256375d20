"""The call of PyTorch that runs a library kernel, and its inputs."""

import math
from collections.abc import Callable
from functools import partial, singledispatch
from typing import Any

import torch
from torch.nn import functional

from costmodel.kernels.library import (
    Attention,
    Convolution,
    Elementwise,
    Gemm,
    LibraryKernel,
    Pooling,
    RowWise,
    WindowKernel,
)
from costmodel.tasks.errors import TaskError

TORCH_DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "tfloat32": torch.float32,
    "float64": torch.float64,
}
UNARY: dict[str, Callable[..., torch.Tensor]] = {
    "copy": partial(torch.clone, memory_format=torch.contiguous_format),
    "add": partial(torch.add, other=0.5),
    "mul": partial(torch.mul, other=0.5),
    "div": partial(torch.div, other=3),
    "pow": partial(torch.pow, exponent=3),
    "relu": torch.relu,
    "gelu": functional.gelu,
    "tanh": torch.tanh,
}
BINARY: dict[str, Callable[..., torch.Tensor]] = {"add": torch.add, "mul": torch.mul, "div": torch.div}

Random = Callable[..., torch.Tensor]  # from sizes to a tensor of random values
TorchCall = partial[torch.Tensor]


def torch_call(kernel: LibraryKernel, device: str) -> TorchCall:
    """Makes inputs on the device, and returns a function of no arguments that runs the kernel on them."""
    if kernel.dtype not in TORCH_DTYPES:
        raise TaskError(f"PyTorch's kernels are timed in {', '.join(TORCH_DTYPES)}, not in {kernel.dtype}")
    # Random values, since zeros draw less power and so run at a higher clock.
    return _call(kernel, partial(torch.randn, dtype=TORCH_DTYPES[kernel.dtype], device=device))


@singledispatch
def _call(kernel: LibraryKernel, random: Random) -> TorchCall:
    raise TaskError(f"{kernel.name} has no call in PyTorch")


@_call.register
def _gemm(kernel: Gemm, random: Random) -> TorchCall:
    batch = (kernel.batch,) if kernel.batch > 1 else ()
    left = random(*batch, kernel.k, kernel.m).mT if kernel.layout[0] == "t" else random(*batch, kernel.m, kernel.k)
    right = random(*batch, kernel.n, kernel.k).mT if kernel.layout[1] == "t" else random(*batch, kernel.k, kernel.n)
    if kernel.bias:
        return partial(torch.baddbmm if batch else torch.addmm, random(kernel.n), left, right)
    return partial(torch.matmul, left, right)


def _images(kernel: WindowKernel, random: Random) -> torch.Tensor:
    return _in_format(random(kernel.batch, kernel.channels, kernel.height, kernel.width), kernel)


def _in_format(tensor: torch.Tensor, kernel: WindowKernel) -> torch.Tensor:
    return tensor.to(memory_format=torch.channels_last) if kernel.channels_last else tensor


@_call.register
def _convolution(kernel: Convolution, random: Random) -> TorchCall:
    weight = _in_format(random(kernel.outputs, kernel.channels // kernel.groups, *kernel.filter), kernel)
    bias = random(kernel.outputs) if kernel.bias else None
    window = kernel.stride, kernel.padding, kernel.dilation
    return partial(functional.conv2d, _images(kernel, random), weight, bias, *window, kernel.groups)


@_call.register
def _pooling(kernel: Pooling, random: Random) -> TorchCall:
    if kernel.dilation != (1, 1):
        raise TaskError(f"{kernel.name}: pooling is timed without dilation")
    pool = functional.max_pool2d if kernel.operator == "maxpool" else functional.avg_pool2d
    return partial(pool, _images(kernel, random), kernel.filter, kernel.stride, kernel.padding)


@_call.register
def _attention(kernel: Attention, random: Random) -> TorchCall:
    if kernel.window or kernel.float8_cache or kernel.updates_cache:
        raise TaskError(f"{kernel.name}: PyTorch's attention has no window, and keeps no cache")
    query = random(kernel.batch, kernel.heads, kernel.queries, kernel.depth)
    key = random(kernel.batch, kernel.key_heads or kernel.heads, kernel.keys, kernel.depth)
    options: dict[str, Any] = {"is_causal": kernel.causal, "enable_gqa": bool(kernel.key_heads)}
    return partial(functional.scaled_dot_product_attention, query, key, random(*key.shape), **options)


@_call.register
def _row_wise(kernel: RowWise, random: Random) -> TorchCall:
    rows = random(kernel.rows, kernel.columns)
    if kernel.operator == "layernorm":
        return partial(functional.layer_norm, rows, (kernel.columns,), random(kernel.columns), random(kernel.columns))
    if kernel.operator == "rmsnorm":
        return partial(functional.rms_norm, rows, (kernel.columns,), random(kernel.columns))
    return partial(torch.softmax if kernel.operator == "softmax" else torch.sum, rows, -1)


@_call.register
def _elementwise(kernel: Elementwise, random: Random) -> TorchCall:
    """A strided operand is broadcast along the rows if there is one, and otherwise has gaps between its rows."""
    rows, columns = kernel.rows, kernel.columns
    if kernel.strided and rows == 1:
        rows = math.gcd(columns, 1 << columns.bit_length() // 2)
        columns //= rows
    if kernel.inputs < 0.5:
        return partial(torch.ones_like, random(rows, columns))
    if kernel.operator in BINARY and kernel.inputs > 1.5:
        other = random(rows, 2 * columns)[:, :columns] if kernel.strided else random(rows, columns)
        return partial(BINARY[kernel.operator], random(rows, columns), other)
    if kernel.operator in BINARY and kernel.strided:
        return partial(BINARY[kernel.operator], random(rows, columns), random(columns))
    source = random(rows, 2 * columns)[:, :columns] if kernel.strided else random(rows, columns)
    return partial(UNARY[kernel.operator], source)
