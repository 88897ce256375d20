"""What ATen's operations mean, as formulas. Each function takes a sketch and the operation's own arguments."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch

from costmodel.graphs.graph import View, axes_of
from costmodel.graphs.sketch import NotCovered, Place, Sketch
from costmodel.tasks.affine import Affine, Index, plain
from costmodel.tasks.formula import Position, Reduce, Value, call

MOST_JOINED = 8
MOST_SCORES = 1 << 26  # our attention stores them, and PyTorch's does not
LOWEST = -3e38

Meaning = Callable[..., Value]


def elementwise(meaning: Callable[..., Value]) -> Meaning:
    return lambda s, *operands: meaning(*map(s.broadcast, operands))


def function(name: str) -> Meaning:
    return elementwise(lambda *values: call(name, *values))


def scaled(name: str, reverse: bool = False) -> Meaning:
    def meaning(s: Sketch, a: Any, b: Any, alpha: float = 1) -> Value:
        a, b = map(s.broadcast, (b, a) if reverse else (a, b))
        return call(name, a, b if alpha == 1 else call("mul", b, s.broadcast(alpha)))

    return meaning


def clamped(x: Value, low: Value | float | None, high: Value | float | None) -> Value:
    x = x if low is None else call("maximum", low, x)
    return x if high is None else call("minimum", high, x)


def clamp(s: Sketch, x: View, low: Any = None, high: Any = None) -> Value:
    low, high = (None if end is None else s.broadcast(end) for end in (low, high))
    return clamped(s.broadcast(x), low, high)


def hard_sigmoid(x: Value) -> Value:
    return call("mul", clamped(call("add", x, 3), 0, 6), 1 / 6)


def cat(s: Sketch, parts: Sequence[View], axis: int = 0) -> Value:
    parts, axis, start, values = [part for part in parts if math.prod(part.shape)], axis % len(s.out), 0, []
    if len(parts) > MOST_JOINED:
        raise NotCovered
    for part in parts:
        values.append(s.read(part, [*s.out[:axis], plain(s.out[axis]).shifted(-start), *s.out[axis + 1 :]]))
        start += part.shape[axis]
    return reduce(lambda a, b: call("add", a, b), values)


def product(s: Sketch, x: View, w: View, bias: View | None = None) -> Value:
    (*batch, i, j), k = s.out, Index("k", x.shape[-1])
    s.operands = (x, w) if bias is None else (x, w, bias)
    total = Reduce("sum", (k,), call("mul", s.read(x, [*batch, i, k]), s.read(w, [*batch, k, j])))
    return total if bias is None else call("add", total, s.broadcast(bias))


def _windows(s: Sketch, taps: Sequence[Index], *settings: Sequence[int]) -> list[Affine]:
    """The settings are the stride, the padding and the dilation, each for every side or once for all."""
    each = [list(setting) * (len(taps) // len(setting)) for setting in settings]
    sides = zip(s.out[-len(taps) :], taps, *each, strict=True)
    return [Affine.of([(at, stride), (tap, dilation)], -padding) for at, tap, stride, padding, dilation in sides]


def convolution(
    s: Sketch,
    x: View,
    w: View,
    bias: View | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    _: Any,
    groups: int,
) -> Value:
    (image, output, *_sides), taps, channel = s.out, axes_of(w.shape[2:], "r"), Index("c", w.shape[1])
    depthwise = groups == x.shape[1] == output.extent > 1
    if transposed or (groups > 1 and not depthwise):
        raise NotCovered
    pixel = s.read(x, [image, output if depthwise else channel, *_windows(s, taps, stride, padding, dilation)])
    weight = s.read(w, [output, Affine() if depthwise else channel, *taps])
    total = Reduce("sum", taps if depthwise else (*taps, channel), call("mul", pixel, weight))
    s.operands = (x, w) if bias is None else (x, w, bias)
    return total if bias is None else call("add", total, s.read(bias, [output]))


def _pool(s: Sketch, kind: str, x: View, size: Any, stride: Any, padding: Any, dilation: Any = (1,)) -> Value:
    taps, s.operands = axes_of(list(size) * (2 // len(size)), "r"), (x,)
    return Reduce(kind, taps, s.read(x, [*s.out[:-2], *_windows(s, taps, stride or size, padding, dilation)]))


def max_pool(
    s: Sketch, x: View, size: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), _: bool = False
) -> Value:
    return _pool(s, "max", x, size, stride, padding, dilation)


def average_pool(
    s: Sketch,
    x: View,
    size: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil: bool = False,
    with_padding: bool = True,
    divisor: Any = None,
) -> Value:
    if ceil or divisor or (any(padding) and not with_padding):
        raise NotCovered
    return _pool(s, "mean", x, size, stride, padding)


def reduction(kind: str) -> Meaning:
    def meaning(s: Sketch, x: View, given: Any = None, kept: bool = False) -> Value:
        if not x.shape:
            raise NotCovered
        axes, rest = sorted(axis % len(x.shape) for axis in given or range(len(x.shape))), iter(s.out)
        indices, places = s.reduced(
            axes, x.shape, [next(rest) if kept or a not in axes else Affine() for a in range(len(x.shape))]
        )
        return Reduce(kind, indices, s.read(x, places))

    return meaning


def _softmax(
    s: Sketch, indices: Sequence[Index], score: Callable[[Sequence[Place]], Value], axis: int, safe: bool
) -> Value:
    """A safe one gives zeros for a row that is all masked."""
    own, along = s.reduced([axis % len(indices)], [index.extent for index in indices], indices)
    top: Value = Reduce("max", own, score(along))
    raised = s.define(indices, call("exp", call("sub", score(indices), call("maximum", LOWEST, top) if safe else top)))
    total: Value = Reduce("sum", own, raised(along))
    return call("div", raised(indices), call("maximum", 1e-30, total) if safe else total)


def softmax(safe: bool) -> Meaning:
    def meaning(s: Sketch, x: View, axis: int, _: Any = None) -> Value:
        if not x.shape:
            raise NotCovered
        return _softmax(s, s.out, lambda places: s.read(x, places), axis, safe)

    return meaning


def layer_norm(s: Sketch, x: View, shape: Sequence[int], weight: Any, bias: Any, epsilon: float) -> Value:
    own, along = s.reduced(range(len(s.out) - len(shape), len(s.out)), x.shape, s.out)
    centred = s.define(s.out, call("sub", s.read(x, s.out), Reduce("mean", own, s.read(x, along))))
    value = call(
        "mul", centred(s.out), call("rsqrt", call("add", Reduce("mean", own, call("square", centred(along))), epsilon))
    )
    value = value if weight is None else call("mul", value, s.broadcast(weight))
    return value if bias is None else call("add", value, s.broadcast(bias))


def batch_norm_scale(weight: Any, variance: torch.Tensor, epsilon: float) -> torch.Tensor:
    return ((variance.float() + epsilon).rsqrt() * (1 if weight is None else weight)).to(variance.dtype)


def batch_norm_shift(bias: Any, mean: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return -mean * scale if bias is None else torch.addcmul(bias, mean, scale, value=-1)


def batch_norm(s: Sketch, x: View, weight: Any, bias: Any, mean: View, variance: View, *rest: Any) -> Value:
    if mean.buffer.dtype != x.buffer.dtype:
        raise NotCovered
    scale = s.derive(batch_norm_scale, mean.shape, weight, variance, rest[-1])
    shift, s.operands = s.derive(batch_norm_shift, mean.shape, bias, mean, scale), (x, scale)
    return call("add", call("mul", s.read(x, s.out), s.read(scale, s.out[1:2])), s.read(shift, s.out[1:2]))


def attention(
    s: Sketch,
    q: View,
    k: View,
    v: View,
    _: float = 0,
    causal: bool = False,
    *,
    attn_mask: Any = None,
    scale: float | None = None,
) -> Value:
    (*batch, i, d), j, depth = s.out, Index("j", k.shape[-2]), Index("k", q.shape[-1])
    if not q.shape[:-2] == k.shape[:-2] == v.shape[:-2] or math.prod(q.shape[:-1]) * j.extent > MOST_SCORES:
        raise NotCovered
    pair, terms = (*batch, i, j), call("mul", s.read(q, [*batch, i, depth]), s.read(k, [*batch, j, depth]))
    score = call("mul", Reduce("sum", (depth,), terms), depth.extent**-0.5 if scale is None else scale)
    score = score if attn_mask is None else call("add", score, s.broadcast(attn_mask, pair))
    if causal:
        score = call("where", call("le", Position(plain(j)), Position(plain(i))), score, -math.inf)
    shares = s.define(pair, _softmax(s, pair, s.define(pair, score), -1, safe=attn_mask is not None))
    return Reduce("sum", (j,), call("mul", shares(pair), s.read(v, [*batch, j, d])))


def cuda_attention(
    s: Sketch,
    q: View,
    k: View,
    v: View,
    mask: Any,
    _: bool,
    dropout: float = 0,
    causal: bool = False,
    *_rest: Any,
    scale: float | None = None,
) -> Value:
    return attention(s, q, k, v, dropout, causal, attn_mask=mask, scale=scale)


ELEMENTWISE: dict[str, Meaning] = {
    **{name: function(name) for name in ("mul", "div", "pow", "neg", "abs", "sqrt", "rsqrt", "exp", "log", "tanh")},
    **{name: function(name) for name in ("erf", "sigmoid", "relu", "silu", "maximum", "minimum")},
    "add": scaled("add"),
    "sub": scaled("sub"),
    "rsub": scaled("sub", reverse=True),
    "reciprocal": elementwise(lambda x: call("div", 1, x)),
    "gelu": lambda s, x, approximate="none": call("gelu_tanh" if approximate == "tanh" else "gelu", s.broadcast(x)),
    "clamp": clamp,
    "clamp_min": clamp,
    "hardtanh": lambda s, x, low=-1, high=1: clamp(s, x, low, high),
    "hardsigmoid": elementwise(hard_sigmoid),
    "hardswish": elementwise(lambda x: call("mul", x, hard_sigmoid(x))),
    "leaky_relu": elementwise(lambda x, slope=0.01: call("where", call("lt", x, 0), call("mul", x, slope), x)),
    "clone": lambda s, x, memory_format=None: s.broadcast(x),
    "cat": cat,
}
# By ATen's name: the kind of operation, and its meaning.
OPERATORS: dict[str, tuple[str, Meaning]] = {
    **{name: ("elementwise", meaning) for name, meaning in ELEMENTWISE.items()},
    "mm": ("linear", product),
    "addmm": ("linear", lambda s, bias, x, w: product(s, x, w, bias)),
    "bmm": ("bmm", product),
    "convolution": ("convolution", convolution),
    "max_pool2d_with_indices": ("pool", max_pool),
    "avg_pool2d": ("pool", average_pool),
    **{name: ("reduction", reduction(kind)) for name, kind in (("mean", "mean"), ("sum", "sum"), ("amax", "max"))},
    "_softmax": ("softmax", softmax(safe=False)),
    "_safe_softmax": ("softmax", softmax(safe=True)),
    "native_layer_norm": ("norm", layer_norm),
    **dict.fromkeys(
        ("native_batch_norm", "_native_batch_norm_legit_no_training", "_native_batch_norm_legit", "cudnn_batch_norm"),
        ("batch_norm", batch_norm),
    ),
    "_scaled_dot_product_flash_attention_for_cpu": ("attention", attention),
    "_scaled_dot_product_flash_attention": ("attention", attention),
    "_scaled_dot_product_efficient_attention": ("attention", cuda_attention),
    "_scaled_dot_product_cudnn_attention": ("attention", cuda_attention),
}
PRODUCTS = frozenset({"linear", "bmm", "convolution", "attention"})
