"""The lines that compute values. Each value is `vec name[U]`: some vectors in C, and some floats in CUDA."""

import itertools
import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from costmodel.kernels.codegen.frame import Frame
from costmodel.kernels.lowering.long_sums import is_long_for_nest
from costmodel.kernels.lowering.loops import MAX_UNROLLED_TERMS, Group, stride
from costmodel.tasks.affine import Affine, Index, volume
from costmodel.tasks.formula import Bound, Call, Constant, Guard, Load, Position, Reduce, Value
from costmodel.tasks.functions import REDUCTIONS
from costmodel.tasks.symbols import is_symbolic

OPERATORS = {"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}"}
COMBINE = {"sum": "add", "max": "maximum", "min": "minimum"}  # the function that each reduction applies
CASCADE_LEVELS = 4
CASCADE_TERMS = 128  # that each level takes before it is added to the next; the last then takes at most 1,024


class Accumulator(NamedTuple):
    """The variables of a reduction. A cascaded sum has several levels, and a counter of its terms."""

    kind: str
    levels: list[str]
    counter: str | None = None


def literal(number: float) -> str:
    if math.isinf(number):
        return "splat(INFINITE)" if number > 0 else "splat(-INFINITE)"
    return f"splat({number!r}f)"


def applied(function: str, *arguments: str) -> str:
    if function in OPERATORS:
        return OPERATORS[function].format(*arguments)
    return f"{function}_({', '.join(arguments)})"


class Body:
    """One function's lines. Vectors run along the index `along`, and only the lanes in `mask` touch memory."""

    def __init__(self, frame: Frame, along: Index, width: int = 1) -> None:
        """`width` is U. It matters only to a dialect whose wide accesses must be aligned."""
        self.frame = frame
        self.along = along
        self.known: ChainMap[Value, str] = ChainMap()  # the expressions of the values that are in scope
        self._width = width
        self._mask = "mask"
        self._lines: list[str] = []
        self._depth = 1
        self._variables: dict[Index, str] = {}
        self._numbers = itertools.count()

    def function(self, signature: str) -> str:
        return f"INLINE {signature} {{\n" + "".join(f"{line}\n" for line in self._lines) + "}\n"

    def add(self, line: str) -> None:
        self._lines.append("  " * self._depth + line)

    @contextmanager
    def block(self, opening: str, mask: str | None = None) -> Iterator[None]:
        """A scope in braces, within which `mask` may narrow the lanes."""
        self.add(f"{opening} {{")
        outer_mask = self._mask
        self._mask = mask or outer_mask
        self._depth += 1
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents
        self._depth -= 1
        self._mask = outer_mask
        self.add("}")

    def variable(self, index: Index) -> str:
        return self._variables.setdefault(index, f"i{len(self._variables)}")

    def decode(self, group: Group, position: str) -> None:
        """Declares the indices of a flat position. The position's variable is consumed."""
        for index in reversed(group[1:]):
            extent = f"(count){self.frame.size(index.extent)}"
            self.add(f"offset {self.variable(index)} = {position} % {extent}; {position} /= {extent};")
        if group:
            self.add(f"offset {self.variable(group[0])} = {position};")

    def position(self, where: Affine) -> str:
        """The affine's value at the first lane."""
        factors = dict(where.terms)
        assert factors.keys() <= self._variables.keys()
        terms = []
        for index, name in self._variables.items():
            if index == self.along and factors.get(index) == 1:
                terms.append(name)
            elif index in factors:
                terms.append(f"{name} * {self.frame.size(factors[index])}")
        if where.constant:
            terms.append(self.frame.size(where.constant))
        return " + ".join(terms) or "0"

    def address(self, load: Load) -> str:
        return f"{self.frame.tensor(load.tensor)} + ({self.position(load.subscripts[0])})"

    def holds(self, bound: Bound, lane: str = "") -> str:
        """The test of a bound at the first lane, or at another."""
        where, size = bound
        further = f" + ({lane}) * {self.frame.size(where.factor(self.along))}" if lane else ""
        return f"inside({self.position(where)}{further}, {self.frame.size(size)})"

    def declare(self, initial: str | None = None) -> str:
        """Declares a value, and returns its name."""
        name = f"v{next(self._numbers)}"
        self.add(f"vec {name}[U]; EACH {name}[u] = {initial};" if initial else f"vec {name}[U];")
        return name

    def value(self, value: Value) -> str:
        """Computes a value unless it is in scope already, and returns it as an expression of `u`."""
        if value not in self.known:
            self.known[value] = literal(value.number) if isinstance(value, Constant) else f"{self._compute(value)}[u]"
        return self.known[value]

    def store(self, place: Load, value: Value) -> None:
        self._access("STORE", "SCATTER", self.declare(self.value(value)), place)

    def accumulator(self, kind: str, cascaded: bool) -> Accumulator:
        """Declares a reduction's variables."""
        identity = literal(REDUCTIONS[kind].identity)
        if not cascaded:
            return Accumulator(kind, [self.declare(identity)])
        counter = f"n{next(self._numbers)}"
        self.add(f"unsigned {counter} = 0;")
        return Accumulator(kind, [self.declare(identity) for _ in range(CASCADE_LEVELS)], counter)

    def accumulate(self, accumulator: Accumulator, term: str) -> None:
        """Takes in one term. In a cascade, each level that is now full is added to the next and starts again."""
        first = f"{accumulator.levels[0]}[u]"
        self.add(f"EACH {first} = {applied(COMBINE[accumulator.kind], first, term)};")
        if accumulator.counter is None:
            return
        with self.block(f"if (++{accumulator.counter} % {CASCADE_TERMS} == 0)"):
            for power, (lower, upper) in enumerate(itertools.pairwise(accumulator.levels), 1):
                carry = f"{upper}[u] += {lower}[u], {lower}[u] = splat(0)"
                self.add(f"if ({accumulator.counter} % {CASCADE_TERMS**power} == 0) {{ EACH {carry}; }}")

    def total(self, accumulator: Accumulator) -> str:
        """The name of the value that has all the terms taken in."""
        if accumulator.counter is None:
            return accumulator.levels[0]
        return self.declare(" + ".join(f"{level}[u]" for level in accumulator.levels))

    def _compute(self, value: Value) -> str:
        match value:
            case Position(where):
                return self.declare(f"ramp({self.position(where)}, {self._step(where)}, u)")
            case Load() if self.along not in value.free:
                return self.declare(f"broadcast({self.address(value)})")
            case Load():
                name = self.declare()
                self._access("LOAD", "GATHER", name, value)
                return name
            case Call("exp_subnormal", (argument,)):
                return self.declare(self.frame.dialect.exp_subnormal.format(self.value(argument)))
            case Call(function, arguments):
                return self.declare(applied(function, *map(self.value, arguments)))
            case Guard():
                return self._guarded(value)
        assert isinstance(value, Reduce)
        return self._reduced(value)

    def _reduced(self, reduction: Reduce) -> str:
        accumulator = self.accumulator(reduction.kind, cascaded=is_long_for_nest(reduction))
        loops = []
        for level, index in enumerate(reduction.indices):
            name = self.variable(index)
            # A small window is compiled in and unrolled, so that its addresses and bounds leave the inner loop.
            terms = volume(reduction.indices[level:])
            if not is_symbolic(terms) and terms <= MAX_UNROLLED_TERMS and not reduction.body.depth:
                loops.append(f"UNROLL for (offset {name} = 0; {name} < {index.extent}; {name}++)")
            else:
                loops.append(f"for (offset {name} = 0; {name} < {self.frame.size(index.extent)}; {name}++)")
        with self.block(" ".join(loops)):
            self.accumulate(accumulator, self.value(reduction.body))
        return self.total(accumulator)

    def _guarded(self, guard: Guard) -> str:
        """A bound that all lanes share is a branch. One that differs between them also narrows the mask."""
        fill = literal(guard.fill)
        name = self.declare(fill)
        lane_bounds = [(where, size) for where, size in guard.bounds if self.along in where.indices]
        tests = [self.holds(bound) for bound in guard.bounds if bound not in lane_bounds]
        mask = None
        if lane_bounds:
            mask = self._narrowed_mask(lane_bounds)
            tests.append(mask)
        with self.block(f"if ({' && '.join(tests)})", mask):
            result = self.value(guard.body)
            if mask:
                result = f"only({mask}, u, {result}, {fill})"
            self.add(f"EACH {name}[u] = {result};")
        return name

    def _narrowed_mask(self, bounds: Sequence[Bound]) -> str:
        name = f"m{next(self._numbers)}"
        masks = [self._mask]
        for where, size in bounds:
            masks.append(f"within({self.position(where)}, {self._step(where)}, {self.frame.size(size)}, U)")
        self.add(f"const lanes {name} = {' & '.join(masks)};")
        return name

    def _step(self, where: Affine) -> str:
        """How far the affine moves from one lane to the next."""
        factor = where.factor(self.along)
        return str(factor) if factor in (0, 1) else self.frame.size(factor)

    def _access(self, contiguous_macro: str, strided_macro: str, name: str, load: Load) -> None:
        is_aligned = not self.frame.dialect.needs_aligned_vectors or aligned(load, self.along, self._width)
        address = self.address(load)
        if stride(load, self.along) == 1 and is_aligned:
            self.add(f"{contiguous_macro}({name}, {address}, {self._mask});")
        else:
            self.add(f"{strided_macro}({name}, {address}, {self._step(load.subscripts[0])}, {self._mask});")


def aligned(load: Load, along: Index, width: int) -> bool:
    """Whether each vector of `width` values starts at a multiple of that."""
    (offset,) = load.subscripts
    strides = [factor for index, factor in offset.terms if index != along and index.extent > 1]
    return all(step % width == 0 for step in (offset.constant, *strides))
