"""The loops of operators that fill, copy, convert or join tensors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from costmodel.graphs.node_builder import NotCovered
from costmodel.graphs.routines.interface import Strided
from costmodel.graphs.routines.loops import Loop, LoopsOf, assignment, axis_of, unsqueezed, with_axis
from costmodel.tasks.symbols import maximum


def assign(result: Strided, value: Any, **options: Any) -> list[Loop]:
    """The options, such as a dtype and a memory format, have already shaped the result."""
    if options.get("pin_memory"):
        raise NotCovered
    return [assignment(result, value)]


def filled_with(number: int) -> LoopsOf:
    return lambda result, *_templates, **options: assign(result, number, **options)


def fill(result: Strided, _template: Any, value: Any, **options: Any) -> list[Loop]:
    if isinstance(value, Strided) and value.dtype != result.dtype:  # PyTorch raises if it does not fit
        raise NotCovered
    return assign(result, value, **options)


def cat(result: Strided, tensors: Sequence[Strided], dim: int = 0) -> list[Loop]:
    axis = axis_of(result, dim)
    loops = []
    start = 0
    for part in tensors:
        if len(part.shape) == len(result.shape):  # any other has the shape (0,), which PyTorch skips
            loops.append(assignment(_narrowed(result, axis, start, part.shape[axis]), part))
            start += part.shape[axis]
    return loops


def stack(result: Strided, tensors: Sequence[Strided], dim: int = 0) -> list[Loop]:
    return cat(result, [unsqueezed(part, axis_of(result, dim)) for part in tensors], dim)


def constant_pad(result: Strided, x: Strided, padding: Sequence[int], value: Any = 0) -> list[Loop]:
    if any(margin < 0 for margin in padding):
        raise NotCovered
    shift = sum(margin * stride for margin, stride in zip(padding[::2], reversed(result.strides), strict=False))
    return [assignment(result, value), assignment(replace(result, shape=x.shape, offset=result.offset + shift), x)]


def repeat(result: Strided, x: Strided, repeats: Sequence[int]) -> list[Loop]:
    """Each axis of the result becomes two, of which the outer counts the repeats."""
    while len(x.shape) < len(repeats):
        x = unsqueezed(x, 0)
    for axis in reversed(range(len(repeats))):
        size = x.shape[axis]
        stride = result.strides[axis]
        result = with_axis(result, axis, (repeats[axis], size), (size * stride, stride))
        x = unsqueezed(x, axis)
    return [assignment(result, x)]


def flip(result: Strided, x: Strided, dims: Sequence[int]) -> list[Loop]:
    for dim in dims:
        axis = axis_of(x, dim)
        x = _narrowed(x, axis, x.shape[axis] - 1, x.shape[axis], step=-1)
    return [assignment(result, x)]


def roll(result: Strided, x: Strided, shifts: Sequence[int], dims: Sequence[int] = ()) -> list[Loop]:
    """Each axis cuts every piece in two, which change places."""
    axes = [axis_of(x, dim) for dim in dims]
    if len(set(axes)) != len(shifts) or not all(x.shape):
        raise NotCovered
    pieces = [(result, x)]
    for axis, shift in zip(axes, shifts, strict=True):
        wrapped = shift % x.shape[axis]
        rest = x.shape[axis] - wrapped
        pieces = [
            (_narrowed(target, axis, to, length), _narrowed(source, axis, start, length))
            for target, source in pieces
            for to, start, length in ((0, rest, wrapped), (wrapped, 0, rest))
        ]
    return [assignment(target, source) for target, source in pieces]


def slice_scatter(
    result: Strided, base: Strided, part: Strided, dim: int = 0, start: Any = None, _end: Any = None, step: int = 1
) -> list[Loop]:
    axis = axis_of(base, dim)
    if start is None:
        start = 0
    elif start < 0:
        start = maximum(0, start + base.shape[axis])
    return [assignment(result, base), assignment(_narrowed(result, axis, start, part.shape[axis], step), part)]


def select_scatter(result: Strided, base: Strided, part: Strided, dim: int, index: int) -> list[Loop]:
    return slice_scatter(result, base, unsqueezed(part, axis_of(base, dim)), dim, index)


def _narrowed(tensor: Strided, axis: int, start: int, length: int, step: int = 1) -> Strided:
    stride = tensor.strides[axis]
    return replace(with_axis(tensor, axis, (length,), (stride * step,)), offset=tensor.offset + start * stride)


# By ATen's name, or by that of a function which a pass calls.
COPIES: dict[str, LoopsOf] = {
    **dict.fromkeys(("_to_copy", "clone", "lift_fresh_copy", "scalar_tensor", "reordered"), assign),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty"), filled_with(0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), filled_with(1)),
    **dict.fromkeys(("full", "full_like", "fill"), fill),
    "new_full": lambda result, _template, size, value, **options: fill(result, size, value, **options),
    "copy": lambda result, _base, source, _non_blocking=False: assign(result, source),
    "cat": cat,
    "stack": stack,
    "constant_pad_nd": constant_pad,
    "repeat": repeat,
    "flip": flip,
    "roll": roll,
    "slice_scatter": slice_scatter,
    "select_scatter": select_scatter,
}
