"""Recognises a window that slides over channels-last pixels, with one filter for each channel."""

from collections.abc import Mapping
from dataclasses import dataclass

from costmodel.kernels.lowering.loops import Group, loads, stride, with_offsets
from costmodel.kernels.lowering.row_wise import has_guarded_reduction
from costmodel.tasks.affine import Affine, Index, plain, volume
from costmodel.tasks.formula import Bound, Call, Guard, Load, Reduce, Shape, Value, substituted, walk
from costmodel.tasks.symbols import is_symbolic

MAX_TAPS = 7  # along a row, since each takes a register
MAX_TAP_ROWS = 49
STEPS = (1, 2)


@dataclass(frozen=True, kw_only=True)
class Sliding:
    """place[outer, column, channel] = value, whose `total` sums weight[taps, channel] * pixel over the taps.

    The pixel of an output column and the last tap is that at `step * column + tap`.
    """

    outer: Group
    column: Index
    channel: Index
    outer_taps: Group
    tap: Index
    step: int
    position: Index  # of a pixel in its row, padding included
    pixel: Load  # in terms of `position`
    bounds: tuple[Bound, ...]  # where one fails, the pixel is zero
    weight: Value
    total: Reduce
    value: Value
    place: Load


def match_sliding(value: Value, output: Load, indices: Group, shapes: Mapping[str, Shape]) -> Sliding | None:
    value = with_offsets(value, shapes)
    reductions = [part for part in walk(value) if isinstance(part, Reduce)]
    if len(reductions) != 1 or len(indices) < 2 or has_guarded_reduction(value):
        return None
    (total,) = reductions
    *outer, column, channel = indices
    *outer_taps, tap = total.indices
    if total.kind != "sum" or not isinstance(total.body, Call) or total.body.function != "mul":
        return None
    weight, pixel = sorted(total.body.arguments, key=lambda factor: column in factor.free)
    if column in weight.free or tap not in pixel.free or is_symbolic(volume(total.indices)):
        return None
    if not 1 < tap.extent <= MAX_TAPS or volume(outer_taps) > MAX_TAP_ROWS:
        return None
    if any(stride(load, channel) != 1 for load in loads(pixel, weight)):
        return None
    affines = [affine for part in walk(pixel) for affine in part.affines]
    steps = [step for step in STEPS if all(where.factor(column) == step * where.factor(tap) for where in affines)]
    if not steps:
        return None

    position = Index("position", steps[0] * (column.extent - 1) + tap.extent)
    pixel = substituted(pixel, {column: Affine(), tap: plain(position)})
    bounds: list[Bound] = []
    while isinstance(pixel, Guard) and pixel.fill == 0:
        bounds += pixel.bounds
        pixel = pixel.body
    if not isinstance(pixel, Load) or any(channel in where.indices for where, _ in bounds):
        return None
    place = with_offsets(output, shapes)
    assert isinstance(place, Load)
    return Sliding(
        outer=tuple(outer),
        column=column,
        channel=channel,
        outer_taps=tuple(outer_taps),
        tap=tap,
        step=steps[0],
        position=position,
        pixel=pixel,
        bounds=tuple(bounds),
        weight=weight,
        total=total,
        value=value,
        place=place,
    )
