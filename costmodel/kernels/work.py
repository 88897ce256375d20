"""How much work a value is, for plans."""

from collections.abc import Collection, Sequence

from costmodel.kernels.lowering.contraction import ACCUMULATOR
from costmodel.kernels.lowering.loops import stride
from costmodel.kernels.lowering.row_wise import RowWise
from costmodel.kernels.plan import Column
from costmodel.tasks.affine import Index, volume
from costmodel.tasks.formula import Call, Guard, Load, Reduce, Value, walk
from costmodel.tasks.functions import FUNCTIONS

LOOP_INSTRUCTIONS = 3
BOUND_INSTRUCTIONS = 3


def instructions(
    values: Sequence[Value], along: Index, lanes: Column, vectors: Column = 1, ready: Collection[Value] = ()
) -> Column:
    """For one vector. Loops and bounds are shared by the `vectors` that are computed together."""
    total: Column = 0.0
    for part in walk(*values, enter=lambda value: not isinstance(value, Reduce) and value not in ready):
        if part in ready:
            total = total + 2
        elif isinstance(part, Reduce):
            body = instructions([part.body], along, lanes, vectors)
            total = total + volume(part.indices) * (body + 1 + LOOP_INSTRUCTIONS / vectors * (volume(part.indices) > 9))
        elif isinstance(part, Call) and (along in part.free or ACCUMULATOR in walk(part)):
            total = total + FUNCTIONS[part.function].instructions
        elif isinstance(part, Guard):
            total = total + sum(BOUND_INSTRUCTIONS * (1 + 2 * (along in b.indices)) for b, _ in part.bounds) / vectors
        elif isinstance(part, Load) and along in part.free:
            total = total + (1 if stride(part, along) == 1 else 2.5 * lanes)
    return total


def pass_instructions(row_wise: RowWise, kept: Sequence[Value], lanes: Column) -> list[Column]:
    """For one vector of each pass, where the `kept` values are computed only by the first that needs them."""
    counts: list[Column] = []
    ready: set[Value] = set()
    for sweep in row_wise.passes:
        counts.append(instructions([sweep.value], sweep.column, lanes, ready=ready) + 1)
        ready |= set(kept) & set(walk(sweep.value))
    return counts


def padded_share(*values: Value) -> float:
    """Roughly how often a bound is crossed."""
    bounds = [bound for part in walk(*values) if isinstance(part, Guard) for bound in part.bounds]
    return min(
        1.0, sum((max(0, -where.lowest) + max(0, where.highest + 1 - size)) / size for where, size in bounds) / 2
    )
