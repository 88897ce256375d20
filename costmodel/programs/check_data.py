"""The data that an operator's programs are checked and timed on."""

import math
import os
import warnings
from collections.abc import Iterator

import numpy as np

from collectors.check_data import Buffer, CheckData, dtype_of, limits
from collectors.device import Device
from collectors.errors import TooLarge
from costmodel.kernels.lowering.loops import loads
from costmodel.tasks.affine import volume
from costmodel.tasks.errors import TaskError
from costmodel.tasks.formula import Call, Constant, Formula, Load, Reduce, Value, factors, walk
from costmodel.tasks.functions import FUNCTIONS
from costmodel.tasks.operators import Operator, Product
from costmodel.tasks.reference import evaluate

# A replay should dwarf the timer's own cost without making large tasks slow to collect. (Work, fewest launches.)
REPLAY_SIZE = {"cuda": (2e11, 2), "cpu": (2e8, 1)}
MOST_LAUNCHES = 8
WEIGHT_COST = {"cuda": 400, "cpu": 20}  # the FLOPs that take as long as reading one weight
FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
LOOSEST = {
    2: 0.08,
    4: 0.004,
}  # tolerance, by the dtype's bytes: however touchy a formula is, its check must be able to fail
NOISE_VALUES = 4099
NEVER_NEGATIVE = ("exp", "abs", "square", "sqrt", "rsqrt", "sigmoid", "relu", "lt", "le", "eq", "ne")


def operator_check_data(task: Operator, device: Device, seed: int = 0) -> CheckData:
    launches, dtype = launch_count(task, device), dtype_of(task.dtype)
    # The float64 reference, then this process's and the worker's copies.
    between = sum(8 * math.prod(statement.shape) for statement in task.formula.statements[:-1])
    require_memory(task.name, between + sum(task.tensor_bytes) * (16 // task.item_bytes + 2 + launches))
    for inputs in _test_inputs(task.formula, dtype, np.random.default_rng(seed)):
        exact = evaluate(task.formula, inputs)
        finite = np.abs(exact[np.isfinite(exact)]) if np.isinf(exact).any() else np.abs(exact)
        if finite.size and not np.isnan(exact).any() and finite.max() < float(limits(dtype).max):
            break
    else:
        raise TaskError(
            f"{task.name} is NaN or too large for {task.dtype} on all the data tried, so no kernel can be checked"
        )
    allowed = tolerance(dtype, max(terms for _, _, terms in task.work))
    if isinstance(task, Product):
        # A few outputs can all cancel to nearly 0, while their rounding errors stay those of a typical one.
        scale = max(1.0, float(finite.max()))
    else:
        scale = max(float(finite.max()), float(limits(dtype).smallest_normal), 1e-30)
        allowed = min(
            allowed + 3 * _sensitivity(task.formula, inputs, exact, dtype) / scale,
            max(allowed, LOOSEST[dtype.itemsize]),
        )
    output = Buffer(dtype=dtype, expected=exact.astype(np.float32), scale=scale)
    buffers = [Buffer(dtype=dtype, initial=array) for array in inputs]
    return CheckData(buffers=(*buffers, output), tolerance=allowed, launches=launches)


def tolerance(dtype: np.dtype, terms: int) -> float:
    """As a share of the largest output: rounding to the dtype, plus the drift of a float32 sum of so many terms."""
    summed_in = np.float64 if dtype == np.float64 else np.float32
    return 2 * float(limits(dtype).eps) + 4 * float(np.finfo(summed_in).eps) * math.sqrt(terms)


def launch_count(task: Operator, device: Device) -> int:
    _, n, k = task.mnk
    work, fewest = REPLAY_SIZE[device.kind]
    read = n * k if isinstance(task, Product) else sum(task.tensor_bytes) / task.item_bytes
    return max(fewest, min(MOST_LAUNCHES, int(work // (task.flops + WEIGHT_COST[device.kind] * read))))


def _test_inputs(formula: Formula, dtype: np.dtype, random: np.random.Generator) -> Iterator[list[np.ndarray]]:
    """Normal values, except under a root, a logarithm or a division. Then other ranges, if those fail."""
    positive, scales = _needing_positive(formula), _weight_scales(formula)
    for usual, low, high in ((True, 0.5, 1.5), (False, 0.05, 0.2), (False, 8, 16)):
        yield [
            np.asarray(
                (
                    random.standard_normal(shape, np.float32)
                    if usual and name not in positive
                    else random.uniform(low, high, shape)
                )
                * scales.get(name, 1)
            ).astype(dtype, copy=False)
            for name, shape in formula.inputs
        ]


def _weight_scales(formula: Formula) -> dict[str, float]:
    """So that a product's outputs are near 1 whatever its depth."""
    sums = (
        part for s in formula.statements for part in walk(s.value) if isinstance(part, Reduce) and part.kind == "sum"
    )
    products = ((node, list(factors(node.body))) for node in sums)
    inputs = dict(formula.inputs)
    return {
        weights[-1].tensor: volume(node.indices) ** -0.5
        for node, parts in products
        if len(set(parts)) > 1 and (weights := [load for load in loads(*parts) if load.tensor in inputs])
    }


def _needing_positive(formula: Formula) -> set[str]:
    values, names = {s.name: s.value for s in formula.statements}, set()

    def require(value: Value) -> None:
        match value:
            case Load(name) if name not in names:
                names.add(name)
                require(values.get(name, Constant(1.0)))
            case Call(function) if function in NEVER_NEGATIVE:
                return
            case Call("pow", (_, Constant(power))) if power % 2 == 0:
                return
        for operand in value.operands:
            require(operand)

    for part in walk(*values.values()):
        if isinstance(part, Call) and (at := FUNCTIONS[part.function].positive) is not None:
            power = part.arguments[-1]
            if not (part.function == "pow" and isinstance(power, Constant) and power.number >= 0 == power.number % 1):
                require(part.arguments[at])
    return names


def _sensitivity(formula: Formula, inputs: list[np.ndarray], exact: np.ndarray, dtype: np.dtype) -> float:
    """How far the result moves when every value on the way is rounded, as it may be in a kernel or between two."""
    noise, epsilon = np.random.default_rng(1).uniform(-1, 1, NOISE_VALUES), float(limits(dtype).eps)
    starts = iter(np.random.default_rng(2).integers(NOISE_VALUES, size=1 << 16))

    def rounded(values: np.ndarray, terms: int) -> np.ndarray:
        error = np.abs(values) * (epsilon / 2 + 2 * FLOAT32_EPSILON)
        if terms > 1:  # a sum's error is that of its terms, however much they cancel
            error = error + 2 * FLOAT32_EPSILON * math.sqrt(terms) * np.abs(values[np.isfinite(values)]).mean()
        return values + np.nan_to_num(error, posinf=0) * np.resize(np.roll(noise, next(starts, 0)), values.shape)

    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        moved = np.abs(evaluate(formula, inputs, rounded) - exact)
    return float(moved[np.isfinite(moved)].max(initial=0))


def require_memory(name: str, needed_bytes: int) -> None:
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed_bytes > host_bytes:
        raise TooLarge(
            f"{name} needs about {needed_bytes / 2**30:,.0f} GiB to be checked, and this host has "
            f"{host_bytes / 2**30:.0f} GiB"
        )
