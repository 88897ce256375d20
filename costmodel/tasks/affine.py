"""Loop indices, and affine functions of them, such as the subscript `2*p + r - 1`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple


class Index(NamedTuple):
    name: str
    extent: int


class Affine(NamedTuple):
    """The sum of each index times its factor, plus a constant. The terms are sorted, so equal sums are equal."""

    terms: tuple[tuple[Index, int], ...] = ()
    constant: int = 0

    @classmethod
    def of(cls, terms: Iterable[tuple[Index, int]], constant: int = 0) -> "Affine":
        factors: defaultdict[Index, int] = defaultdict(int)
        for index, factor in terms:
            factors[index] += factor
        return cls(tuple(sorted((index, factor) for index, factor in factors.items() if factor)), constant)

    @classmethod
    def total(cls, parts: Iterable[tuple["Affine", int]]) -> "Affine":
        """The sum of the parts, each times its scale."""
        parts = list(parts)
        terms = ((index, factor * scale) for part, scale in parts for index, factor in part.terms)
        return cls.of(terms, sum(part.constant * scale for part, scale in parts))

    @property
    def indices(self) -> frozenset[Index]:
        return frozenset(index for index, _ in self.terms)

    @property
    def lowest(self) -> int:
        return self.constant + sum(min(0, factor) * (index.extent - 1) for index, factor in self.terms)

    @property
    def highest(self) -> int:
        return self.constant + sum(max(0, factor) * (index.extent - 1) for index, factor in self.terms)

    def factor(self, index: Index) -> int:
        return next((factor for other, factor in self.terms if other == index), 0)

    def within(self, size: int) -> bool:
        return self.lowest >= 0 and self.highest < size

    def shifted(self, by: int) -> "Affine":
        return Affine(self.terms, self.constant + by)

    def substituted(self, values: Mapping[Index, "Affine"]) -> "Affine":
        parts = ((values.get(index) or plain(index), factor) for index, factor in self.terms)
        return Affine.total(parts).shifted(self.constant)


def plain(index: Index) -> Affine:
    """The index by itself."""
    return Affine(((index, 1),))


def volume(indices: Iterable[Index]) -> int:
    """How many points a loop nest over the indices has."""
    return math.prod(index.extent for index in indices)


def dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def flattened(subscripts: Sequence[Affine], shape: Sequence[int]) -> Affine:
    """The offset into a dense array."""
    return Affine.total(zip(subscripts, dense_strides(shape), strict=True))


def row_major(indices: Sequence[Index]) -> Affine:
    return flattened([plain(index) for index in indices], [index.extent for index in indices])


def unflattened(offset: Affine, shape: Sequence[int]) -> tuple[Affine, ...] | None:
    """The subscripts of an offset into a dense array. None if an index runs across two axes."""
    terms = {index: factor for index, factor in offset.terms if index.extent > 1}
    constant = offset.constant
    subscripts = []
    for size, stride in zip(shape, dense_strides(shape), strict=True):
        on_axis = [index for index, factor in terms.items() if size > 1 and factor % stride == 0]
        position, constant = divmod(constant, stride)
        subscripts.append(Affine.of([(index, terms.pop(index) // stride) for index in on_axis], position))
    return tuple(subscripts) if not terms and all(map(Affine.within, subscripts, shape)) else None
