"""A formula's result by NumPy, one statement at a time. It shares no code with the generated kernels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol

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

MAX_BLOCK_VALUES = 1 << 22  # a reduction whose terms would take a larger array is done in blocks

Axes = tuple[Index, ...]


class RoundingNoise(Protocol):
    """Disturbs values as a kernel's rounding might, to learn how much that can matter."""

    def on_result(self, values: np.ndarray, terms: int) -> np.ndarray:
        """For computed values, each a sum of so many terms."""

    def on_operand(self, values: np.ndarray) -> np.ndarray:
        """For the factors of a sum, which a GEMM may round to the task's dtype."""


def evaluate(
    formula: Formula,
    inputs: Sequence[np.ndarray],
    precision: type[np.floating] = np.float64,
    noise: RoundingNoise | None = None,
) -> np.ndarray:
    """The formula's output, as a new C-ordered array that was computed in `precision`."""
    input_names = [name for name, _ in formula.inputs]
    tensors = {name: np.asarray(array, precision) for name, array in zip(input_names, inputs, strict=True)}
    evaluator = _Evaluator(tensors, frozenset(input_names), precision, noise)
    with np.errstate(all="ignore"):
        for statement in formula.statements:
            result = evaluator.value(statement.value, statement.indices)
            # A load gives a read-only view of another tensor.
            if result.shape != statement.shape or not result.flags.writeable or not result.flags.c_contiguous:
                result = np.array(np.broadcast_to(result, statement.shape), order="C")
            tensors[statement.name] = result
    return tensors[formula.output.name]


def view(array: np.ndarray, slices: Sequence[slice]) -> np.ndarray:
    """A view of the array, sliced along its first axes. An array without axes stays an array."""
    index: Any = (*slices, ...)
    return array[index]


@dataclass(frozen=True)
class _Evaluator:
    """Each array has an axis for every index in scope, of size 1 where it does not vary."""

    tensors: Mapping[str, np.ndarray]
    input_names: frozenset[str]
    precision: type[np.floating]
    noise: RoundingNoise | None

    def value(self, value: Value, axes: Axes) -> np.ndarray:
        terms = 1
        match value:
            case Constant(number):
                return np.full((1,) * len(axes), number, self.precision)
            case Position(where):
                return _positions(where, axes).astype(self.precision)
            case Load():
                return self._load(value, axes)
            case Call(function, arguments):
                result = FUNCTIONS[function].meaning(*(self.value(argument, axes) for argument in arguments))
            case Reduce("max" | "min"):
                return np.asarray(self._reduce(value, axes))
            case Reduce(kind, indices):
                terms = volume(indices)
                result = self._reduce(value, axes)
                if kind == "mean":
                    result = result / terms
        # Arithmetic on indices, as in a mask, is exact.
        if self.noise and (value.depth or own_loads(value)):
            result = self.noise.on_result(np.asarray(result), terms)
        return np.asarray(result)

    def _load(self, load: Load, axes: Axes, fill: float = 0.0) -> np.ndarray:
        """A strided view of the part of the tensor that the load reaches, with `fill` around it if need be."""
        tensor = self.tensors[load.tensor]
        inside = view(tensor, [slice(max(0, where.lowest), max(0, where.highest + 1)) for where in load.subscripts])
        spans = tuple(subscript.highest + 1 - subscript.lowest for subscript in load.subscripts)
        reached = inside
        if inside.shape != spans:
            reached = np.full(spans, fill, tensor.dtype)
            starts = [max(0, -subscript.lowest) for subscript in load.subscripts]
            reached[*(slice(start, start + size) for start, size in zip(starts, inside.shape, strict=True))] = inside
        origin = view(reached, [slice(where.constant - where.lowest, None) for where in load.subscripts])
        strides = [
            sum(
                subscript.factor(index) * step for subscript, step in zip(load.subscripts, reached.strides, strict=True)
            )
            for index in axes
        ]
        shape = [index.extent if index in load.free else 1 for index in axes]
        return np.lib.stride_tricks.as_strided(origin, shape, strides, writeable=False)

    def _reduce(self, node: Reduce, axes: Axes) -> np.ndarray:
        is_sum = node.kind in ("sum", "mean")
        parts = list(factors(node.body)) if is_sum else [node.body]
        largest = max(self._temporaries(parts), key=volume, default=frozenset[Index]())
        if volume(largest) > MAX_BLOCK_VALUES:
            return self._reduce_in_blocks(node, axes, largest)
        inner = (*axes, *node.indices)
        reduced_axes = tuple(range(len(axes), len(inner)))
        if is_sum:
            total = self._sum(parts, inner, reduced_axes)
            repeats = volume(set(node.indices) - node.body.free)
            return total if repeats == 1 else total * repeats
        combine, identity = REDUCTIONS[node.kind]
        if isinstance(node.body, Load):
            return combine.reduce(self._load(node.body, inner, fill=identity), reduced_axes)
        terms = self.value(node.body, inner)
        for load in own_loads(node.body):
            for where, size in overhangs(load, self.tensors[load.tensor].shape):
                positions = _positions(where, inner)
                terms = np.where((positions >= 0) & (positions < size), terms, identity)
        return combine.reduce(terms, reduced_axes)

    def _temporaries(self, parts: Sequence[Value]) -> list[frozenset[Index]]:
        """The indices of each array that a reduction may have to make. A load that is no window needs none."""
        temporaries = [
            part.free
            for part in parts
            if not isinstance(part, Load) or volume(part.free) > self.tensors[part.tensor].size
        ]
        if len(parts) > 2:
            temporaries.append(frozenset[Index]().union(*(part.free for part in parts[:-1])))
        return temporaries

    def _sum(self, parts: Sequence[Value], axes: Axes, reduced_axes: tuple[int, ...]) -> np.ndarray:
        arrays = []
        for part in parts:
            array = self.value(part, axes)
            is_exact_operand = len(parts) <= 2 and isinstance(part, Load) and part.tensor in self.input_names
            arrays.append(self.noise.on_operand(array) if self.noise and not is_exact_operand else array)
        if len(arrays) == 1:
            return arrays[0].sum(reduced_axes)
        return _contracted(reduce(np.multiply, arrays[:-1]), arrays[-1], reduced_axes)

    def _reduce_in_blocks(self, node: Reduce, axes: Axes, too_large: frozenset[Index]) -> np.ndarray:
        """Divides one index of the array that is too large: its outermost of the result, or else its longest."""
        outer = [index for index in axes if index in too_large and index.extent > 1]
        index = outer[0] if outer else max(too_large, key=lambda index: (index.extent, index.name))
        step = max(1, index.extent * MAX_BLOCK_VALUES // volume(too_large))
        blocks = []
        for start in range(0, index.extent, step):
            short = Index(index.name, min(step, index.extent - start))
            indices = tuple(short if other == index else other for other in node.indices)
            block_axes = tuple(short if other == index else other for other in axes)
            body = substituted(node.body, {index: plain(short).shifted(start)})
            blocks.append(self._reduce(Reduce(node.kind, indices, body), block_axes))
        return np.concatenate(blocks, axes.index(index)) if outer else reduce(REDUCTIONS[node.kind].combine, blocks)


def _positions(where: Affine, axes: Axes) -> np.ndarray:
    grids = np.indices([index.extent if index in where.indices else 1 for index in axes], sparse=True)
    return np.asarray(sum((grid * where.factor(i) for grid, i in zip(grids, axes, strict=True)), where.constant))


def _contracted(a: np.ndarray, b: np.ndarray, summed: tuple[int, ...]) -> np.ndarray:
    """The sum of a * b over the last axes, as a batched matrix product."""
    a = _summed_alone(a, b, summed)
    b = _summed_alone(b, a, summed)
    shape = np.broadcast_shapes(a.shape, b.shape)
    kept = range(a.ndim - len(summed))
    rows = [axis for axis in kept if b.shape[axis] == 1]
    columns = [axis for axis in kept if a.shape[axis] == 1 < b.shape[axis]]
    batch = [axis for axis in kept if axis not in rows + columns]
    if batch and batch[-1] == kept[-1]:
        # As in a depthwise convolution: BLAS would need both operands transposed, and then reuse nothing.
        every_axis = list(range(a.ndim))
        return np.einsum(a, every_axis, b, every_axis, list(kept))
    order = batch + rows + columns
    batches = math.prod(shape[axis] for axis in batch)
    terms = math.prod(shape[axis] for axis in summed)
    left = a.transpose(*order, *summed).reshape(batches, -1, terms)
    right = b.transpose(*order, *summed).reshape(batches, -1, terms)
    result = (left @ right.transpose(0, 2, 1)).reshape([shape[axis] for axis in order])
    return result.transpose(np.argsort(order).tolist())


def _summed_alone(array: np.ndarray, other: np.ndarray, summed: tuple[int, ...]) -> np.ndarray:
    """Sums the array along the axes that the other factor does not vary with."""
    own_axes = tuple(axis for axis in summed if other.shape[axis] == 1 < array.shape[axis])
    return array.sum(own_axes, keepdims=True) if own_axes else array
