"""Lowers library kernels to plans, so that the models of our own kernels can read them."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial

import numpy as np

from costmodel.devices.gpu import Gpu
from costmodel.kernels.library import (
    DTYPE_BYTES,
    ELEMENTWISE_OPERATORS,
    POOLING_OPERATORS,
    ROW_OPERATORS,
    Attention,
    Convolution,
    Elementwise,
    Gemm,
    LibraryKernel,
    WindowKernel,
)
from costmodel.models.features import PlannedRows
from costmodel.models.library.attention_plan import attention_plan
from costmodel.models.library.convolution_plan import convolution_plan
from costmodel.models.library.gemm_plan import gemm_plan
from costmodel.models.library.rates import Rates
from costmodel.models.library.streaming_plans import elementwise_plan, row_plan, window_plan
from costmodel.models.library.work import KernelPlan

PLANNERS: dict[str, Callable[[dict[str, np.ndarray], Rates], KernelPlan]] = {
    "gemm": gemm_plan,
    "bmm": gemm_plan,
    "convolution": convolution_plan,
    "prefill": attention_plan,
    "decoding": attention_plan,
    **{name: partial(window_plan, name) for name in (*POOLING_OPERATORS, "depthwise")},
    **{name: partial(row_plan, name) for name in ROW_OPERATORS},
    **{name: partial(elementwise_plan, name) for name in ELEMENTWISE_OPERATORS},
}
MATRIX_OPERATORS = ("gemm", "bmm", "convolution", "prefill", "decoding")
PLAIN_TENSOR_DTYPES = ("tfloat32", "float16", "bfloat16")
PLAN_KERNELS = 2048  # in one plan, since a GEMM's weighs every tile for each of them


def operator_of(kernel: LibraryKernel) -> str:
    """The key of its planner."""
    if isinstance(kernel, Gemm):
        return "gemm" if kernel.batch == 1 else "bmm"
    if isinstance(kernel, Convolution):
        return "depthwise" if kernel.groups == kernel.channels > 1 else "convolution"
    if isinstance(kernel, Attention):
        return "decoding" if kernel.queries == 1 else "prefill"
    return kernel.operator  # type: ignore[attr-defined]


def family_of(kernel: LibraryKernel, gpu: Gpu) -> str:
    """Names the kernels that behave alike, such as `gemm tensor`: what is learned of one dtype serves its family."""
    operator = operator_of(kernel)
    if isinstance(kernel, Elementwise) and kernel.strided:
        return f"{operator} strided"
    if operator not in MATRIX_OPERATORS:
        return f"{operator} {8 * DTYPE_BYTES[kernel.dtype][0]:g}-bit"
    if isinstance(kernel, Attention) and kernel.updates_cache:
        operator += "+cache"
    if not Rates(gpu, kernel.dtype).uses_tensor_cores:
        return f"{operator} vector"
    return f"{operator} {'tensor' if kernel.dtype in PLAIN_TENSOR_DTYPES else kernel.dtype}"


def rows_by_family(kernels: Sequence[LibraryKernel], gpu: Gpu) -> dict[str, np.ndarray]:
    """The positions of each family's kernels."""
    positions = defaultdict(list)
    for position, kernel in enumerate(kernels):
        positions[family_of(kernel, gpu)].append(position)
    return {family: np.array(rows) for family, rows in positions.items()}


def planned(kernels: Sequence[LibraryKernel], gpu: Gpu, warm: bool) -> list[PlannedRows]:
    """Plans that cover the kernels. Each has one operator and dtype."""
    positions = defaultdict(list)
    for position, kernel in enumerate(kernels):
        positions[operator_of(kernel), kernel.dtype].append(position)
    parts = []
    for (operator, dtype), all_rows in positions.items():
        for start in range(0, len(all_rows), PLAN_KERNELS):
            rows = all_rows[start : start + PLAN_KERNELS]
            plan = PLANNERS[operator](_sizes([kernels[row] for row in rows]), Rates(gpu, dtype, warm))
            parts.append(PlannedRows(operator, np.array(rows), plan))
    return parts


def _sizes(kernels: Sequence[LibraryKernel]) -> dict[str, np.ndarray]:
    """A column for each number of some kernels of one class. They are floats, since products overflow integers."""
    first = kernels[0]
    names = [field.name for field in fields(first) if not isinstance(getattr(first, field.name), str | tuple)]
    sizes = {name: np.array([getattr(kernel, name) for kernel in kernels], float) for name in names}
    if isinstance(first, WindowKernel):
        for name, pair in (("taps", "filter"), ("strides", "stride"), ("output_pixels", "output_sides")):
            sizes[name] = np.array([math.prod(getattr(kernel, pair)) for kernel in kernels], float)
    return sizes
