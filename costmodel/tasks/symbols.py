"""Sizes that are known only at run time, as polynomials that can stand wherever an int does.

Code that is given them computes its result for every value at once. Each symbol also has a hint, a typical value.
Whatever cannot be proved, such as `tokens < 512`, is answered as at the hints and noted as a guard, and the result then
holds wherever all the guards do. Only equality notes nothing: sizes are equal if they are the same polynomial.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, cast

import numpy as np

Monomial = tuple[int, ...]  # the numbers of its atoms in their scope, sorted. That of the constant is empty
Terms = Mapping[Monomial, int]
Function = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Atom:
    """A symbol, or a function of two sizes that is no polynomial."""

    hint: int
    lowest: int | None  # None if no bound is known
    function: Function | None = None
    operands: tuple[int, ...] = ()


class Scope:
    """Some symbols, and the guards on them that have been noted so far."""

    def __init__(self, hints: Sequence[int], lowest: Sequence[int | None]) -> None:
        self.hints = tuple(hints)
        self.lowest = tuple(lowest)
        self.atoms = list(map(Atom, hints, lowest))  # the symbols come first
        self.guards: dict[int, None] = {}  # sizes that must not be negative, in the order in which they arose
        self.symbols = [self._size_of(number) for number in range(len(hints))]
        self._derived: dict[tuple[Function, int, int], int] = {}

    def derived(self, function: Function, left: int, right: int, lowest: int | None) -> int:
        key = (function, left, right)
        if key not in self._derived:
            self.atoms.append(Atom(function(hint(left), hint(right)), lowest, function, (left, right)))
            self._derived[key] = self._size_of(len(self.atoms) - 1)
        return self._derived[key]

    def _size_of(self, atom: int) -> int:
        return _size(self, {(atom,): 1})


class Point:
    """A value for each symbol. It serves any scope that numbers its symbols alike.

    The values may be another scope's symbols, which moves a size into that scope.
    """

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = tuple(values)
        self._known: dict[Size, Any] = {}

    def __call__(self, size: Any) -> Any:
        """The value of a size here. Anything else is returned as it is."""
        if not isinstance(size, Size):
            return size
        if size not in self._known:
            products = (
                math.prod((self._atom(size.scope, number) for number in monomial), start=factor)
                for monomial, factor in size.terms.items()
            )
            self._known[size] = sum(products)
        return self._known[size]

    def satisfies(self, scope: Scope) -> bool:
        return all(self(guard) >= 0 for guard in scope.guards)

    def _atom(self, scope: Scope, number: int) -> Any:
        atom = scope.atoms[number]
        if atom.function is None:
            return self.values[number]
        return atom.function(*map(self, atom.operands))


class Size:
    """A polynomial that is not constant. Annotations call it an int, since it is made to be used as one."""

    def __init__(self, scope: Scope, terms: Terms) -> None:
        self.scope = scope
        self.terms = terms
        self._hash = hash((scope, frozenset(terms.items())))

    @cached_property
    def hint(self) -> int:
        atoms = self.scope.atoms
        return sum(
            factor * math.prod(atoms[number].hint for number in monomial) for monomial, factor in self.terms.items()
        )

    @cached_property
    def lowest(self) -> int | None:
        """Its value with each atom at its lowest, if it can only grow from there."""
        shifted: defaultdict[Monomial, int] = defaultdict(int)
        for monomial, factor in self.terms.items():
            product: Terms = {(): factor}
            for number in monomial:
                bound = self.scope.atoms[number].lowest
                if bound is None:
                    return None
                product = _product(product, {(number,): 1, (): bound})
            for part, part_factor in product.items():
                shifted[part] += part_factor
        constant = shifted.pop((), 0)
        return constant if min(shifted.values()) >= 0 else None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.scope is other.scope and self.terms == other.terms

    def __repr__(self) -> str:
        terms = sorted(self.terms.items())
        return " + ".join("*".join([str(factor), *(f"s{number}" for number in monomial)]) for monomial, factor in terms)

    def __add__(self, other: Any) -> Any:
        if not _is_whole(other):
            return float(self) + other
        total = defaultdict(int, self.terms)
        for monomial, factor in self._terms_of(other).items():
            total[monomial] += factor
        return _size(self.scope, total)

    def __mul__(self, other: Any) -> Any:
        if not _is_whole(other):
            return float(self) * other
        return _size(self.scope, _product(self.terms, self._terms_of(other)))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return maximum(cast(int, self), -self)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return self._quotient(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self._quotient(other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __ge__(self, other: Any) -> bool:
        return _is_not_negative(self - other)

    def __le__(self, other: Any) -> bool:
        return _is_not_negative(other - self)

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __index__(self) -> int:
        """Whatever needs a plain number pins the size to its hint."""
        _is_not_negative(self - self.hint)
        _is_not_negative(self.hint - self)
        return self.hint

    def __str__(self) -> str:
        return str(int(self))

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __pow__(self, power: Any) -> Any:
        return math.prod([self] * power) if isinstance(power, int) and power >= 0 else int(self) ** power

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any) -> Any:
        """The blocks of a kernel are worked out with NumPy, since plans need them for many schedules at once."""
        if method != "__call__" or ufunc not in UFUNCS or any(map(np.ndim, operands)):
            return NotImplemented
        return UFUNCS[ufunc](*map(plain_size, operands))

    def _terms_of(self, other: Any) -> Terms:
        other = _unwrapped(other)
        if not isinstance(other, Size):
            return {(): int(other)} if other else {}
        assert other.scope is self.scope
        return other.terms

    def _quotient(self, dividend: Any, divisor: Any) -> Any:
        dividend, divisor = plain_size(dividend), plain_size(divisor)
        if divisor < 0:
            return self._quotient(-dividend, -divisor)
        if not divisor:
            raise ZeroDivisionError("a size is divided by zero")
        whole = _size(self.scope, _whole_quotient(self._terms_of(dividend), self._terms_of(divisor)))
        rest = dividend - whole * divisor
        if not is_symbolic(rest) and not is_symbolic(divisor):
            return whole + rest // divisor
        for step in (0, 1):
            if _is_at_least(rest + step * divisor, 0) and _is_at_least(divisor - (rest + step * divisor), 1):
                return whole - step
        if not is_symbolic(divisor) and lowest(rest) is None and lowest(-rest) is not None:
            return whole - (divisor - 1 - rest) // divisor  # the same number, in a form that has a bound
        bound = lowest(rest)
        if bound is not None:
            bound = min(bound, 0) if is_symbolic(divisor) else bound // divisor
        return whole + self.scope.derived(operator.floordiv, rest, divisor, bound)


def is_symbolic(size: Any) -> bool:
    return isinstance(size, Size)


def hint(size: Any) -> Any:
    """A size's typical value, for choices that affect only speed. It notes no guard."""
    return size.hint if isinstance(size, Size) else size


def lowest(size: int) -> int | None:
    return size.lowest if isinstance(size, Size) else size


def plain_size(number: Any) -> int:
    """One of NumPy's scalars as an int. A symbolic size stays as it is."""
    number = _unwrapped(number)
    return cast(int, number) if isinstance(number, Size) else int(number)


def maximum(*sizes: int) -> int:
    """Unlike `max`, it notes no guard."""
    return reduce(_larger, sizes)


def minimum(*sizes: int) -> int:
    """Unlike `min`, it notes no guard."""
    return reduce(_smaller, sizes)


def are_equal(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether two shapes are equal. Unlike `==`, it notes a guard where that is so but cannot be proved."""
    return len(a) == len(b) and all(x <= y <= x for x, y in zip(a, b, strict=True))


def scope_of(sizes: Iterable[Any]) -> Scope | None:
    return next((size.scope for size in sizes if isinstance(size, Size)), None)


def _larger(a: int, b: int) -> int:
    if _is_at_least(a - b, 0):
        return a
    if _is_at_least(b - a, 0):
        return b
    bound = max((bound for bound in (lowest(a), lowest(b)) if bound is not None), default=None)
    return cast(Scope, scope_of((a, b))).derived(_larger, a, b, bound)


def _smaller(a: int, b: int) -> int:
    if _is_at_least(a - b, 0):
        return b
    if _is_at_least(b - a, 0):
        return a
    bounds = [bound for bound in (lowest(a), lowest(b)) if bound is not None]
    return cast(Scope, scope_of((a, b))).derived(_smaller, a, b, min(bounds) if len(bounds) == 2 else None)


UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.minimum: minimum,
    np.maximum: maximum,
}


def _size(scope: Scope, terms: Terms) -> int:
    """A constant polynomial is a plain int."""
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return cast(int, Size(scope, terms)) if any(terms) else terms.get((), 0)


def _is_whole(number: Any) -> bool:
    return isinstance(_unwrapped(number), Size | int)


def _unwrapped(number: Any) -> Any:
    return number.item() if isinstance(number, np.ndarray | np.generic) and not number.ndim else number


def _is_at_least(size: int, bound: int) -> bool:
    """Whether that is proved."""
    least = lowest(size)
    return least is not None and least >= bound


def _is_not_negative(size: Any) -> bool:
    if not isinstance(size, Size):
        return size >= 0
    answer = size.hint >= 0
    guard = cast(int, size) if answer else -size - 1
    if not _is_at_least(guard, 0):
        size.scope.guards[guard] = None
    return answer


def _product(a: Terms, b: Terms) -> Terms:
    terms: defaultdict[Monomial, int] = defaultdict(int)
    for a_monomial, a_factor in a.items():
        for b_monomial, b_factor in b.items():
            terms[tuple(sorted(a_monomial + b_monomial))] += a_factor * b_factor
    return terms


def _whole_quotient(dividend: Terms, divisor: Terms) -> Terms:
    """Long division, which passes over each term that the divisor's leading term does not divide."""
    leading = max(divisor, key=_degree_order)
    rest = defaultdict(int, dividend)
    quotient = {}
    while rest:
        monomial = max(rest, key=_degree_order)
        factor, remainder = divmod(rest[monomial], divisor[leading])
        cofactor = _without(monomial, leading)
        if factor and not remainder and cofactor is not None:
            quotient[cofactor] = factor
            for part, part_factor in _product({cofactor: factor}, divisor).items():
                rest[part] -= part_factor
        del rest[monomial]
    return quotient


def _degree_order(monomial: Monomial) -> tuple[int, Monomial]:
    return len(monomial), monomial[::-1]


def _without(monomial: Monomial, factor: Monomial) -> Monomial | None:
    """None unless the factor divides the monomial."""
    atoms = list(monomial)
    for atom in factor:
        if atom not in atoms:
            return None
        atoms.remove(atom)
    return tuple(atoms)
