"""The loops of cumulative sums, and of the reductions that give integers or bools."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from costmodel.graphs.node_builder import NotCovered
from costmodel.graphs.routines.interface import Strided
from costmodel.graphs.routines.loops import Loop, LoopsOf, Operation, assignment, axis_of, operand, replaced, unsqueezed


def cumulative_sum(result: Strided, x: Strided, dim: int, *, dtype: Any = None) -> list[Loop]:
    if result.dtype in (torch.float16, torch.bfloat16):  # PyTorch sums these in float32
        raise NotCovered
    return [_along(Operation.CUMULATIVE_SUM, axis_of(x, dim), result, x, result.dtype)]


def extreme_position(
    operation: Operation, result: Strided, x: Strided, dim: int | None = None, keepdim: bool = False
) -> list[Loop]:
    if dim is None and len(x.shape) != 1:
        raise NotCovered
    axis = axis_of(x, dim or 0)
    return [_along(operation, axis, result if keepdim else unsqueezed(result, axis), x, x.dtype)]


def _along(operation: Operation, axis: int, result: Strided, x: Strided, dtype: torch.dtype) -> Loop:
    """The loop whose rows run along one axis."""

    def last(items: Sequence[int]) -> tuple[int, ...]:
        return (*replaced(items, axis), items[axis])

    operands = (operand(result, x.shape), operand(x, x.shape, dtype))
    return Loop(operation, last(x.shape), [replace(item, strides=last(item.strides)) for item in operands])


def truth(
    operation: Operation, result: Strided, x: Strided, dims: int | Sequence[int] | None = None, keepdim: bool = False
) -> list[Loop]:
    """`any` or `all`. Unlike a sum, they take an empty list for no axes."""
    if dims is None:
        dims = range(len(x.shape))
    reduction = _reduction(operation, result, x, [dims] if isinstance(dims, int) else dims, keepdim, torch.bool)
    return [assignment(result, operation is Operation.ALL), reduction]


def integer_sum(
    result: Strided, x: Strided, dims: Sequence[int] | None = None, keepdim: bool = False, *, dtype: Any = None
) -> list[Loop]:
    if result.dtype != torch.int64:
        raise NotCovered
    reduction = _reduction(Operation.SUM, result, x, dims or range(len(x.shape)), keepdim, torch.int64)
    return [assignment(result, 0), reduction]


def _reduction(
    operation: Operation, result: Strided, x: Strided, dims: Sequence[int], keepdim: bool, dtype: torch.dtype
) -> Loop:
    if not keepdim:
        for axis in sorted(axis_of(x, dim) for dim in dims):
            result = unsqueezed(result, axis)
    return Loop(operation, x.shape, (operand(result, x.shape), operand(x, x.shape, dtype)))


# By ATen's name.
SCANS: dict[str, LoopsOf] = {
    "cumsum": cumulative_sum,
    "argmax": partial(extreme_position, Operation.ARGMAX),
    "argmin": partial(extreme_position, Operation.ARGMIN),
    "any": partial(truth, Operation.ANY),
    "all": partial(truth, Operation.ALL),
    "sum": integer_sum,
}
