"""The inputs that an operator's programs are checked and timed on: seeded, in range, and cheap to draw."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from costmodel.kernels.lowering.loops import loads
from costmodel.tasks.affine import plain, volume
from costmodel.tasks.formula import Call, Constant, Formula, Load, Reduce, Shape, Value, factors, walk
from costmodel.tasks.functions import FUNCTIONS

EXPONENTIALS = ("exp", "exp_subnormal")
NEVER_NEGATIVE = (*EXPONENTIALS, "abs", "square", "sqrt", "rsqrt", "sigmoid", "relu", "lt", "le", "eq", "ne")
POSITIVE_RANGE = (0.5, 1.5)
FALLBACK_RANGES = ((0.05, 0.2), (8.0, 16.0))
# Drawing and rounding a value costs far more than copying it, so a large input is made of runs from a pool.
POOL_VALUES = 1 << 18
RUN_VALUES = 65_521  # a prime, so that runs do not line up with rows
# What the last term of each logit multiplies. The products are 0, 320 (a logit of 40 at a depth of 64), and 69,632,
# which is past the largest float16.
HARSH_QUERY_VALUES = (272.0, 1.25, 0.0)
HARSH_KEY_VALUES = (256.0, 0.0)


@dataclass(frozen=True)
class CheckInputs:
    arrays: list[np.ndarray]  # in the task's dtype
    widened: list[np.ndarray]  # the same values in the precision of the reference
    is_harsh: bool = False  # whether it has huge logits, which not every formula can bear


def candidate_inputs(
    formula: Formula, dtype: np.dtype, precision: type[np.floating], seed: int
) -> Iterator[CheckInputs]:
    """Sets of inputs to try in turn, until one gives a result that kernels can be checked against.

    Values are normal, except under a root, a logarithm or a division. A 16-bit softmax of a GEMM first gets huge
    logits, which show any score that is kept in 16 bits. The last sets are small and large positive values.
    """
    sampler = _Sampler(formula, dtype, precision, np.random.default_rng(seed))
    ranges = dict.fromkeys(_needing_positive(formula), POSITIVE_RANGE)
    scales = _weight_scales(formula)
    if dtype.itemsize == 2 and (logit_axes := _logit_axes(formula)):
        inputs = sampler.inputs(ranges, {name: scale for name, scale in scales.items() if name not in logit_axes})
        yield sampler.with_huge_logits(inputs, logit_axes)
    yield sampler.inputs(ranges, scales)
    for fallback in FALLBACK_RANGES:
        yield sampler.inputs(dict.fromkeys(formula.shapes, fallback), scales)


@dataclass(frozen=True)
class _Sampler:
    formula: Formula
    dtype: np.dtype
    precision: type[np.floating]
    random: np.random.Generator

    def inputs(self, ranges: Mapping[str, tuple[float, float]], scales: Mapping[str, float]) -> CheckInputs:
        """An input is uniform in its range, or normal if it has none."""
        pairs = [self._array(shape, ranges.get(name), scales.get(name, 1.0)) for name, shape in self.formula.inputs]
        return CheckInputs([array for array, _ in pairs], [widened for _, widened in pairs])

    def with_huge_logits(self, inputs: CheckInputs, logit_axes: Mapping[str, int]) -> CheckInputs:
        """Overwrites the last term of each logit. It shifts many logits alike, so the softmax stays spread out."""
        names = [name for name, _ in self.formula.inputs]
        for (name, axis), choices in zip(logit_axes.items(), (HARSH_QUERY_VALUES, HARSH_KEY_VALUES), strict=True):
            position = names.index(name)
            last_terms = np.moveaxis(inputs.arrays[position], axis, 0)[-1:]
            values = self.random.permutation(np.resize(choices, last_terms.size)).reshape(last_terms.shape)
            last_terms[:] = values
            np.moveaxis(inputs.widened[position], axis, 0)[-1:] = values
        return CheckInputs(inputs.arrays, inputs.widened, is_harsh=True)

    def _array(self, shape: Shape, bounds: tuple[float, float] | None, scale: float) -> tuple[np.ndarray, np.ndarray]:
        size = math.prod(shape)
        count = min(size, POOL_VALUES)
        drawn = self.random.uniform(*bounds, count) if bounds else self.random.standard_normal(count, np.float32)
        pool = (drawn * scale).astype(self.dtype)
        pools = [pool, pool.astype(self.precision)]
        if size > POOL_VALUES:
            starts = self.random.integers(POOL_VALUES - RUN_VALUES, size=-(-size // RUN_VALUES))
            pools = [np.concatenate([values[start : start + RUN_VALUES] for start in starts]) for values in pools]
        array, widened = (values[:size].reshape(shape) for values in pools)
        return array, widened


def _weight_scales(formula: Formula) -> dict[str, float]:
    """Scales the last input of each sum of products, so that the sums are near 1 whatever their length."""
    inputs = dict(formula.inputs)
    scales = {}
    for statement in formula.statements:
        for part in walk(statement.value):
            if not isinstance(part, Reduce) or part.kind != "sum" or len(set(factors(part.body))) == 1:
                continue
            if weights := [load for load in loads(part.body) if load.tensor in inputs]:
                scales[weights[-1].tensor] = volume(part.indices) ** -0.5
    return scales


def _needing_positive(formula: Formula) -> set[str]:
    """The tensors that reach a root, a logarithm or a divisor with their sign."""
    definitions = {statement.name: statement.value for statement in formula.statements}
    names: set[str] = set()
    pending = [argument for part in walk(*definitions.values()) for argument in _positive_arguments(part)]
    while pending:
        for part in walk(pending.pop(), enter=_passes_signs_on):
            if isinstance(part, Load) and part.tensor not in names:
                names.add(part.tensor)
                if part.tensor in definitions:
                    pending.append(definitions[part.tensor])
    return names


def _positive_arguments(value: Value) -> list[Value]:
    match value:
        case Call("pow", (_, Constant(power))) if power >= 0 and power % 1 == 0:
            return []
        case Call(function, arguments) if (position := FUNCTIONS[function].positive) is not None:
            return [arguments[position]]
    return []


def _passes_signs_on(value: Value) -> bool:
    match value:
        case Call("pow", (_, Constant(power))):
            return power % 2 != 0
        case Call(function):
            return function not in NEVER_NEGATIVE
    return True


def _logit_axes(formula: Formula) -> dict[str, int]:
    """The two inputs whose GEMM gives a softmax's logits, each with its summed axis. Empty if there are none."""
    inputs = dict(formula.inputs)
    for part in _sources(formula, formula.output.value):
        match part:
            case Call(function, (Call("sub", (_, shift)),)) if function in EXPONENTIALS:
                maxima = [p for p in _sources(formula, shift) if isinstance(p, Reduce) and p.kind == "max"]
                for logits in _sources(formula, *maxima):
                    axes = _summed_axes(logits)
                    if len(axes) == 2 and axes.keys() <= inputs.keys():
                        return axes
    return {}


def _summed_axes(value: Value) -> dict[str, int]:
    match value:
        case Reduce("sum", (index,), Call("mul", (Load() as query, Load() as key))):
            summed = plain(index)
            return {load.tensor: load.subscripts.index(summed) for load in (query, key) if summed in load.subscripts}
    return {}


def _sources(formula: Formula, *values: Value) -> list[Value]:
    """The parts of the values, and of all the statements that they depend on."""
    parts = list(walk(*values))
    for statement in reversed(formula.statements):
        if any(isinstance(part, Load) and part.tensor == statement.name for part in parts):
            parts += walk(statement.value)
    return parts
