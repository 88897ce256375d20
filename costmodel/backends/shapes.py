"""What the plans of every back end ask about the shape of a stage."""

from dataclasses import dataclass

import numpy as np

from costmodel.kernels.lowering.loops import loads, stride
from costmodel.kernels.lowering.nest import Nest
from costmodel.kernels.lowering.row_wise import RowWise
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column
from costmodel.kernels.schedule import Knobs
from costmodel.kernels.work import instructions
from costmodel.tasks.affine import volume


@dataclass(frozen=True, kw_only=True)
class NestShape:
    """The loop nest that each schedule's `axis` knob chooses among those of a stage."""

    outer: int
    rows: Column
    columns: Column  # which vectors run along
    strided_accesses: Column  # the loads and stores that go lane by lane
    vector_instructions: Column  # to compute and store one vector
    terms: int  # of the longest reduction, or 0 if there is none

    @classmethod
    def of(cls, stage: Stage, knobs: Knobs, lanes: Column) -> "NestShape":
        nests = stage.nests
        # A schedule that comes from another task may name an axis that this stage lacks.
        axis = np.minimum(knobs["axis"], len(nests) - 1)
        counts = [instructions([nest.value, nest.place], nest.column, lanes, knobs["unroll"]) for nest in nests]
        return cls(
            outer=volume(nests[0].outer),
            rows=np.choose(axis, [nest.row.extent for nest in nests]),
            columns=np.choose(axis, [nest.column.extent for nest in nests]),
            strided_accesses=np.choose(axis, [_strided_accesses(nest) for nest in nests]),
            vector_instructions=np.choose(axis, counts),
            terms=max((volume(reduction.indices) for reduction in stage.reductions), default=0),
        )


def strided_loads(row_wise: RowWise) -> int:
    """How many loads of all the passes along a row go lane by lane."""
    return sum(
        row_pass.column in load.free and stride(load, row_pass.column) != 1
        for row_pass in row_wise.passes
        for load in loads(row_pass.value)
    )


def alignment(size: int, limit: int) -> int:
    """The largest power of two that divides the size, up to a limit."""
    return min(size & -size, limit)


def _strided_accesses(nest: Nest) -> int:
    return sum(stride(access, nest.column) not in (0, 1) for access in loads(nest.value, nest.place))
