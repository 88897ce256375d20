"""The loops of operators that read or write where tensors of indices say.

The first loops check the indices, so nothing is written if one is out of range.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from costmodel.graphs.node_builder import NotCovered
from costmodel.graphs.routines.interface import Strided
from costmodel.graphs.routines.loops import (
    Loop,
    LoopsOf,
    Operand,
    Operation,
    assignment,
    axis_of,
    operand,
    replaced,
)

INDEX_DTYPES = (torch.int32, torch.int64)


@dataclass(frozen=True)
class Selection:
    """The values of a tensor that some indices pick, as a tensor of their own."""

    shape: tuple[int, ...]
    base: Operand  # where each would lie if its indices were 0
    indices: list[Operand]
    checks: list[Loop]


def _selection(
    x: Strided, shape: Sequence[int], strides: Sequence[int], indices: Mapping[int, Strided], wraps: bool
) -> Selection:
    """`indices` are by the axis of `x` that they index, and broadcast to `shape`. If it wraps, they may be negative."""
    operands = []
    checks = []
    for axis, index in indices.items():
        if index.dtype not in INDEX_DTYPES:
            raise NotCovered
        bound = x.shape[axis]
        operands.append(replace(operand(index, shape), bound=bound, scale=x.strides[axis]))
        checked = replace(operand(index, index.shape), bound=bound)
        checks.append(Loop(Operation.CHECK, index.shape, (checked, operand(-bound if wraps else 0, index.shape))))
    base = Operand(x.buffer, x.dtype, x.offset, tuple(strides), x.dtype)
    return Selection(tuple(shape), base, operands, checks)


def _by_subscripts(x: Strided, subscripts: Sequence[Strided | None], wraps: bool) -> Selection:
    """`x[subscripts]`. The indices' axes take the place of those that they index if these are adjacent, or go first."""
    indices = {axis: index for axis, index in enumerate(subscripts) if index is not None}
    if not indices:
        raise NotCovered
    kept = [axis for axis in range(len(x.shape)) if axis not in indices]
    place = min(indices) if max(indices) - min(indices) < len(indices) else 0
    picked = _broadcast_shape(list(indices.values()))
    shape = [x.shape[axis] for axis in kept]
    strides = [x.strides[axis] for axis in kept]
    shape[place:place] = picked
    strides[place:place] = [0] * len(picked)
    after = len(kept) - place
    aligned = {
        axis: replace(index, shape=index.shape + (1,) * after, strides=index.strides + (0,) * after)
        for axis, index in indices.items()
    }
    return _selection(x, shape, strides, aligned, wraps)


def _broadcast_shape(tensors: Sequence[Strided]) -> list[int]:
    shape = [1] * max(len(tensor.shape) for tensor in tensors)
    for tensor in tensors:
        for axis, size in enumerate(tensor.shape, len(shape) - len(tensor.shape)):
            if shape[axis] == 1:
                shape[axis] = size
    return shape


def _slices(x: Strided, dim: int, index: Strided) -> Selection:
    """Whole slices of `x`, one for each index."""
    if not index.shape:
        index = replace(index, shape=(1,), strides=(0,))
    return _by_subscripts(x, [*[None] * axis_of(x, dim), index], wraps=False)


def _single_values(x: Strided, dim: int, index: Strided) -> Selection:
    """One value of `x` for each index, at the index's own position along the other axes."""
    if len(index.shape) != len(x.shape):
        raise NotCovered
    axis = axis_of(x, dim)
    return _selection(x, index.shape, replaced(x.strides, axis, 0), {axis: index}, wraps=False)


def _read(result: Strided, selection: Selection) -> list[Loop]:
    operands = (operand(result, result.shape), selection.base, *selection.indices)
    return [*selection.checks, Loop(Operation.GATHER, result.shape, operands)]


def _write(result: Strided, base: Strided, selection: Selection, values: Any) -> list[Loop]:
    """`selection` is of the result, which starts as a copy of `base`."""
    source = operand(values, selection.shape)
    if source.dtype != result.dtype:
        raise NotCovered
    operands = (selection.base, source, *selection.indices)
    return [*selection.checks, assignment(result, base), Loop(Operation.SCATTER, selection.shape, operands)]


def embedding(result: Strided, weight: Strided, index: Strided, *_gradient_options: Any) -> list[Loop]:
    return _read(result, _by_subscripts(weight, [index], wraps=False))


def subscripted(result: Strided, x: Strided, subscripts: Sequence[Strided | None]) -> list[Loop]:
    return _read(result, _by_subscripts(x, subscripts, wraps=True))


def gather(result: Strided, x: Strided, dim: int, index: Strided, *, sparse_grad: bool = False) -> list[Loop]:
    return _read(result, _single_values(x, dim, index))


def index_copy(result: Strided, base: Strided, dim: int, index: Strided, values: Strided) -> list[Loop]:
    return _write(result, base, _slices(result, dim, index), values)


def index_put(
    result: Strided, base: Strided, subscripts: Sequence[Strided | None], values: Strided, accumulate: bool = False
) -> list[Loop]:
    if accumulate:
        raise NotCovered
    return _write(result, base, _by_subscripts(result, subscripts, wraps=True), values)


def scatter(result: Strided, base: Strided, dim: int, index: Strided, values: Any) -> list[Loop]:
    return _write(result, base, _single_values(result, dim, index), values)


# By ATen's name.
INDEXING: dict[str, LoopsOf] = {
    "embedding": embedding,
    "index_select": lambda result, x, dim, index: _read(result, _slices(x, dim, index)),
    "index": subscripted,
    "_unsafe_index": subscripted,
    "gather": gather,
    "index_copy": index_copy,
    "index_put": index_put,
    "scatter": scatter,
}
