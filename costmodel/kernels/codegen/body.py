"""The lines that compute values. Each value is `vec name[U]`: some vectors in C, and some floats in CUDA."""

import itertools
import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from costmodel.kernels.codegen.frame import Frame
from costmodel.kernels.lowering.loops import Group, stride
from costmodel.tasks.affine import Affine, Index, volume
from costmodel.tasks.formula import Bound, Call, Constant, Guard, Load, Position, Reduce, Value
from costmodel.tasks.functions import REDUCTIONS

OPERATORS = {"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}"}
SMALL_WINDOW = 9
COMBINE = {"sum": "add", "max": "maximum", "min": "minimum"}


def literal(number: float) -> str:
    return f"splat({'-' * (number < 0)}INFINITE)" if math.isinf(number) else f"splat({number!r}f)"


def applied(function: str, *arguments: str) -> str:
    return OPERATORS[function].format(*arguments) if function in OPERATORS else f"{function}_({', '.join(arguments)})"


class Body:
    """One function's lines. Vectors run along `along`, and only the lanes in `mask` touch memory."""

    def __init__(self, frame: Frame, along: Index, width: int = 1) -> None:
        """`width` matters to CUDA alone, whose wide accesses must be aligned."""
        self.frame, self.along, self._width = frame, along, width
        self.lines: list[str] = []
        self.known: ChainMap[Value, str] = ChainMap()
        self.mask = "mask"
        self._variables: dict[Index, str] = {}
        self._numbers, self._indent = itertools.count(), 1

    def function(self, signature: str) -> str:
        return f"INLINE {signature} {{\n" + "".join(f"{line}\n" for line in self.lines) + "}\n"

    def add(self, line: str) -> None:
        self.lines.append("  " * self._indent + line)

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.add(f"{opening} {{".lstrip())
        self._indent, self.known, mask = self._indent + 1, self.known.new_child(), self.mask
        yield
        self._indent, self.known, self.mask = self._indent - 1, self.known.parents, mask
        self.add("}")

    def variable(self, index: Index) -> str:
        return self._variables.setdefault(index, f"i{len(self._variables)}")

    def decode(self, group: Group, position: str) -> None:
        """Declares the indices of a flat position."""
        for index in reversed(group[1:]):
            extent = f"(count){self.frame.size(index.extent)}"
            self.add(f"offset {self.variable(index)} = {position} % {extent}; {position} /= {extent};")
        if group:
            self.add(f"offset {self.variable(group[0])} = {position};")

    def position(self, where: Affine) -> str:
        """Of the first lane."""
        factors = dict(where.terms)
        terms = [
            name if index == self.along and factors[index] == 1 else f"{name} * {self.frame.size(factors[index])}"
            for index, name in self._variables.items()
            if index in factors
        ]
        assert len(terms) == len(factors)
        return " + ".join([*terms, self.frame.size(where.constant)] if where.constant else terms) or "0"

    def address(self, load: Load) -> str:
        return f"{self.frame.tensor(load.tensor)} + ({self.position(load.subscripts[0])})"

    def holds(self, bound: Bound, lane: str = "") -> str:
        where, size = bound
        further = f" + ({lane}) * {self.frame.size(where.factor(self.along))}" if lane else ""
        return f"inside({self.position(where)}{further}, {self.frame.size(size)})"

    def declared(self, text: str | None = None) -> str:
        name = f"v{next(self._numbers)}"
        self.add(f"vec {name}[U];" + (f" EACH {name}[u] = {text};" if text else ""))
        return name

    def value(self, value: Value) -> str:
        """As an expression of `u`."""
        if value not in self.known:
            self.known[value] = literal(value.number) if isinstance(value, Constant) else f"{self._computed(value)}[u]"
        return self.known[value]

    def store(self, place: Load, value: Value) -> None:
        name = self.declared(self.value(value))
        self.add(self._access(("STORE", "SCATTER"), name, place))

    def _computed(self, value: Value) -> str:
        match value:
            case Position(where):
                return self.declared(f"ramp({self.position(where)}, {self._step(where)}, u)")
            case Load() if self.along not in value.free:
                return self.declared(f"broadcast({self.address(value)})")
            case Load():
                self.add(self._access(("LOAD", "GATHER"), name := self.declared(), value))
                return name
            case Call(function, arguments):
                return self.declared(applied(function, *map(self.value, arguments)))
            case Guard():
                return self._guarded(value)
        assert isinstance(value, Reduce)
        name = self.declared(literal(REDUCTIONS[value.kind].identity))
        loops = []
        for at, index in enumerate(value.indices):
            # A small window is compiled in and unrolled, so that its addresses and bounds leave the inner loop.
            small, i = volume(value.indices[at:]) <= SMALL_WINDOW and not value.body.depth, self.variable(index)
            end = index.extent if small else self.frame.size(index.extent)
            loops.append(f"{'UNROLL ' * small}for (offset {i} = 0; {i} < {end}; {i}++)")
        with self.block(" ".join(loops)):
            self.add(f"EACH {name}[u] = {applied(COMBINE[value.kind], f'{name}[u]', self.value(value.body))};")
        return name

    def _guarded(self, guard: Guard) -> str:
        name, fill = self.declared(literal(guard.fill)), literal(guard.fill)
        tests = [self.holds(bound) for bound in guard.bounds if self.along not in bound[0].indices]
        mask = self._lanes([bound for bound in guard.bounds if self.along in bound[0].indices])
        with self.block(f"if ({' && '.join(tests + [mask] * (mask != self.mask))})"):
            self.mask, narrowed = mask, mask != self.mask
            result = self.value(guard.body)
            self.add(f"EACH {name}[u] = {f'only({mask}, u, {result}, {fill})' if narrowed else result};")
        return name

    def _lanes(self, bounds: Sequence[Bound]) -> str:
        if not bounds:
            return self.mask
        masks = (f"within({self.position(w)}, {self._step(w)}, {self.frame.size(size)}, U)" for w, size in bounds)
        self.add(f"const lanes {(name := f'm{next(self._numbers)}')} = {self.mask} & {' & '.join(masks)};")
        return name

    def _step(self, where: Affine) -> str:
        factor = where.factor(self.along)
        return str(factor) if factor in (0, 1) else self.frame.size(factor)

    def _access(self, macros: tuple[str, str], name: str, load: Load) -> str:
        if stride(load, self.along) == 1 and (self.frame.language == "c" or aligned(load, self.along, self._width)):
            return f"{macros[0]}({name}, {self.address(load)}, {self.mask});"
        return f"{macros[1]}({name}, {self.address(load)}, {self._step(load.subscripts[0])}, {self.mask});"


def aligned(load: Load, along: Index, width: int) -> bool:
    """Whether each vector of `width` values starts at a multiple of that."""
    (where,) = load.subscripts
    return all(
        step % width == 0 for step in (where.constant, *(f for i, f in where.terms if i != along and i.extent > 1))
    )
