"""Recognises a batched matrix product: y[batch, m, n] = epilogue(sum over k of x[batch, m, k] * w[batch, n, k])."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

from costmodel.kernels.lowering.loops import Group, coalesced, loads, stride, with_offsets
from costmodel.tasks.affine import Affine, Index, plain, row_major, volume
from costmodel.tasks.formula import Call, Guard, Load, Reduce, Shape, Value, call, factors, rewritten, substituted, walk

ACCUMULATOR = Load("sums", (Affine(),))  # stands for the product in an epilogue
MOST_FACTORS = 6
FEWEST_WORTH_TILING = 4  # rows, columns and terms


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
        return sum(stride(load, self.along[-1]) not in (0, 1) for load in loads(*self.values))


@dataclass(frozen=True)
class Operand:
    value: Value  # with offsets
    batch: Group
    own: Group
    summed: Group
    image: Image | None

    @cached_property
    def along_k(self) -> Access:
        return Access.of([self.value], self.batch, self.own, self.summed)

    @cached_property
    def along_runs(self) -> Access:
        """Along K too, in the longest runs: a whole row of a filter is one."""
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
        return isinstance(self.value, Load) and _same(self.value.subscripts[0], row_major(order))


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
        return _same(self.place.subscripts[0], row_major((*self.x.own, *self.w.own)))


def contraction_of(value: Value, output: Load, indices: Group, shapes: Mapping[str, Shape]) -> Contraction | None:
    if value.depth != 1:
        return None
    product, *others = (part for part in walk(value) if isinstance(part, Reduce))
    if others or any(isinstance(part, Guard) and part.depth for part in walk(value)) or not (sides := _sides(product)):
        return None
    x, w = sides
    used = [index for index in indices if index in product.free]
    if volume(used) < volume(indices) or x.free & set(used) == w.free & set(used):
        return None
    if used[-1] not in w.free:  # vectors of the output run along N
        x, w = w, x
    batch = tuple(index for index in used if index in x.free and index in w.free)
    flat = [with_offsets(side, shapes) for side in (x, w)]
    summed = _summed_in_order(product.indices, flat)
    operands = []
    for side, offsets in zip((x, w), flat, strict=True):
        own = tuple(index for index in used if index in side.free and index not in batch)
        operands.append(Operand(offsets, batch, own, summed, _image(side, own, summed, shapes)))
    unused = dict.fromkeys(set(indices) - set(used), Affine())  # each has extent 1
    epilogue, place = (
        substituted(with_offsets(part, {**shapes, ACCUMULATOR.tensor: (1,)}), unused)
        for part in (rewritten(value, lambda part: ACCUMULATOR if part is product else part), output)
    )
    assert isinstance(place, Load)
    return Contraction(operands[0], operands[1], epilogue, place)


def is_worth_tiling(reduction: Reduce) -> bool:
    """Whether it is a product in which both operands are used many times."""
    if not (sides := _sides(reduction)):
        return False
    x, w = (side.free & reduction.free for side in sides)
    return min(volume(x - w), volume(w - x), volume(reduction.indices)) >= FEWEST_WORTH_TILING


def _sides(reduction: Reduce) -> tuple[Value, Value] | None:
    """A sum's factors as the two smallest operands."""
    parts = list(itertools.islice(factors(reduction.body), MOST_FACTORS + 1))
    if reduction.kind != "sum" or not 2 <= len(parts) <= MOST_FACTORS:
        return None

    def side(choices: Sequence[int], chosen: int) -> Value:
        return reduce(lambda a, b: call("mul", a, b), (p for p, c in zip(parts, choices, strict=True) if c == chosen))

    choices = [(0, *rest) for rest in itertools.product((0, 1), repeat=len(parts) - 1) if any(rest)]
    pairs = [(side(choice, 0), side(choice, 1)) for choice in choices]
    usable = [pair for pair in pairs if all(not part.free.isdisjoint(reduction.indices) for part in pair)]
    return min(usable, key=lambda pair: sum(volume(part.free) for part in pair), default=None)


def _summed_in_order(summed: Group, operands: Sequence[Value]) -> Group:
    """As the first operand that is contiguous along one of them stores them."""
    for load in loads(*operands):
        if any(stride(load, index) == 1 < index.extent for index in summed):
            return tuple(sorted(summed, key=lambda index: -abs(stride(load, index))))
    return summed


def _image(value: Value, own: Group, summed: Group, shapes: Mapping[str, Shape]) -> Image | None:
    load = value.body if isinstance(value, Guard) else value
    if not isinstance(load, Load) or (len(load.subscripts), len(own), len(summed)) != (4, 3, 3):
        return None
    (b, p, q), (r, s, c), (images, height, width, channels) = own, summed, shapes[load.tensor]
    step, padding = load.subscripts[1].factor(p), -load.subscripts[1].constant
    rows, columns = (Affine.of([(at, step), (tap, 1)], -padding) for at, tap in ((p, r), (q, s)))
    if load.subscripts != (plain(b), rows, columns, plain(c)) or step < 1 or padding < 0:
        return None
    bounds = {(where, size) for where, size in ((rows, height), (columns, width)) if not where.within(size)}
    sides = [(side + 2 * padding - r.extent) // step + 1 for side in (height, width)]
    if [b.extent, p.extent, q.extent, s.extent, c.extent] != [images, *sides, r.extent, channels]:
        return None
    fits = images * (height + 2 * padding) * (width + 2 * padding) < 2**31  # the kernels count pixels in 32 bits
    exact = bounds == set(value.bounds if isinstance(value, Guard) else ())
    return Image(height, width, channels, p.extent, q.extent, r.extent, step, padding) if fits and exact else None


def _same(a: Affine, b: Affine) -> bool:
    def moving(affine: Affine) -> tuple[set[tuple[Index, int]], int]:
        return {term for term in affine.terms if term[0].extent > 1}, affine.constant

    return moving(a) == moving(b)
