"""The data that an operator's programs are checked and timed on: inputs, the expected output and its tolerance."""

import math
import os
from collections.abc import Sequence

import numpy as np

from collectors.check_data import Buffer, CheckData, dtype_of, limits
from collectors.device import Device
from collectors.errors import TooLarge
from costmodel.backends.registry import backend_of
from costmodel.programs.check_inputs import CheckInputs, candidate_inputs
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Operator
from costmodel.tasks.reference import evaluate
from costmodel.tasks.slabs import Slab, slabs

MAX_LAUNCHES = 8  # in one timed replay
FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
OPERATION_ERROR = 2.5 * FLOAT32_EPSILON  # relative: a rounding, and two more steps in a function such as exp
MAX_FLOAT32_TERMS = 1 << 16  # of a sum in a float32 reference, so that its drift stays far below a 16-bit rounding
# By the dtype's bytes. However touchy a formula is, its check must be able to fail.
MAX_TOLERANCE = {2: 0.08, 4: 0.004}
MIN_SCALE = 1e-30
SENSITIVITY_MARGIN = 3
SENSITIVITY_SLABS = 4  # a large task's sensitivity is that of so many of its slabs
NOISE_VALUES = 4099  # a prime, so that the noise does not line up with rows
# Huge logits are not used where they would blunt the check: by a larger allowance, or by reaching the output.
MAX_HARSH_ALLOWANCE = 0.02
MAX_HARSH_OUTPUT = 32


def operator_check_data(task: Operator, device: Device, seed: int = 0) -> CheckData:
    """Seeded inputs, and the output that every program of the task must give for them. Threads may call it at once."""
    launches = launch_count(task, device)
    dtype = dtype_of(task.dtype)
    terms = max(part.terms for part in task.work)
    precision = np.float32 if dtype.itemsize == 2 and terms <= MAX_FLOAT32_TERMS else np.float64
    require_memory(task.name, _needed_bytes(task, launches))
    parts = slabs(task.formula)
    for inputs in candidate_inputs(task.formula, dtype, precision, seed):
        expected = _expected_output(parts, inputs, task.formula.output.shape, precision)
        largest = _largest_finite(expected)
        if largest is None or largest >= float(limits(dtype).max):
            continue
        if task.is_gemm:
            # A few outputs can all cancel to nearly 0, while their rounding errors stay those of a typical one.
            scale = max(largest, 1.0)
            allowance = 0.0
        else:
            scale = max(largest, float(limits(dtype).smallest_normal), MIN_SCALE)
            allowance = SENSITIVITY_MARGIN * _sensitivity(parts, inputs, expected, dtype) / scale
        if inputs.is_harsh and (allowance > MAX_HARSH_ALLOWANCE or largest > MAX_HARSH_OUTPUT):
            continue
        rounding = tolerance(dtype, terms)
        allowed = max(rounding, min(rounding + allowance, MAX_TOLERANCE[dtype.itemsize]))
        buffers = [Buffer(dtype=dtype, initial=array) for array in inputs.arrays]
        output = Buffer(dtype=dtype, expected=expected.astype(np.float32, copy=False), scale=scale)
        return CheckData(buffers=(*buffers, output), tolerance=allowed, launches=launches)
    raise TaskError(
        f"{task.name} is NaN or too large for {task.dtype} on all the data tried, so no kernel can be checked"
    )


def tolerance(dtype: np.dtype, terms: int) -> float:
    """As a share of the largest output: rounding to the dtype, plus the drift of a float32 sum of so many terms."""
    accumulator = np.float64 if dtype == np.float64 else np.float32
    return 2 * float(limits(dtype).eps) + 4 * float(np.finfo(accumulator).eps) * math.sqrt(terms)


def launch_count(task: Operator, device: Device) -> int:
    """How many launches one timed replay has."""
    sizing = backend_of(device).replay_sizing
    launch_flops = task.flops + sizing.flops_per_weight * task.streamed_values
    return max(sizing.min_launches, min(MAX_LAUNCHES, int(sizing.target_flops // launch_flops)))


def require_memory(name: str, needed_bytes: int) -> None:
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed_bytes > host_bytes:
        raise TooLarge(
            f"{name} needs about {needed_bytes / 2**30:,.0f} GiB to be checked, and this host has "
            f"{host_bytes / 2**30:.0f} GiB"
        )


def _needed_bytes(task: Operator, launches: int) -> int:
    """A bound: the reference's tensors in float64, then this process's copy, the worker's and each launch's."""
    intermediate_values = sum(math.prod(statement.shape) for statement in task.formula.statements[:-1])
    array_values = sum(task.tensor_bytes) // task.item_bytes
    return 8 * (intermediate_values + 2 * array_values) + sum(task.tensor_bytes) * (2 + launches)


def _expected_output(
    parts: Sequence[Slab], inputs: CheckInputs, shape: tuple[int, ...], precision: type[np.floating]
) -> np.ndarray:
    if len(parts) == 1:
        return evaluate(parts[0].formula, inputs.widened, precision)
    expected = np.empty(shape, precision)
    for slab in parts:
        expected[slab.output_region] = evaluate(slab.formula, slab.inputs(inputs.widened), precision)
    return expected


def _largest_finite(values: np.ndarray) -> float | None:
    """The largest finite magnitude. None if there is none, or if any value is NaN."""
    largest = max(float(values.max()), -float(values.min()))
    if math.isinf(largest):
        finite = values[np.isfinite(values)]
        return float(np.abs(finite).max()) if finite.size else None
    return None if math.isnan(largest) else largest


def _sensitivity(parts: Sequence[Slab], inputs: CheckInputs, expected: np.ndarray, dtype: np.dtype) -> float:
    """How far the result moves when the values on the way are rounded as a kernel may round them."""
    noise = _RandomRounding(dtype)
    worst = 0.0
    for slab in parts[:: -(-len(parts) // SENSITIVITY_SLABS)]:
        disturbed = evaluate(slab.formula, slab.inputs(inputs.widened), expected.dtype.type, noise)
        with np.errstate(all="ignore"):
            moved = np.abs(disturbed - expected[slab.output_region])
        worst = max(worst, float(np.max(moved, where=np.isfinite(moved), initial=0)))
    return worst


class _RandomRounding:
    """Arithmetic is in float32, and only a GEMM's operands are rounded to the task's dtype."""

    def __init__(self, dtype: np.dtype) -> None:
        self._operand_error = float(limits(dtype).eps) / 2
        self._random = np.random.default_rng(1)
        self._noise = self._random.uniform(-1, 1, NOISE_VALUES).astype(np.float32)

    def on_result(self, values: np.ndarray, terms: int) -> np.ndarray:
        error = OPERATION_ERROR * _magnitudes(values)
        if terms > 1:  # a sum's error is that of its terms, however much they cancel
            error += 2 * FLOAT32_EPSILON * math.sqrt(terms) * _magnitudes(values).mean()
        return self._moved(values, error)

    def on_operand(self, values: np.ndarray) -> np.ndarray:
        return self._moved(values, self._operand_error * _magnitudes(values))

    def _moved(self, values: np.ndarray, error: np.ndarray) -> np.ndarray:
        noise = np.roll(self._noise, self._random.integers(NOISE_VALUES))
        return values + error * np.resize(noise, values.shape)


def _magnitudes(values: np.ndarray) -> np.ndarray:
    """With 0 for an infinity or a NaN, which rounding does not move."""
    return np.where(np.isfinite(values), np.abs(values), 0)
