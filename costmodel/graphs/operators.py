"""The ATen operators that our kernels cover, as formulas.

Each formula takes a `NodeBuilder` and then the operator's own arguments, with a view for each tensor. It returns the
result's value at `builder.indices`. An argument that its signature lacks leaves the call with PyTorch.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

from costmodel.graphs.graph import View, axes_of, views_in
from costmodel.graphs.node_builder import NodeBuilder, NotCovered, Reader, reduction_over
from costmodel.tasks.affine import Affine, Index, plain, row_major, volume
from costmodel.tasks.formula import Position, Reduce, Value, call
from costmodel.tasks.symbols import is_symbolic

MAX_CONCATENATED_TENSORS = 8
MAX_ATTENTION_SCORES = 1 << 26  # our attention stores them, and PyTorch's does not
LOWEST_FLOAT = torch.finfo(torch.float32).min  # a mask may be this low, and only minus infinity hides a whole row
MIN_SOFTMAX_SUM = 1e-30  # a row that is all masked sums to 0, and any other to at least 1
EXACT_EXP = "exp_subnormal"  # a logarithm may follow, which would turn a flushed result into minus infinity
QUICK_EXP = "exp"  # for probabilities that only a GEMM or a sum reads

GEMM_KINDS = frozenset({"linear", "bmm", "baddbmm", "convolution", "attention"})
POINTWISE_KINDS = frozenset({"elementwise", "batch_norm"})
WINDOW_KINDS = frozenset({"convolution", "pool"})

Lowering = Callable[..., Value]


class CoveredOperator(NamedTuple):
    kind: str  # by which the passes know it
    lowering: Lowering


def elementwise(formula: Callable[..., Value]) -> Lowering:
    return lambda builder, *operands: formula(*map(builder.broadcast, operands))


def builtin(name: str) -> Lowering:
    """The lowering of an operator that the expression language has under the same name."""
    return elementwise(lambda *values: call(name, *values))


def add_or_subtract(name: str, reverse: bool = False) -> Lowering:
    def lowering(builder: NodeBuilder, a: Any, b: Any, alpha: float = 1) -> Value:
        left, right = map(builder.broadcast, (b, a) if reverse else (a, b))
        if alpha != 1:
            right = call("mul", right, builder.broadcast(alpha))
        return call(name, left, right)

    return lowering


def clamp(builder: NodeBuilder, x: View, low: Any = None, high: Any = None) -> Value:
    value = builder.broadcast(x)
    if low is not None:
        value = call("maximum", builder.broadcast(low), value)
    if high is not None:
        value = call("minimum", builder.broadcast(high), value)
    return value


def hard_sigmoid(x: Value) -> Value:
    return call("mul", call("minimum", 6, call("maximum", 0, call("add", x, 3))), 1 / 6)


def leaky_relu(x: Value, slope: Value | float = 0.01) -> Value:
    return call("where", call("lt", x, 0), call("mul", x, slope), x)


def gelu(builder: NodeBuilder, x: View, approximate: str = "none") -> Value:
    value = builder.broadcast(x)
    if approximate == "tanh":
        return call("gelu_tanh", value)
    if x.buffer.device.type != "cpu":
        return call("gelu", value)
    # There PyTorch gives NaN for minus infinity, and with AVX-512 for infinity too. Our `gelu` alone gives 0 for minus
    # infinity, which hides an overflow.
    overflow = value if torch.backends.cpu.get_cpu_capability() == "AVX512" else call("minimum", 0, value)
    return call("add", call("gelu", value), call("mul", overflow, 0))


def glu(builder: NodeBuilder, x: View, axis: int = -1) -> Value:
    indices = builder.indices
    axis %= len(indices)
    second_half = plain(indices[axis]).shifted(indices[axis].extent)
    gate = builder.read(x, [*indices[:axis], second_half, *indices[axis + 1 :]])
    return call("mul", builder.read(x, indices), call("sigmoid", gate))


def cat(builder: NodeBuilder, tensors: Sequence[View], axis: int = 0) -> Value:
    """The sum of the parts, each shifted to its place, since a part reads as zero outside itself."""
    parts = [part for part in tensors if part.size]
    if len(parts) > MAX_CONCATENATED_TENSORS:
        raise NotCovered
    indices = builder.indices
    axis %= len(indices)
    # Whole rows, such as the tokens of a key cache, are copied faster by a routine.
    joins_rows = axis == len(indices) - 2 or is_symbolic(indices[axis].extent)
    if len(parts) > 1 and joins_rows and parts[0].buffer.device.type == "cpu":
        raise NotCovered
    start = 0
    values = []
    for part in parts:
        shifted = plain(indices[axis]).shifted(-start)
        values.append(builder.read(part, [*indices[:axis], shifted, *indices[axis + 1 :]]))
        start += part.shape[axis]
    # Subtracting a zero keeps -0.0, and adding one does not.
    return call("neg", reduce(lambda a, b: call("sub", a, b), values[1:], call("neg", values[0])))


def gemm(builder: NodeBuilder, x: View, w: View, bias: View | None = None) -> Value:
    *batch, i, j = builder.indices
    k = Index("k", x.shape[-1])
    builder.operands = (x, w) if bias is None else (x, w, bias)
    total = Reduce("sum", (k,), call("mul", builder.read(x, [*batch, i, k]), builder.read(w, [*batch, k, j])))
    return total if bias is None else call("add", total, builder.broadcast(bias))


def baddbmm(builder: NodeBuilder, addend: View, x: View, w: View, *, beta: float = 1, alpha: float = 1) -> Value:
    if not alpha:  # PyTorch may then skip the product, and any NaN in it
        raise NotCovered
    value = call("mul", gemm(builder, x, w), builder.broadcast(alpha))
    if not beta:
        return value
    return call("add", value, call("mul", builder.broadcast(addend), builder.broadcast(beta)))


def convolution(
    builder: NodeBuilder,
    x: View,
    w: View,
    bias: View | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: Sequence[int],
    groups: int,
) -> Value:
    if transposed:
        raise NotCovered
    image, channel = builder.indices[:2]
    depthwise = groups == x.shape[1] == channel.extent > 1
    out_channel = plain(channel)
    group_start = []  # the terms of its group's first input channel
    if groups > 1 and not depthwise:
        group, member = builder.split(1, groups)
        out_channel = row_major([group, member])
        group_start = [(group, w.shape[1])]
    taps = axes_of(w.shape[2:], "r")
    window = _window(builder, taps, stride, padding, dilation)
    if depthwise:
        summed = taps
        pixel = builder.read(x, [image, out_channel, *window])
        weight = builder.read(w, [out_channel, Affine(), *taps])
    else:
        in_channel = Index("c", w.shape[1])
        summed = (*taps, in_channel)
        pixel = builder.read(x, [image, Affine.of([*group_start, (in_channel, 1)]), *window])
        weight = builder.read(w, [out_channel, in_channel, *taps])
    builder.operands = (x, w) if bias is None else (x, w, bias)
    total = Reduce("sum", summed, call("mul", pixel, weight))
    return total if bias is None else call("add", total, builder.read(bias, [out_channel]))


def max_pool(
    builder: NodeBuilder,
    x: View,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    _ceil_mode: bool = False,
) -> Value:
    return _pool(builder, "max", x, size, stride, padding, dilation)


def average_pool(
    builder: NodeBuilder,
    x: View,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    if ceil_mode or divisor or (any(padding) and not counts_padding):
        raise NotCovered
    return _pool(builder, "mean", x, size, stride, padding, (1,))


def adaptive_average_pool(builder: NodeBuilder, x: View, sizes: Sequence[int]) -> Value:
    """Only where all windows have one size."""
    sides = list(zip(x.shape[-2:], sizes, strict=True))
    if any(given % wanted for given, wanted in sides):
        raise NotCovered
    return average_pool(builder, x, [given // wanted for given, wanted in sides])


def _pool(
    builder: NodeBuilder,
    kind: str,
    x: View,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Value:
    taps = axes_of(_for_each_side(size, 2), "r")
    builder.operands = (x,)
    window = _window(builder, taps, stride or size, padding, dilation)
    return Reduce(kind, taps, builder.read(x, [*builder.indices[:-2], *window]))


def _window(
    builder: NodeBuilder, taps: Sequence[Index], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> list[Affine]:
    """For each spatial axis, the input position that a tap of the window reads."""
    sides = len(taps)
    settings = (_for_each_side(setting, sides) for setting in (stride, padding, dilation))
    return [
        Affine.of([(position, step), (tap, spacing)], -margin)
        for position, tap, step, margin, spacing in zip(builder.indices[-sides:], taps, *settings, strict=True)
    ]


def _for_each_side(setting: Sequence[int], sides: int) -> list[int]:
    """ATen lets one number stand for every side."""
    return list(setting) * sides if len(setting) == 1 else list(setting)


def reduction(kind: str, term: Callable[[Value], Value] = lambda value: value) -> Lowering:
    def lowering(builder: NodeBuilder, x: View, dims: Sequence[int] | None = None, keepdim: bool = False) -> Value:
        rank = len(x.shape)
        if not rank:
            raise NotCovered
        axes = sorted(axis % rank for axis in dims or range(rank))
        result_indices = iter(builder.indices)
        subscripts = [next(result_indices) if keepdim or axis not in axes else Affine() for axis in range(rank)]
        reduced, along = reduction_over(axes, x.shape, subscripts)
        return Reduce(kind, reduced, term(builder.read(x, along)))

    return lowering


def largest_value(builder: NodeBuilder, x: View, axis: int | None = None, keepdim: bool = False) -> Value:
    return reduction("max")(builder, x, None if axis is None else [axis], keepdim)


def vector_norm(
    builder: NodeBuilder, x: View, order: float = 2, dims: Sequence[int] | None = None, keepdim: bool = False
) -> Value:
    # Over one value PyTorch takes no square, which could overflow.
    if order != 2 or x.size == volume(builder.indices):
        raise NotCovered
    return call("sqrt", reduction("sum", partial(call, "square"))(builder, x, dims, keepdim))


def softmax(safe: bool) -> Lowering:
    def lowering(builder: NodeBuilder, x: View, axis: int, _dtype_option: Any = None) -> Value:
        if not x.shape:
            raise NotCovered
        return _softmax(builder, builder.indices, partial(builder.read, x), axis, safe, EXACT_EXP)

    return lowering


def log_softmax(builder: NodeBuilder, x: View, axis: int, _half_to_float: bool) -> Value:
    if not x.shape:
        raise NotCovered
    indices = builder.indices
    reduced, along = reduction_over([axis % len(indices)], x.shape, indices)
    row_max = Reduce("max", reduced, builder.read(x, along))
    shifted = builder.define(indices, call("sub", builder.read(x, indices), row_max))
    return call("sub", shifted(indices), call("log", Reduce("sum", reduced, call(QUICK_EXP, shifted(along)))))


def _softmax(builder: NodeBuilder, indices: Sequence[Index], score: Reader, axis: int, safe: bool, exp: str) -> Value:
    """A safe softmax gives zeros, and not NaN, for a row of minus infinity."""
    reduced, along = reduction_over([axis % len(indices)], [index.extent for index in indices], indices)
    row_max: Value = Reduce("max", reduced, score(along))
    if safe:
        row_max = call("maximum", LOWEST_FLOAT, row_max)
    exponential = builder.define(indices, call(exp, call("sub", score(indices), row_max)))
    row_sum: Value = Reduce("sum", reduced, exponential(along))
    if safe:
        row_sum = call("maximum", MIN_SOFTMAX_SUM, row_sum)
    return call("div", exponential(indices), row_sum)


def layer_norm(
    builder: NodeBuilder, x: View, shape: Sequence[int], weight: View | None, bias: View | None, epsilon: float
) -> Value:
    _, centred, inverse_deviation = _statistics(builder, partial(builder.read, x), len(shape), epsilon)
    return _scaled_and_shifted(call("mul", centred, inverse_deviation), builder.broadcast, weight, bias)


def group_norm(
    builder: NodeBuilder,
    x: View,
    weight: View | None,
    bias: View | None,
    _images: int,
    _channels: int,
    _pixels: int,
    groups: int,
    epsilon: float,
) -> Value:
    channel = row_major(builder.split(1, groups))
    indices = builder.indices
    grouped = builder.define(indices, builder.read(x, [indices[0], channel, *indices[3:]]))
    mean, centred, inverse_deviation = _statistics(builder, grouped, len(indices) - 2, epsilon)
    if weight is None:
        value = call("mul", centred, inverse_deviation)
    else:  # PyTorch scales the value and the mean apart, so an infinite weight may give NaN
        scale = call("mul", inverse_deviation, builder.read(weight, [channel]))
        value = call("sub", call("mul", grouped(indices), scale), call("mul", mean, scale))
    return value if bias is None else call("add", value, builder.read(bias, [channel]))


def _statistics(builder: NodeBuilder, x: Reader, axes: int, epsilon: float) -> tuple[Value, Value, Value]:
    """Along so many of the last axes: the mean, each value less the mean, and 1 over the standard deviation."""
    indices = builder.indices
    shape = [index.extent for index in indices]
    reduced, along = reduction_over(range(len(indices) - axes, len(indices)), shape, indices)
    mean = Reduce("mean", reduced, x(along))
    centred = builder.define(indices, call("sub", x(indices), mean))
    variance = Reduce("mean", reduced, call("square", centred(along)))
    return mean, centred(indices), call("rsqrt", call("add", variance, epsilon))


def _scaled_and_shifted(value: Value, read: Callable[[View], Value], weight: View | None, bias: View | None) -> Value:
    if weight is not None:
        value = call("mul", value, read(weight))
    if bias is not None:
        value = call("add", value, read(bias))
    return value


def batch_norm_scale(weight: torch.Tensor | None, variance: torch.Tensor, epsilon: float) -> torch.Tensor:
    scale = (variance.float() + epsilon).rsqrt()
    if weight is not None:
        scale = scale * weight
    return scale.to(variance.dtype)


def batch_norm_shift(bias: torch.Tensor | None, mean: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return -mean * scale if bias is None else torch.addcmul(bias, mean, scale, value=-1)


def batch_norm(
    builder: NodeBuilder,
    x: View,
    weight: View | None,
    bias: View | None,
    mean: View | None,
    variance: View | None,
    *settings: Any,
) -> Value:
    """A scale and a shift for each channel. In each of ATen's variants, the last setting is epsilon."""
    # Without running statistics, as in an instance norm, it takes those of the batch.
    if not isinstance(mean, View) or not isinstance(variance, View) or mean.buffer.dtype != x.buffer.dtype:
        raise NotCovered
    epsilon = settings[-1]
    channel = builder.indices[1:2]
    value = builder.read(x, builder.indices)
    if all(view.buffer.static for view in views_in([weight, bias, mean, variance])):
        scale = builder.derive(batch_norm_scale, mean.shape, weight, variance, epsilon)
        shift = builder.derive(batch_norm_shift, mean.shape, bias, mean, scale)
        builder.operands = (x, scale)
        return call("add", call("mul", value, builder.read(scale, channel)), builder.read(shift, channel))
    # Deriving the two at each call would take several launches, so the kernel does it.
    inverse_deviation = call("rsqrt", call("add", builder.read(variance, channel), epsilon))
    value = call("mul", call("sub", value, builder.read(mean, channel)), inverse_deviation)
    return _scaled_and_shifted(value, lambda view: builder.read(view, channel), weight, bias)


def attention(
    builder: NodeBuilder,
    q: View,
    k: View,
    v: View,
    _dropout: float = 0,
    causal: bool = False,
    *,
    attn_mask: View | None = None,
    scale: float | None = None,
) -> Value:
    *batch, i, d = builder.indices
    j = Index("j", k.shape[-2])
    depth = Index("k", q.shape[-1])
    shares_heads = not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]
    if shares_heads or math.prod(q.shape[:-1]) * j.extent > MAX_ATTENTION_SCORES:
        raise NotCovered
    pair = (*batch, i, j)
    terms = call("mul", builder.read(q, [*batch, i, depth]), builder.read(k, [*batch, j, depth]))
    score = call("mul", Reduce("sum", (depth,), terms), depth.extent**-0.5 if scale is None else scale)
    if attn_mask is not None:
        score = call("add", score, builder.broadcast(attn_mask, pair))
    if causal:
        score = call("where", call("le", Position(plain(j)), Position(plain(i))), score, -math.inf)
    scores = builder.define(pair, score)
    probabilities = builder.define(pair, _softmax(builder, pair, scores, -1, safe=True, exp=QUICK_EXP))
    return Reduce("sum", (j,), call("mul", probabilities(pair), builder.read(v, [*batch, j, d])))


def cuda_attention(
    builder: NodeBuilder,
    q: View,
    k: View,
    v: View,
    mask: View | None,
    _compute_log_sum_exp: bool,
    dropout: float = 0,
    causal: bool = False,
    _return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> Value:
    return attention(builder, q, k, v, dropout, causal, attn_mask=mask, scale=scale)


ELEMENTWISE: dict[str, Lowering] = {
    **{name: builtin(name) for name in ("mul", "div", "pow", "neg", "abs", "sqrt", "rsqrt", "log", "tanh")},
    **{name: builtin(name) for name in ("erf", "sigmoid", "relu", "silu", "maximum", "minimum")},
    "exp": builtin(EXACT_EXP),
    "add": add_or_subtract("add"),
    "sub": add_or_subtract("sub"),
    "rsub": add_or_subtract("sub", reverse=True),
    "reciprocal": elementwise(lambda x: call("div", 1, x)),
    "gelu": gelu,
    "clamp": clamp,
    "clamp_min": clamp,
    "hardtanh": lambda builder, x, low=-1, high=1: clamp(builder, x, low, high),
    "hardsigmoid": elementwise(hard_sigmoid),
    "hardswish": elementwise(lambda x: call("mul", x, hard_sigmoid(x))),
    "leaky_relu": elementwise(leaky_relu),
    "clone": lambda builder, x, memory_format=None: builder.broadcast(x),
    "glu": glu,
    "cat": cat,
}
# By ATen's name.
OPERATORS: dict[str, CoveredOperator] = {
    **{name: CoveredOperator("elementwise", lowering) for name, lowering in ELEMENTWISE.items()},
    "mm": CoveredOperator("linear", gemm),
    "addmm": CoveredOperator("linear", lambda builder, bias, x, w: gemm(builder, x, w, bias)),
    "bmm": CoveredOperator("bmm", gemm),
    "baddbmm": CoveredOperator("baddbmm", baddbmm),
    "convolution": CoveredOperator("convolution", convolution),
    "max_pool2d_with_indices": CoveredOperator("pool", max_pool),
    "avg_pool2d": CoveredOperator("pool", average_pool),
    "_adaptive_avg_pool2d": CoveredOperator("pool", adaptive_average_pool),
    "mean": CoveredOperator("reduction", reduction("mean")),
    "sum": CoveredOperator("reduction", reduction("sum")),
    "amax": CoveredOperator("reduction", reduction("max")),
    "amin": CoveredOperator("reduction", reduction("min")),
    "max": CoveredOperator("reduction", largest_value),
    "linalg_vector_norm": CoveredOperator("reduction", vector_norm),
    "_log_softmax": CoveredOperator("reduction", log_softmax),
    "_softmax": CoveredOperator("softmax", softmax(safe=False)),
    "_safe_softmax": CoveredOperator("softmax", softmax(safe=True)),
    "native_layer_norm": CoveredOperator("norm", layer_norm),
    "native_group_norm": CoveredOperator("norm", group_norm),
    "native_batch_norm": CoveredOperator("batch_norm", batch_norm),
    "_native_batch_norm_legit": CoveredOperator("batch_norm", batch_norm),
    "_native_batch_norm_legit_no_training": CoveredOperator("batch_norm", batch_norm),
    "cudnn_batch_norm": CoveredOperator("batch_norm", batch_norm),
    "_scaled_dot_product_flash_attention_for_cpu": CoveredOperator("attention", attention),
    "_scaled_dot_product_flash_attention": CoveredOperator("attention", attention),
    "_scaled_dot_product_efficient_attention": CoveredOperator("attention", cuda_attention),
    "_scaled_dot_product_cudnn_attention": CoveredOperator("attention", cuda_attention),
}
