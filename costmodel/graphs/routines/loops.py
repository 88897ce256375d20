"""Describes a routine as a few loops over strided operands, which one C function runs.

Operations, dtypes and sizes all reach that function at run time, so it is compiled once for every such routine.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from functools import cache
from typing import Any

import torch

from collectors.device import Device
from collectors.program import Source
from costmodel.backends.cpu.isas import ISAS
from costmodel.graphs.graph import Buffer
from costmodel.graphs.node_builder import NotCovered
from costmodel.graphs.routines.interface import RoutineCall, Strided, Writer
from costmodel.graphs.translation import accepts
from costmodel.kernels.family import defines, device_code
from costmodel.tasks.dtypes import dtype_name

MAX_AXES = 16
MAX_OPERANDS = 8
DTYPES = (
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64,
    torch.float16, torch.bfloat16, torch.float32, torch.float64,
)  # fmt: skip
POSITION_TYPE = len(DTYPES)  # a dtype's code is its place in `DTYPES`
IN_WORDS = -1  # in place of a buffer's number, for a value that is itself among the routine's sizes
INT64 = torch.iinfo(torch.int64)
OPTIONS = ("-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math", "-Wno-psabi")


class Operation(IntEnum):
    COPY = auto()  # between operands of one dtype
    CONVERT = auto()
    SELECT = auto()
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    NEGATE = auto()
    ABSOLUTE = auto()
    EQUAL = auto()
    UNEQUAL = auto()
    LESS = auto()
    AT_MOST = auto()
    # Of integers and bools alone.
    AND = auto()
    OR = auto()
    XOR = auto()
    FLOOR_DIVIDE = auto()
    TRUNCATING_DIVIDE = auto()
    REMAINDER = auto()
    # Of reals alone.
    DIVIDE = auto()
    SINE = auto()
    COSINE = auto()
    LOGARITHM = auto()
    # See indexing.h and scans.h.
    CHECK = auto()
    GATHER = auto()
    SCATTER = auto()
    CUMULATIVE_SUM = auto()
    ARGMAX = auto()
    ARGMIN = auto()
    SUM = auto()
    ANY = auto()
    ALL = auto()


@dataclass(frozen=True)
class Operand:
    """A tensor, a number or a position, with a stride for each axis of its loop."""

    buffer: Buffer | None
    dtype: torch.dtype | None  # None for a position, whose value is its offset
    offset: int  # or a number's bits
    strides: tuple[int, ...]
    common_dtype: torch.dtype  # it is rounded to this before it is used
    bound: int = 0  # for an index, the size of the axis that it indexes
    scale: int = 0  # and that axis's stride


@dataclass(frozen=True)
class Loop:
    operation: Operation
    shape: tuple[int, ...]
    operands: Sequence[Operand]  # the first is written


# It takes a call's result and then the operator's own arguments, and returns the loops to run in order.
LoopsOf = Callable[..., list[Loop]]


def operand(value: Any, shape: Sequence[int], common_dtype: torch.dtype | None = None) -> Operand:
    """A tensor or a Python number, broadcast to a loop's shape."""
    if isinstance(value, Strided):
        strides = [0 if size == 1 else stride for size, stride in zip(value.shape, value.strides, strict=True)]
        missing = len(shape) - len(strides)
        if missing < 0:
            raise NotCovered
        return Operand(value.buffer, value.dtype, value.offset, (*[0] * missing, *strides), common_dtype or value.dtype)
    if isinstance(value, complex) or (isinstance(value, int) and not INT64.min <= value <= INT64.max):
        raise NotCovered
    dtype = torch.float64 if isinstance(value, float) else torch.int64
    bits = struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else value
    return Operand(None, dtype, bits, (0,) * len(shape), common_dtype or dtype)


def position(start: int, steps: Sequence[int]) -> Operand:
    """The integer that is `start` at a loop's first value, and grows by a step along each axis."""
    return Operand(None, None, start, tuple(steps), torch.int64)


def loop_over(operation: Operation, result: Strided, *operands: Operand) -> Loop:
    """The loop that writes each value of `result`."""
    return Loop(operation, result.shape, (operand(result, result.shape), *operands))


def assignment(result: Strided, value: Any) -> Loop:
    """The loop that broadcasts a tensor or a number to `result`, and converts it."""
    if not isinstance(value, Strided):
        return loop_over(Operation.CONVERT, result, operand(value, result.shape, result.dtype))
    operation = Operation.COPY if value.dtype == result.dtype else Operation.CONVERT
    return loop_over(operation, result, operand(value, result.shape))


def replaced(items: Sequence[int], axis: int, *others: int) -> tuple[int, ...]:
    """Sizes or strides, with any number of others in place of one axis's."""
    return (*items[:axis], *others, *items[axis + 1 :])


def with_axis(tensor: Strided, axis: int, sizes: Sequence[int], strides: Sequence[int]) -> Strided:
    """A view with any number of axes in place of one."""
    return replace(tensor, shape=replaced(tensor.shape, axis, *sizes), strides=replaced(tensor.strides, axis, *strides))


def unsqueezed(tensor: Strided, axis: int) -> Strided:
    shape = (*tensor.shape[:axis], 1, *tensor.shape[axis:])
    return replace(tensor, shape=shape, strides=(*tensor.strides[:axis], 0, *tensor.strides[axis:]))


def axis_of(tensor: Strided, dim: int) -> int:
    """ATen's `dim`, counted from the start."""
    if not tensor.shape:
        raise NotCovered
    return dim % len(tensor.shape)


def loop_writer(loops_of: LoopsOf) -> Writer:
    def write(device: Device, result: Strided, /, *arguments: Any, **keywords: Any) -> RoutineCall:
        if not accepts(loops_of, (result, *arguments), keywords):
            raise NotCovered
        return _routine_call(device, result, loops_of(result, *arguments, **keywords))

    return write


def _routine_call(device: Device, result: Strided, loops: Sequence[Loop]) -> RoutineCall:
    used = (item.buffer for loop in loops for item in loop.operands if item.buffer)
    buffers = list(dict.fromkeys([result.buffer, *used]))
    words = [device.units, len(loops)]
    for loop in loops:
        words += _words(loop, buffers)
    return RoutineCall(_source(device.isas[0]), buffers, words)


def _words(loop: Loop, buffers: list[Buffer]) -> list[int]:
    """What `read_loop` in loops.h reads. There a loop has at least one axis."""
    if len(loop.shape) > MAX_AXES or len(loop.operands) > MAX_OPERANDS:
        raise NotCovered
    shape = loop.shape or (1,)
    words = [int(loop.operation), len(shape), len(loop.operands), *shape]
    for item in loop.operands:
        place = buffers.index(item.buffer) if item.buffer else IN_WORDS
        words += [place, item.offset, _type_code(item.dtype), _type_code(item.common_dtype), item.bound, item.scale]
        words += item.strides or (0,)
    return words


def _type_code(dtype: torch.dtype | None) -> int:
    if dtype is None:
        return POSITION_TYPE
    if dtype not in DTYPES:
        raise NotCovered
    return DTYPES.index(dtype)


@cache
def _source(isa: str) -> Source:
    macros = {
        "lanes": ISAS[isa].lanes,
        "max_axes": MAX_AXES,
        "max_operands": MAX_OPERANDS,
        "in_words": IN_WORDS,
        "type_position": POSITION_TYPE,
        "type_sizes": ", ".join(str(size) for size in (*(dtype.itemsize for dtype in DTYPES), 1)),
        **{f"type_{dtype_name(dtype)}": code for code, dtype in enumerate(DTYPES)},
        **{f"operation_{operation.name}": operation.value for operation in Operation},
    }
    text = defines(macros) + device_code("cpu/vectors.h", "cpu/transpose.h", "cpu/routines/loops.c")
    return Source("c", text, (*OPTIONS, *ISAS[isa].options))
