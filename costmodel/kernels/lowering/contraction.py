"""Recognises a batched GEMM: y[batch, m, n] = epilogue(sum over k of x[batch, m, k] * w[batch, n, k])."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

from costmodel.kernels.lowering.loops import Group, coalesced, loads, stride, with_offsets
from costmodel.kernels.lowering.row_wise import has_guarded_reduction
from costmodel.tasks.affine import Affine, plain, row_major, volume
from costmodel.tasks.formula import (
    Call,
    Guard,
    Load,
    Reduce,
    Shape,
    Value,
    call,
    factors,
    overhangs,
    rewritten,
    substituted,
    walk,
)

ACCUMULATOR = Load("sums", (Affine(),))  # stands for the sum in an epilogue
MAX_FACTORS = 6  # of a sum; every way to share them between two operands is tried
MAX_IMAGE_PIXELS = 2**31 - 1  # with the padding; the kernels count them in 32 bits
MIN_TILED_EXTENT = 4  # of the rows, the columns and the terms


class Image(NamedTuple):
    """A dense NHWC image under a square filter, in the order of the kernels' `Problem`."""

    height: int
    width: int
    channels: int
    rows: int
    columns: int
    filter: int
    stride: int
    padding: int


@dataclass(frozen=True)
class Access:
    """A value as a function of three flat positions. Vectors run along the last index of `along`."""

    values: tuple[Value, ...]  # an operand; or an epilogue, and the place of its result
    batch: Group
    across: Group
    along: Group

    @classmethod
    def of(
        cls, values: Sequence[Value], batch: Group, across: Group, along: Group, through_guards: bool = False
    ) -> "Access":
        batch, values = coalesced(batch, values, "batch")
        across, values = coalesced(across, values, "across")
        along, values = coalesced(along, values, "along", through_guards)
        return cls(tuple(values), batch, across, along)

    @property
    def run(self) -> int:
        """How many positions follow one another along the innermost index."""
        return self.along[-1].extent

    @cached_property
    def in_memory(self) -> Load | None:
        """Its load, if it is stored as it is with its vectors contiguous. It may have zeros around it."""
        value = self.values[0]
        while isinstance(value, Guard) and value.fill == 0:
            value = value.body
        return value if isinstance(value, Load) and stride(value, self.along[-1]) == 1 else None

    @property
    def gathers(self) -> int:
        """How many of its loads and stores go lane by lane."""
        return len([load for load in loads(*self.values) if stride(load, self.along[-1]) not in (0, 1)])


@dataclass(frozen=True)
class Operand:
    value: Value  # with offsets
    batch: Group
    own: Group  # the indices of M for x, and of N for w
    summed: Group  # those of K
    image: Image | None

    @cached_property
    def along_k(self) -> Access:
        return Access.of([self.value], self.batch, self.own, self.summed)

    @cached_property
    def along_runs(self) -> Access:
        """Like `along_k`, but with the longest runs: a whole row of a filter is one."""
        return Access.of([self.value], self.batch, self.own, self.summed, through_guards=True)

    @cached_property
    def along_own(self) -> Access:
        return Access.of([self.value], self.batch, self.summed, self.own)

    @cached_property
    def transposed(self) -> bool:
        """Whether memory runs along its rows, and not along K."""
        return self.along_own.run > 1 and self.along_own.gathers < self.along_k.gathers

    @property
    def tensors(self) -> set[str]:
        return {load.tensor for load in loads(self.value)}

    @property
    def is_computed(self) -> bool:
        """Whether it takes arithmetic, and is not just a tensor's values with some padding."""
        return any(isinstance(part, Call) for part in walk(self.value))

    def is_matrix(self, transposed: bool = False) -> bool:
        """Whether it is one dense array from the tensor's start: [rows, K], or [K, rows] if `transposed`."""
        return self._is_transposed_matrix if transposed else self._is_row_major_matrix

    @cached_property
    def _is_row_major_matrix(self) -> bool:
        return self._is_dense((*self.own, *self.summed))

    @cached_property
    def _is_transposed_matrix(self) -> bool:
        return self._is_dense((*self.summed, *self.own))

    def _is_dense(self, order: Group) -> bool:
        return isinstance(self.value, Load) and _same_offsets(self.value.subscripts[0], row_major(order))


@dataclass(frozen=True)
class Contraction:
    x: Operand
    w: Operand
    epilogue: Value  # of `ACCUMULATOR`
    place: Load  # of the output

    @cached_property
    def batches(self) -> int:
        return volume(self.x.batch)

    @cached_property
    def mnk(self) -> tuple[int, int, int]:
        return volume(self.x.own), volume(self.w.own), volume(self.x.summed)

    @cached_property
    def epilogue_access(self) -> Access:
        return Access.of([self.epilogue, self.place], self.x.batch, self.x.own, self.w.own)

    @cached_property
    def stores_matrix(self) -> bool:
        """Whether the output is one dense [M, N] array."""
        return _same_offsets(self.place.subscripts[0], row_major((*self.x.own, *self.w.own)))


def match_contraction(value: Value, output: Load, indices: Group, shapes: Mapping[str, Shape]) -> Contraction | None:
    """None unless the value has just one reduction: a sum of products, with a result for each output."""
    reductions = [part for part in walk(value) if isinstance(part, Reduce)]
    if len(reductions) != 1 or has_guarded_reduction(value):
        return None
    (reduction,) = reductions
    pair = _operand_pair(reduction)
    if pair is None:
        return None
    x, w = pair
    used = [index for index in indices if index in reduction.free]
    if volume(used) < volume(indices) or x.free & set(used) == w.free & set(used):
        return None
    if used[-1] not in w.free:  # vectors of the output run along N
        x, w = w, x
    batch = tuple(index for index in used if index in x.free and index in w.free)
    summed = _summed_in_order(reduction.indices, [with_offsets(x, shapes), with_offsets(w, shapes)])

    def operand(side: Value) -> Operand:
        own = tuple(index for index in used if index in side.free and index not in batch)
        return Operand(with_offsets(side, shapes), batch, own, summed, _match_image(side, own, summed, shapes))

    unused = dict.fromkeys(set(indices) - set(used), Affine())  # each has extent 1
    epilogue = rewritten(value, lambda part: ACCUMULATOR if part is reduction else part)
    epilogue = substituted(with_offsets(epilogue, {**shapes, ACCUMULATOR.tensor: (1,)}), unused)
    place = substituted(with_offsets(output, shapes), unused)
    assert isinstance(place, Load)
    return Contraction(operand(x), operand(w), epilogue, place)


def is_worth_tiling(reduction: Reduce) -> bool:
    """Whether it is a GEMM in which both operands are used many times."""
    pair = _operand_pair(reduction)
    if pair is None:
        return False
    x, w = (side.free & reduction.free for side in pair)
    return all(volume(indices) >= MIN_TILED_EXTENT for indices in (x - w, w - x, reduction.indices))


def _operand_pair(reduction: Reduce) -> tuple[Value, Value] | None:
    """Shares a sum's factors between two operands, so that those are as small as they can be."""
    parts = list(itertools.islice(factors(reduction.body), MAX_FACTORS + 1))
    if reduction.kind != "sum" or not 2 <= len(parts) <= MAX_FACTORS:
        return None
    first, *others = parts
    pairs = []
    for goes_right in itertools.product((False, True), repeat=len(others)):
        left = [first, *(part for part, moved in zip(others, goes_right, strict=True) if not moved)]
        right = list(itertools.compress(others, goes_right))
        if right:
            pairs.append((_multiplied(left), _multiplied(right)))
    usable = [pair for pair in pairs if all(not side.free.isdisjoint(reduction.indices) for side in pair)]
    return min(usable, key=lambda pair: sum(volume(side.free) for side in pair), default=None)


def _multiplied(parts: Sequence[Value]) -> Value:
    return reduce(lambda a, b: call("mul", a, b), parts)


def _summed_in_order(summed: Group, operands: Sequence[Value]) -> Group:
    """Orders the summed indices as they lie in the first operand that is contiguous along one of them."""
    for load in loads(*operands):
        if any(stride(load, index) == 1 and index.extent > 1 for index in summed):
            return tuple(sorted(summed, key=lambda index: -abs(stride(load, index))))
    return summed


def _match_image(value: Value, own: Group, summed: Group, shapes: Mapping[str, Shape]) -> Image | None:
    """None unless the operand is exactly x[b, step*p + r - padding, step*q + s - padding, c], for all of an image."""
    load = value.body if isinstance(value, Guard) else value
    if not isinstance(load, Load) or len(load.subscripts) != 4 or len(own) != 3 or len(summed) != 3:
        return None
    b, p, q = own
    r, s, c = summed
    images, height, width, channels = shapes[load.tensor]
    step = load.subscripts[1].factor(p)
    padding = -load.subscripts[1].constant
    row = Affine.of([(p, step), (r, 1)], -padding)
    column = Affine.of([(q, step), (s, 1)], -padding)
    if load.subscripts != (plain(b), row, column, plain(c)) or step < 1 or padding < 0:
        return None
    padded_height = height + 2 * padding
    padded_width = width + 2 * padding
    rows = (padded_height - r.extent) // step + 1
    columns = (padded_width - r.extent) // step + 1
    if (b.extent, p.extent, q.extent, s.extent, c.extent) != (images, rows, columns, r.extent, channels):
        return None
    bounds = value.bounds if isinstance(value, Guard) else ()
    if set(bounds) != set(overhangs(load, shapes[load.tensor])):
        return None
    if images * padded_height * padded_width > MAX_IMAGE_PIXELS:
        return None
    return Image(height, width, channels, rows, columns, r.extent, step, padding)


def _same_offsets(a: Affine, b: Affine) -> bool:
    """Whether they are equal but for indices of extent 1, which are always 0."""
    difference = Affine.total([(a, 1), (b, -1)])
    return difference.lowest == difference.highest == 0
