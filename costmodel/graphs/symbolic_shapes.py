"""The sizes that Dynamo lets vary in a graph, and fake tensors with which one trace covers all their values."""

import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

from costmodel.graphs.recorder import Untraceable, require_plain_input
from costmodel.tasks.symbols import Point, Scope, maximum, minimum

MIN_SYMBOLIC_SIZE = 2  # PyTorch gives the sizes 0 and 1 graphs of their own

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    sympy.Add: lambda *terms: sum(terms),
    sympy.Mul: lambda *factors: math.prod(factors),
    FloorDiv: operator.floordiv,
    Mod: operator.mod,
    PythonMod: operator.mod,
    Max: maximum,
    Min: minimum,
}


class SymbolicShapes:
    """The symbols in the arguments of one of Dynamo's graphs."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        self.numbers: dict[int, list[Any]] = {}  # of each argument that has a symbol, as ints and sympy expressions
        self.lowest: dict[sympy.Symbol, int | None] = {}
        self._sources: list[tuple[int, int]] = []  # of each symbol: its argument, and its place among those numbers
        for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
            numbers = _numbers(node.meta.get("example_value"))
            if any(isinstance(number, torch.SymInt) for number in numbers):
                self.numbers[position] = [_expression(number) for number in numbers]
            for place, number in enumerate(numbers):
                symbol = _expression(number)
                if isinstance(symbol, sympy.Symbol) and symbol not in self.lowest:
                    bound = number.node.shape_env.var_to_range[symbol].lower
                    self.lowest[symbol] = int(bound) if isinstance(bound, sympy.Integer) else None
                    self._sources.append((position, place))

    def values(self, arguments: Sequence[Any]) -> list[int]:
        """Of each symbol, in one call."""
        return [_numbers(arguments[position])[place] for position, place in self._sources]


class SymbolicCall:
    """One call's arguments as fake tensors, and the other calls that a trace on those can stand for.

    It has its own `ShapeEnv`, since Dynamo's takes no more guards once its graph is compiled.
    """

    def __init__(self, shapes: SymbolicShapes, arguments: Sequence[Any], kept: Collection[int]) -> None:
        """The arguments at the positions `kept` stay real."""
        hints = shapes.values(arguments)
        self.scope = Scope(hints, list(shapes.lowest.values()))
        self._environment = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._environment, allow_non_fake_inputs=True)
        self._symbols = [
            self._new_symbol(number, hint, lowest)
            for number, (hint, lowest) in enumerate(zip(hints, self.scope.lowest, strict=True))
        ]
        own_symbols = [_expression(symbol) for symbol in self._symbols]
        self._sizes: dict[Any, int] = dict(zip(own_symbols, self.scope.symbols, strict=True))
        self._guards: str | None = None

        renamed = dict(zip(shapes.lowest, own_symbols, strict=True))
        expressions = {
            position: [sympy.sympify(number).xreplace(renamed) for number in numbers]
            for position, numbers in shapes.numbers.items()
        }
        self._numbers = {position: list(map(self._size, listed)) for position, listed in expressions.items()}
        if not self._describes(arguments, Point(hints)):
            raise Untraceable("its arguments do not have the shapes that Dynamo saw")
        self.arguments = [
            argument if position in kept else self._fake(argument, expressions.get(position))
            for position, argument in enumerate(arguments)
        ]

    @contextmanager
    def faking(self) -> Iterator[None]:
        """Around the trace. Some operators take symbolic sizes only in their Python form."""
        with self._mode, enable_python_dispatcher():
            yield

    def size(self, number: Any) -> Any:
        """One of PyTorch's symbolic ints as one of ours. A symbolic float or bool is pinned by a guard."""
        if isinstance(number, torch.SymFloat):
            return float(number)
        if isinstance(number, torch.SymBool):
            return bool(number)
        return self._size(number.node.expr) if isinstance(number, torch.SymInt) else number

    def close(self) -> None:
        """Takes the guards that tracing noted, and lets go of the fake tensors."""
        self._guards = self._environment.produce_guards_expression(self._symbols)
        self.arguments = []

    def covers(self, arguments: Sequence[Any], point: Point) -> bool:
        """Whether the graph that was traced and compiled holds for a call with these sizes."""
        if self._guards and not self._environment.evaluate_guards_expression(self._guards, point.values):
            return False
        return point.satisfies(self.scope) and self._describes(arguments, point)

    def _describes(self, arguments: Sequence[Any], point: Point) -> bool:
        for position, numbers in self._numbers.items():
            actual = _numbers(arguments[position])
            expected = list(map(point, numbers))
            if actual != expected and _without_idle_strides(actual) != _without_idle_strides(expected):
                return False
        return True

    def _new_symbol(self, number: int, hint: int, lowest: int | None) -> Any:
        source = ConstantSource(f"size{number}")
        if lowest is not None and lowest >= MIN_SYMBOLIC_SIZE:
            symbol = self._environment.create_symbol(hint, source, DimDynamic.DYNAMIC)
        else:
            symbol = self._environment.create_unspecified_symbol(hint, source, DimDynamic.DYNAMIC)
        return self._environment.create_symintnode(symbol, hint=hint, source=source)

    def _fake(self, argument: Any, expressions: Sequence[Any] | None) -> Any:
        numbers = _numbers(argument)
        if expressions:
            hints = Point(self.scope.hints)
            numbers = [self._environment.create_symintnode(part, hint=hints(self._size(part))) for part in expressions]
        if not isinstance(argument, torch.Tensor):
            return numbers[0] if expressions else argument
        require_plain_input(argument)
        shape, strides = numbers[: argument.ndim], numbers[argument.ndim :]
        with self._mode:
            return torch.empty_strided(shape, strides, dtype=argument.dtype, device=argument.device)

    def _size(self, expression: Any) -> int:
        if expression not in self._sizes:
            self._sizes[expression] = self._converted(expression)
        return self._sizes[expression]

    def _converted(self, expression: Any) -> int:
        if isinstance(expression, sympy.Integer):
            return int(expression)
        if isinstance(expression, sympy.Pow) and expression.exp.is_Integer and expression.exp > 0:
            return self._size(expression.base) ** int(expression.exp)
        for kind, function in FUNCTIONS.items():
            if isinstance(expression, kind):
                return function(*map(self._size, expression.args))
        raise Untraceable(f"it has a size of {expression}")


def _numbers(argument: Any) -> list[Any]:
    """A tensor's sizes and then its strides, or an int alone."""
    if isinstance(argument, torch.Tensor):
        is_strided = argument.layout == torch.strided and not argument.is_nested
        return [*argument.shape, *argument.stride()] if is_strided else []
    return [argument] if isinstance(argument, int | torch.SymInt) else []


def _expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, torch.SymInt) else number


def _without_idle_strides(numbers: Sequence[int]) -> list[int]:
    """The stride of an axis of one value is never used."""
    rank = len(numbers) // 2
    shape = numbers[: len(numbers) - rank]
    return [*shape, *(stride for size, stride in zip(shape, numbers[len(shape) :], strict=False) if size != 1)]
