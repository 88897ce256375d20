"""What an expression means: statements over indices, as graphs of values."""

import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar

from costmodel.tasks.affine import Affine, Index, plain
from costmodel.tasks.symbols import is_symbolic

Shape = tuple[int, ...]
Bound = tuple[Affine, int]  # holds where 0 <= the sum < the size


class Interned(type):
    """Equal values are one object. So they compare in constant time, and a shared part is computed once."""

    _known: ClassVar[weakref.WeakValueDictionary[Any, Any]] = weakref.WeakValueDictionary()
    _lock = threading.Lock()

    def __call__(cls, *parts: Any) -> Any:
        # 0.0 equals -0.0, but a division tells them apart.
        key = (cls, parts, math.copysign(1, parts[0])) if cls is Constant else (cls, parts)
        with Interned._lock:
            if (value := Interned._known.get(key)) is None:
                value = Interned._known[key] = super().__call__(*parts)
        return value


@dataclass(frozen=True, eq=False)
class Value(metaclass=Interned):
    """A node of a statement's right side: a number for each point of its indices."""

    @property
    def operands(self) -> tuple["Value", ...]:
        return ()

    @property
    def affines(self) -> tuple[Affine, ...]:
        return ()

    def rebuilt(self, operands: tuple["Value", ...], affines: tuple[Affine, ...]) -> "Value":
        """The same kind of node with other operands and affines."""
        return self

    @cached_property
    def free(self) -> frozenset[Index]:
        """The indices that it varies with."""
        of_operands = (operand.free for operand in self.operands)
        of_affines = (affine.indices for affine in self.affines)
        return frozenset[Index]().union(*of_operands, *of_affines)

    @cached_property
    def depth(self) -> int:
        """How deeply reductions nest in it."""
        return max((operand.depth for operand in self.operands), default=0)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))


@dataclass(frozen=True, eq=False)
class Constant(Value):
    number: float


@dataclass(frozen=True, eq=False)
class Position(Value):
    """Indices as a number, as in a causal mask."""

    where: Affine

    @property
    def affines(self) -> tuple[Affine, ...]:
        return (self.where,)

    def rebuilt(self, operands: tuple[Value, ...], affines: tuple[Affine, ...]) -> Value:
        return Position(*affines)


@dataclass(frozen=True, eq=False)
class Load(Value):
    """Reads a tensor. In a formula its subscripts may leave the tensor; in a stage a `Guard` keeps them inside."""

    tensor: str
    subscripts: tuple[Affine, ...]

    @property
    def affines(self) -> tuple[Affine, ...]:
        return self.subscripts

    def rebuilt(self, operands: tuple[Value, ...], affines: tuple[Affine, ...]) -> Value:
        return Load(self.tensor, affines)


@dataclass(frozen=True, eq=False)
class Call(Value):
    function: str
    arguments: tuple[Value, ...]

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.arguments

    def rebuilt(self, operands: tuple[Value, ...], affines: tuple[Affine, ...]) -> Value:
        return Call(self.function, operands)


@dataclass(frozen=True, eq=False)
class Reduce(Value):
    kind: str
    indices: tuple[Index, ...]
    body: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.body,)

    def rebuilt(self, operands: tuple[Value, ...], affines: tuple[Affine, ...]) -> Value:
        return Reduce(self.kind, self.indices, *operands)

    @cached_property
    def free(self) -> frozenset[Index]:
        return self.body.free - set(self.indices)

    @cached_property
    def depth(self) -> int:
        return self.body.depth + 1


@dataclass(frozen=True, eq=False)
class Guard(Value):
    """`body` where every bound holds. Elsewhere it is `fill`, and `body` is not evaluated."""

    bounds: tuple[Bound, ...]
    body: Value
    fill: float

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.body,)

    @property
    def affines(self) -> tuple[Affine, ...]:
        return tuple(where for where, _ in self.bounds)

    def rebuilt(self, operands: tuple[Value, ...], affines: tuple[Affine, ...]) -> Value:
        sizes = [size for _, size in self.bounds]
        return Guard(tuple(zip(affines, sizes, strict=True)), operands[0], self.fill)


@dataclass(frozen=True)
class Statement:
    name: str
    indices: tuple[Index, ...]
    value: Value

    @property
    def shape(self) -> Shape:
        return tuple(index.extent for index in self.indices)

    @property
    def load(self) -> Load:
        return Load(self.name, tuple(map(plain, self.indices)))

    @property
    def reads(self) -> list[str]:
        return list(dict.fromkeys(part.tensor for part in walk(self.value) if isinstance(part, Load)))


@dataclass(frozen=True)
class Formula:
    inputs: tuple[tuple[str, Shape], ...]
    statements: tuple[Statement, ...]  # the last is the output

    @property
    def output(self) -> Statement:
        return self.statements[-1]

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return dict(self.inputs) | {statement.name: statement.shape for statement in self.statements}

    @property
    def is_symbolic(self) -> bool:
        values = (statement.value for statement in self.statements)
        return any(is_symbolic(size) for shape in self.shapes.values() for size in shape) or has_symbols(*values)

    def with_sizes(self, change: Callable[[int], int]) -> "Formula":
        """The formula with `change` applied to each extent, factor and constant of its subscripts."""

        def indices(old: Sequence[Index]) -> tuple[Index, ...]:
            return tuple(Index(index.name, change(index.extent)) for index in old)

        def affine(old: Affine) -> Affine:
            terms = ((Index(index.name, change(index.extent)), change(factor)) for index, factor in old.terms)
            return Affine.of(terms, change(old.constant))

        def value(old: Value) -> Value:
            if isinstance(old, Reduce):
                return Reduce(old.kind, indices(old.indices), old.body)
            return old.rebuilt(old.operands, tuple(map(affine, old.affines)))

        return Formula(
            tuple((name, tuple(map(change, shape))) for name, shape in self.inputs),
            tuple(Statement(old.name, indices(old.indices), rewritten(old.value, value)) for old in self.statements),
        )

    def without_unused(self) -> "Formula":
        """Drops the statements that the output does not depend on. All inputs stay."""
        needed = {self.output.name}
        used = []
        for statement in reversed(self.statements):
            if statement.name in needed:
                used.append(statement)
                needed.update(statement.reads)
        return Formula(self.inputs, tuple(reversed(used)))


def call(function: str, *arguments: Value | float) -> Value:
    operands = (argument if isinstance(argument, Value) else Constant(float(argument)) for argument in arguments)
    return Call(function, tuple(operands))


def walk(*roots: Value, enter: Callable[[Value], bool] = lambda value: True) -> Iterator[Value]:
    """Yields each distinct part once, after its operands. It skips the operands of a part that `enter` refuses."""
    seen: set[Value] = set()

    def visit(value: Value) -> Iterator[Value]:
        if value not in seen:
            seen.add(value)
            for operand in value.operands if enter(value) else ():
                yield from visit(operand)
            yield value

    for root in roots:
        yield from visit(root)


def has_symbols(*roots: Value) -> bool:
    """Whether a subscript or a reduction in these values has a symbolic size."""
    sizes = []
    for part in walk(*roots):
        if isinstance(part, Reduce):
            sizes += [index.extent for index in part.indices]
        for affine in part.affines:
            sizes += [affine.constant, *(size for index, factor in affine.terms for size in (index.extent, factor))]
    return any(map(is_symbolic, sizes))


def rewritten(root: Value, change: Callable[[Value], Value]) -> Value:
    """Rewrites a value from its leaves up. `change` sees each part once, with its operands already changed."""
    done: dict[Value, Value] = {}
    for value in walk(root):
        done[value] = change(value.rebuilt(tuple(done[operand] for operand in value.operands), value.affines))
    return done[root]


def substituted(root: Value, values: Mapping[Index, Affine]) -> Value:
    """Replaces free indices. The new ones must not be those of a reduction inside."""
    done: dict[Value, Value] = {}

    def visit(value: Value) -> Value:
        if value.free.isdisjoint(values):
            return value
        if isinstance(value, Reduce) and not values.keys().isdisjoint(value.indices):
            return substituted(value, {index: new for index, new in values.items() if index not in value.indices})
        if value not in done:
            affines = tuple(affine.substituted(values) for affine in value.affines)
            done[value] = value.rebuilt(tuple(map(visit, value.operands)), affines)
        return done[value]

    return visit(root)


def overhangs(load: Load, shape: Shape) -> tuple[Bound, ...]:
    """The subscripts that can leave the tensor."""
    return tuple((where, size) for where, size in zip(load.subscripts, shape, strict=True) if not where.within(size))


def own_loads(body: Value) -> list[Load]:
    """The loads of a reduction's body that are in no further reduction."""
    return [part for part in walk(body, enter=lambda value: not isinstance(value, Reduce)) if isinstance(part, Load)]


def factors(value: Value) -> Iterator[Value]:
    """The factors of nested multiplications. Any other value is its own one factor."""
    if isinstance(value, Call) and value.function == "mul":
        for operand in value.operands:
            yield from factors(operand)
    else:
        yield value
