"""Where CPU kernels convert between bfloat16 and the float32 that they compute in, and what plans charge for it."""

import math

from costmodel.backends.cpu.isas import COMPUTE_DTYPE
from costmodel.kernels.lowering.contraction import Access
from costmodel.kernels.lowering.stage import Stage

# For each vector, as counted in bfloat16.h.
WIDENING_INSTRUCTIONS = 1
ROUNDING_INSTRUCTIONS = 12


def stored_dtype(stage: Stage, operand: Access) -> str:
    """The dtype in which a GEMM's operand lies in memory. One that is computed or gathered counts as float32."""
    return stage.tensor(operand.in_memory.tensor).dtype if operand.in_memory else COMPUTE_DTYPE


def is_narrow(stage: Stage, operand: Access) -> bool:
    """Whether a GEMM's operand lies in memory as bfloat16."""
    return stored_dtype(stage, operand) != COMPUTE_DTYPE


def is_usable_in_place(stage: Stage, operand: Access) -> bool:
    """Whether a micro-kernel that wants float32 can read a GEMM's operand without a copy."""
    return operand.in_memory is not None and not is_narrow(stage, operand)


def sweep_instructions(stage: Stage) -> int:
    """The instructions that would convert each of a stage's tensors once, if a vector had one lane."""
    return sum(
        math.prod(tensor.shape) * (ROUNDING_INSTRUCTIONS if tensor == stage.output else WIDENING_INSTRUCTIONS)
        for tensor in stage.tensors
        if tensor.dtype != COMPUTE_DTYPE
    )
