"""The loops of operators that compute each value by itself, for any mix of dtypes."""

from functools import partial
from typing import Any

import torch

from costmodel.graphs.node_builder import NotCovered
from costmodel.graphs.routines.interface import Strided
from costmodel.graphs.routines.loops import Loop, LoopsOf, Operation, loop_over, operand, position

INTEGER_DIVISIONS = {"floor": Operation.FLOOR_DIVIDE, "trunc": Operation.TRUNCATING_DIVIDE}


def computed(operation: Operation, dtype: torch.dtype, result: Strided, *values: Any) -> list[Loop]:
    """`dtype` is the one that the values are promoted to."""
    return [loop_over(operation, result, *(operand(value, result.shape, dtype) for value in values))]


def arithmetic(operation: Operation, result: Strided, *values: Any) -> list[Loop]:
    return computed(operation, result.dtype, result, *values)


def of_integers(operation: Operation, result: Strided, a: Any, b: Any) -> list[Loop]:
    if result.dtype.is_floating_point:
        raise NotCovered
    return arithmetic(operation, result, a, b)


def of_reals(operation: Operation, result: Strided, x: Strided) -> list[Loop]:
    if not result.dtype.is_floating_point:
        raise NotCovered
    return arithmetic(operation, result, x)


def add_or_subtract(operation: Operation, result: Strided, a: Any, b: Any, alpha: float = 1) -> list[Loop]:
    if alpha != 1:
        raise NotCovered
    return arithmetic(operation, result, a, b)


def scaled(operation: Operation, result: Strided, a: Any, b: Any) -> list[Loop]:
    """A product or a quotient. PyTorch does not round a lone factor or divisor to 16 bits."""
    is_lone = not isinstance(b, Strided) or all(size == 1 for size in b.shape)
    factor_dtype = result.dtype
    if is_lone and result.dtype.is_floating_point:
        factor_dtype = torch.promote_types(result.dtype, torch.float32)
    factor = operand(b, result.shape, factor_dtype)
    return [loop_over(operation, result, operand(a, result.shape, result.dtype), factor)]


def divide(result: Strided, a: Any, b: Any, *, rounding_mode: str | None = None) -> list[Loop]:
    if rounding_mode:
        return of_integers(INTEGER_DIVISIONS[rounding_mode], result, a, b)
    if not result.dtype.is_floating_point:
        raise NotCovered
    return scaled(Operation.DIVIDE, result, a, b)


def compare(operation: Operation, result: Strided, a: Any, b: Any) -> list[Loop]:
    return computed(operation, torch.result_type(_stand_in(a), _stand_in(b)), result, a, b)


def _stand_in(value: Any) -> Any:
    """Something that is promoted as `value` is."""
    if isinstance(value, Strided):
        return torch.empty((1,) if value.shape else (), dtype=value.dtype, device="cpu")
    return value if isinstance(value, bool | float | complex) else 0


def clamp(result: Strided, x: Strided, low: Any = None, high: Any = None) -> list[Loop]:
    loops = []
    for operation, limit in ((Operation.MAXIMUM, low), (Operation.MINIMUM, high)):
        if limit is not None:
            loops += arithmetic(operation, result, x, limit)
            x = result
    return loops


def where(result: Strided, test: Strided, a: Any, b: Any) -> list[Loop]:
    choices = (operand(value, result.shape, result.dtype) for value in (a, b))
    return [loop_over(Operation.SELECT, result, operand(test, result.shape, torch.bool), *choices)]


def masked_fill(result: Strided, x: Strided, mask: Strided, value: Any) -> list[Loop]:
    if isinstance(value, Strided) and value.dtype != result.dtype:  # PyTorch raises if it does not fit
        raise NotCovered
    return where(result, mask, value, x)


def triangle(side: int, result: Strided, x: Strided, diagonal: int = 0) -> list[Loop]:
    """`side` is 1 to keep the lower triangle, and -1 for the upper. The result first holds which values to keep."""
    distance = position(-side * diagonal, (*[0] * (len(x.shape) - 2), -side, side))
    return [loop_over(Operation.AT_MOST, result, distance, operand(0, x.shape)), *where(result, result, x, 0)]


def arange(result: Strided, *limits: Any, **options: Any) -> list[Loop]:
    """Only of whole numbers, since PyTorch's rounding of others depends on its vector width."""
    is_rounded = result.dtype in (torch.float16, torch.bfloat16)
    if is_rounded or options.get("pin_memory") or any(isinstance(limit, float) and limit % 1 for limit in limits):
        raise NotCovered
    start, _, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    start, step = (int(limit) if isinstance(limit, float) else limit for limit in (start, step))
    if any(isinstance(limit, int) and limit.bit_length() > torch.iinfo(torch.int32).bits for limit in (start, step)):
        raise NotCovered
    return [loop_over(Operation.CONVERT, result, position(start, (step,)))]


# By ATen's name.
POINTWISE: dict[str, LoopsOf] = {
    "add": partial(add_or_subtract, Operation.ADD),
    "sub": partial(add_or_subtract, Operation.SUBTRACT),
    "rsub": lambda result, a, b, alpha=1: add_or_subtract(Operation.SUBTRACT, result, b, a, alpha),
    "mul": partial(scaled, Operation.MULTIPLY),
    "div": divide,
    "floor_divide": partial(of_integers, Operation.FLOOR_DIVIDE),
    "remainder": partial(of_integers, Operation.REMAINDER),
    "minimum": partial(arithmetic, Operation.MINIMUM),
    "maximum": partial(arithmetic, Operation.MAXIMUM),
    "neg": partial(arithmetic, Operation.NEGATE),
    "abs": partial(arithmetic, Operation.ABSOLUTE),
    "clamp": clamp,
    "clamp_min": clamp,
    "clamp_max": lambda result, x, high: clamp(result, x, None, high),
    "sin": partial(of_reals, Operation.SINE),
    "cos": partial(of_reals, Operation.COSINE),
    "log": partial(of_reals, Operation.LOGARITHM),
    "eq": partial(compare, Operation.EQUAL),
    "ne": partial(compare, Operation.UNEQUAL),
    "lt": partial(compare, Operation.LESS),
    "le": partial(compare, Operation.AT_MOST),
    "gt": lambda result, a, b: compare(Operation.LESS, result, b, a),
    "ge": lambda result, a, b: compare(Operation.AT_MOST, result, b, a),
    "isnan": lambda result, x: compare(Operation.UNEQUAL, result, x, x),
    "bitwise_and": partial(of_integers, Operation.AND),
    "bitwise_or": partial(of_integers, Operation.OR),
    "bitwise_xor": partial(of_integers, Operation.XOR),
    "bitwise_not": lambda result, x: of_integers(Operation.XOR, result, x, -1),  # as a bool, -1 is true
    "logical_and": partial(computed, Operation.AND, torch.bool),
    "logical_or": partial(computed, Operation.OR, torch.bool),
    "logical_xor": partial(computed, Operation.XOR, torch.bool),
    "logical_not": lambda result, x: computed(Operation.XOR, torch.bool, result, x, True),
    "where": where,
    "masked_fill": masked_fill,
    "tril": partial(triangle, 1),
    "triu": partial(triangle, -1),
    "arange": arange,
}
