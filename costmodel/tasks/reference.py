"""A formula's result by NumPy, one statement at a time. It shares no code with the generated kernels."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from costmodel.tasks.affine import Affine, Index, plain, volume
from costmodel.tasks.formula import (
    Call,
    Constant,
    Formula,
    Load,
    Position,
    Reduce,
    Value,
    factors,
    overhangs,
    own_loads,
    substituted,
)
from costmodel.tasks.functions import FUNCTIONS, REDUCTIONS

LARGEST_BLOCK = 1 << 22  # values; a reduction over more is taken in halves

Axes = tuple[Index, ...]
Disturbance = Callable[[np.ndarray, int], np.ndarray]  # of some values, each a sum of so many terms


def evaluate(formula: Formula, inputs: Sequence[np.ndarray], disturb: Disturbance | None = None) -> np.ndarray:
    """In float64. `disturb` is applied to every computed value, to learn how much rounding can matter."""
    tensors = {name: np.asarray(array, np.float64) for (name, _), array in zip(formula.inputs, inputs, strict=True)}
    with np.errstate(all="ignore"):
        for statement in formula.statements:
            result = _Evaluator(tensors, disturb).value(statement.value, statement.indices)
            tensors[statement.name] = np.array(np.broadcast_to(result, statement.shape))
    return tensors[formula.output.name]


class _Evaluator:
    """Each array has an axis for every index in scope, of size 1 where it does not vary."""

    def __init__(self, tensors: Mapping[str, np.ndarray], disturb: Disturbance | None) -> None:
        self._tensors, self._disturb = tensors, disturb

    def value(self, value: Value, axes: Axes) -> np.ndarray:
        terms = 1
        match value:
            case Constant(number):
                return np.full((1,) * len(axes), number)
            case Position(where):
                return _positions(where, axes).astype(np.float64)
            case Load():
                return self._load(value, axes)
            case Call(function, arguments):
                result = np.asarray(FUNCTIONS[function].meaning(*(self.value(a, axes) for a in arguments)))
            case Reduce("max" | "min"):
                return self._reduce(value, axes)
            case Reduce(kind, indices):
                terms = volume(indices)
                result = np.asarray(self._reduce(value, axes) / (terms if kind == "mean" else 1))
        # Arithmetic on indices, as in a mask, is exact.
        return np.asarray(
            self._disturb(result, terms) if self._disturb and (value.depth or own_loads(value)) else result
        )

    def _load(self, load: Load, axes: Axes) -> np.ndarray:
        array = self._tensors[load.tensor]
        margins = [
            (max(0, -s.lowest), max(0, s.highest + 1 - n)) for s, n in zip(load.subscripts, array.shape, strict=True)
        ]
        padded = np.pad(array, margins) if np.any(margins) else array
        corner: list[Any] = [
            slice(s.constant + low, None) for s, (low, _) in zip(load.subscripts, margins, strict=True)
        ]
        start = padded[(*corner, ...)]
        strides = [
            sum(s.factor(index) * step for s, step in zip(load.subscripts, padded.strides, strict=True))
            for index in axes
        ]
        shape = [index.extent if index in load.free else 1 for index in axes]
        return np.lib.stride_tricks.as_strided(start, shape, strides, writeable=False)

    def _reduce(self, node: Reduce, axes: Axes) -> np.ndarray:
        inner, own = (*axes, *node.indices), tuple(range(len(axes), len(axes) + len(node.indices)))
        combine, identity = REDUCTIONS[node.kind]
        parts = list(factors(node.body)) if combine is np.add else [node.body]
        if max(volume(part.free) for part in parts) > LARGEST_BLOCK or (
            len(parts) > 2 and volume(node.body.free) > LARGEST_BLOCK
        ):
            return self._in_halves(node, axes)
        arrays = [self.value(part, inner) for part in parts]
        if combine is np.add:
            unused = volume(set(node.indices) - node.body.free)
            return _contracted(reduce(np.multiply, arrays[:-1], np.ones((1,) * len(inner))), arrays[-1], own) * unused
        terms = arrays[0]
        for load in own_loads(node.body):
            for where, size in overhangs(load, self._tensors[load.tensor].shape):
                terms = np.where(((at := _positions(where, inner)) >= 0) & (at < size), terms, identity)
        return combine.reduce(terms, own)

    def _in_halves(self, node: Reduce, axes: Axes) -> np.ndarray:
        index = max(node.body.free, key=lambda index: (index in axes and index.extent > 1, index.extent, index.name))
        middle, halves = index.extent // 2, []
        for first, count in ((0, middle), (middle, index.extent - middle)):
            half = Index(index.name, count)
            indices, outer = (tuple(half if i == index else i for i in group) for group in (node.indices, axes))
            body = substituted(node.body, {index: plain(half).shifted(first)})
            halves.append(self._reduce(Reduce(node.kind, indices, body), outer))
        return np.concatenate(halves, axes.index(index)) if index in axes else REDUCTIONS[node.kind].combine(*halves)


def _positions(where: Affine, axes: Axes) -> np.ndarray:
    grids = np.indices([index.extent if index in where.indices else 1 for index in axes], sparse=True)
    return np.asarray(sum((grid * where.factor(i) for grid, i in zip(grids, axes, strict=True)), where.constant))


def _contracted(a: np.ndarray, b: np.ndarray, summed: tuple[int, ...]) -> np.ndarray:
    """The sum of a * b over the last axes, as a batched matrix product."""
    a, b = (x.sum(tuple(n for n in summed if other.shape[n] == 1), keepdims=True) for x, other in ((a, b), (b, a)))
    kept = range(a.ndim - len(summed))
    rows, columns = [n for n in kept if b.shape[n] == 1], [n for n in kept if a.shape[n] == 1 < b.shape[n]]
    batch, shape = [n for n in kept if n not in rows + columns], np.broadcast_shapes(a.shape, b.shape)
    count, terms = math.prod(shape[n] for n in batch), math.prod(shape[n] for n in summed)
    left, right = (x.transpose(*batch, *rows, *columns, *summed).reshape(count, -1, terms) for x in (a, b))
    order = batch + rows + columns
    return (left @ right.transpose(0, 2, 1)).reshape([shape[n] for n in order]).transpose(np.argsort(order).tolist())
