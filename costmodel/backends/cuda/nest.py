"""The `cuda_nest` family: any stage as a loop nest, in which each thread computes `unroll` neighbouring outputs.

`axis` chooses the index that these run along. A block has `across` threads along that index, and `down` along another.
"""

import itertools

import numpy as np

from collectors.device import Device
from collectors.program import Program
from costmodel.backends.cuda import sweep
from costmodel.backends.shapes import NestShape
from costmodel.kernels.codegen.dialects import CUDA_DIALECT
from costmodel.kernels.codegen.sweeps import nest_code
from costmodel.kernels.lowering.nest import Nest
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, Plan, ceil_div
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.tasks.affine import volume

BLOCK_THREADS = (128, 256, 512)
MIN_THREADS_ACROSS = 8  # where the rows are that long


class CudaNest:
    name = "cuda_nest"
    version = 1
    kind = "cuda"
    compiled = ("axis", "unroll", "across", "down")
    knobs = compiled

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        schedules = []
        for axis, nest in enumerate(stage.nests):
            for unroll, threads in itertools.product(sweep.vector_widths(stage, nest.column.extent), BLOCK_THREADS):
                for across, down in _block_shapes(nest, unroll, threads):
                    schedules.append(Schedule.of(self.name, axis=axis, unroll=unroll, across=across, down=down))
        return schedules

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        nest = stage.nests[schedule["axis"]]
        problem = (volume(nest.outer), nest.row.extent, nest.column.extent)
        return sweep.sweep_program(
            nest_code(stage, CUDA_DIALECT, schedule.fixed, schedule["axis"], schedule["unroll"]),
            schedule,
            device,
            kernel="nest",
            knobs={},
            problem=problem,
            blocks=_blocks(*problem, schedule),
        )

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        nest = NestShape.of(stage, knobs, lanes=1)
        blocks = 1.0 * _blocks(nest.outer, nest.rows, nest.columns, knobs)
        block_rows = knobs["down"]
        block_columns = knobs["across"] * knobs["unroll"]
        # A strided access finds its neighbours in the block's other rows.
        contiguous_values = np.where(
            nest.strided_accesses, np.minimum(block_rows, nest.rows), np.minimum(block_columns, nest.columns)
        )
        return sweep.plan_sweep(
            stage,
            knobs,
            device,
            blocks=blocks,
            fill=nest.outer * nest.rows * nest.columns / (blocks * block_rows * block_columns),
            thread_instructions=sweep.INDEX_INSTRUCTIONS + knobs["unroll"] * nest.vector_instructions,
            thread_waits=ceil_div(max(1, nest.terms), sweep.LOADS_IN_FLIGHT),
            contiguous_values=contiguous_values,
            input_reads=1,
        )


def _block_shapes(nest: Nest, unroll: int, threads: int) -> list[tuple[int, int]]:
    """The (across, down) of each block that is under twice the nest's size along both axes.

    The narrowest block that covers a row is always among them, so that even the smallest nest has a schedule.
    """
    columns = nest.column.extent
    covering_across = min(threads, sweep.next_power_of_two(ceil_div(columns, unroll)))
    min_across = min(MIN_THREADS_ACROSS, columns // unroll)
    shapes = []
    for power in range(threads.bit_length()):
        across = 2**power
        down = threads // across
        fits = across * unroll < 2 * columns and down < 2 * nest.row.extent
        if (fits and across >= min_across) or across == covering_across:
            shapes.append((across, down))
    return shapes


def _blocks(outer: Column, rows: Column, columns: Column, knobs: Knobs) -> Column:
    return outer * ceil_div(rows, knobs["down"]) * ceil_div(columns, knobs["across"] * knobs["unroll"])
