"""Any stage as a loop nest, tiled over two of its indices."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from costmodel.kernels.lowering.loops import Group, coalesced, loads, stride, with_offsets
from costmodel.tasks.affine import Index
from costmodel.tasks.formula import Load, Shape, Value

SHORT = 8  # a last axis under this wastes most of a vector


@dataclass(frozen=True)
class Nest:
    outer: Group
    row: Index
    column: Index  # which vectors run along
    value: Value
    place: Load


def nests_of(value: Value, output: Load, indices: Group, shapes: Mapping[str, Shape]) -> tuple[Nest, ...]:
    """With vectors along the output's last axis; and along another, if that one is short or an input runs there."""
    group, (value, place) = coalesced(indices, [with_offsets(part, shapes) for part in (value, output)], "point")
    assert isinstance(place, Load)
    *others, last = group
    largest_first = sorted(loads(value), key=lambda load: -math.prod(shapes[load.tensor]))
    contiguous = [
        i for load in largest_first if stride(load, last) not in (0, 1) for i in others if stride(load, i) == 1
    ]
    second = next(iter(contiguous), others[-1] if others else Index("row", 1))
    outer = tuple(index for index in others if index != second)
    nests = Nest(outer, second, last, value, place), Nest(outer, last, second, value, place)
    return nests if contiguous or (others and last.extent < SHORT) else nests[:1]
