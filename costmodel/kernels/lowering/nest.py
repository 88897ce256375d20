"""Any stage as a loop nest, tiled over two of its indices."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from costmodel.kernels.lowering.loops import Group, coalesced, loads, stride, with_offsets
from costmodel.tasks.affine import Index
from costmodel.tasks.formula import Load, Shape, Value
from costmodel.tasks.symbols import hint

MIN_VECTOR_EXTENT = 8  # a shorter axis wastes most of a vector


@dataclass(frozen=True)
class Nest:
    """for outer: for row: for column: place = value"""

    outer: Group
    row: Index
    column: Index  # vectors run along it
    value: Value
    place: Load


def nests_of(value: Value, output: Load, indices: Group, shapes: Mapping[str, Shape]) -> tuple[Nest, ...]:
    """The nest whose vectors run along the output's last axis, and perhaps its transpose.

    The transpose is offered if that axis is short, or if an input is contiguous along another.
    """
    loops, (value, place) = coalesced(indices, [with_offsets(value, shapes), with_offsets(output, shapes)], "point")
    assert isinstance(place, Load)
    *others, last = loops
    contiguous = _contiguous_index(value, others, last, shapes)
    if contiguous:
        second = contiguous
    elif others:
        second = others[-1]
    else:
        second = Index("row", 1)
    outer = tuple(index for index in others if index != second)
    nest = Nest(outer, second, last, value, place)
    if contiguous or (others and last.extent < MIN_VECTOR_EXTENT):
        return nest, Nest(outer, last, second, value, place)
    return (nest,)


def _contiguous_index(value: Value, others: list[Index], last: Index, shapes: Mapping[str, Shape]) -> Index | None:
    """The index along which the largest input that is strided along `last` is contiguous."""
    for load in sorted(loads(value), key=lambda load: -hint(math.prod(shapes[load.tensor]))):
        if stride(load, last) not in (0, 1):
            for index in others:
                if stride(load, index) == 1:
                    return index
    return None
