"""Estimates of how much work a value is, for plans. The counts are rough, and the cost models correct them."""

from collections.abc import Collection, Sequence

from costmodel.kernels.lowering.contraction import ACCUMULATOR
from costmodel.kernels.lowering.loops import MAX_UNROLLED_TERMS, stride
from costmodel.kernels.lowering.row_wise import RowWise
from costmodel.kernels.plan import Column
from costmodel.tasks.affine import Index, volume
from costmodel.tasks.formula import Call, Guard, Load, Reduce, Value, walk
from costmodel.tasks.functions import FUNCTIONS

LOOP_INSTRUCTIONS = 3  # for each trip
BOUND_INSTRUCTIONS = 3  # for a bound that all lanes share
LANE_BOUND_INSTRUCTIONS = 9  # for one that makes a mask
GATHER_INSTRUCTIONS = 2.5  # for each lane
REUSE_INSTRUCTIONS = 2  # to save a value and read it back


def instructions(
    values: Sequence[Value], along: Index, lanes: Column, vectors: Column = 1, ready: Collection[Value] = ()
) -> Column:
    """The instructions for one vector of the values.

    Args:
        along: The index that vectors run along.
        vectors: How many are computed together, and so share loops and bounds.
        ready: The values that an earlier pass has saved.
    """
    total: Column = 0.0
    for part in walk(*values, enter=lambda value: not isinstance(value, Reduce) and value not in ready):
        total = total + (REUSE_INSTRUCTIONS if part in ready else _own_instructions(part, along, lanes, vectors))
    return total


def _own_instructions(value: Value, along: Index, lanes: Column, vectors: Column) -> Column:
    match value:
        case Reduce(_, indices, body):
            per_term = instructions([body], along, lanes, vectors) + 1
            if volume(indices) > MAX_UNROLLED_TERMS:
                per_term = per_term + LOOP_INSTRUCTIONS / vectors
            return volume(indices) * per_term
        case Call(function) if along in value.free or ACCUMULATOR in walk(value):
            return FUNCTIONS[function].instructions
        case Guard():
            tests = [
                LANE_BOUND_INSTRUCTIONS if along in where.indices else BOUND_INSTRUCTIONS for where in value.affines
            ]
            return sum(tests) / vectors
        case Load() if along in value.free:
            return 1 if stride(value, along) == 1 else GATHER_INSTRUCTIONS * lanes
    return 0


def pass_instructions(row_wise: RowWise, reused: Sequence[Value], lanes: Column) -> list[Column]:
    """The instructions for one vector of each pass. Only the first pass that needs a `reused` value computes it."""
    counts: list[Column] = []
    ready: set[Value] = set()
    for row_pass in row_wise.passes:
        counts.append(instructions([row_pass.value], row_pass.column, lanes, ready=ready) + 1)
        ready |= set(reused) & set(walk(row_pass.value))
    return counts


def padded_share(*values: Value) -> float:
    """Roughly how often a read falls into padding."""
    bounds = [bound for part in walk(*values) if isinstance(part, Guard) for bound in part.bounds]
    overhangs = [(max(0, -where.lowest) + max(0, where.highest + 1 - size)) / size for where, size in bounds]
    return min(1.0, sum(overhangs) / 2)
