"""The `rows` family: reductions along rows and then the rows' outputs, as in softmax and the norms.

Each thread takes a run of rows, and makes all its passes over one while it is in cache. With `keep`, values that a
later pass would compute again wait for it in scratch.
"""

import itertools

import numpy as np

from collectors.device import Device
from collectors.program import Launch, Program, Scratch
from costmodel.backends.cpu import costs, sources, sweep
from costmodel.backends.cpu.isas import COMPUTE_BYTES, LINE_VALUES, MAX_LANES, lanes_of
from costmodel.backends.shapes import strided_loads
from costmodel.kernels.codegen.dialects import C_DIALECT
from costmodel.kernels.codegen.sweeps import reused_values, row_code
from costmodel.kernels.family import row_wise_of
from costmodel.kernels.lowering.row_wise import RowPass
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, Loop, Plan, ceil_div, round_up
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.kernels.work import pass_instructions
from costmodel.tasks.affine import volume

MAX_TRIP_VALUES = MAX_LANES * max(sweep.UNROLLS)  # a kept row has room for a whole last trip

LOOP_INSTRUCTIONS = 2  # for each trip
REDUCTION_CYCLES = 30  # to combine a row's lanes, and wait for what follows from that
MASKED_VECTOR_CYCLES = 5  # for each vector of a ragged last trip
STRIDED_RUN_BYTES = 32  # stands for the run of a tensor that is read lane by lane


class CpuRows:
    name = "rows"
    version = 1
    kind = "cpu"
    compiled = ("isa", "unroll", "keep")
    knobs = (*compiled, "threads")

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        row_wise = stage.row_wise
        if not row_wise:
            return []
        unrolls = sweep.unrolls(row_wise.longest, device)
        keep_choices = (0, 1) if reused_values(row_wise, loads_too=False) else (0,)
        thread_counts = sweep.thread_counts(device, volume(row_wise.rows))
        return [
            Schedule.of(self.name, isa=device.isas[0], unroll=unroll, keep=keep, threads=threads)
            for unroll, keep, threads in itertools.product(unrolls, keep_choices, thread_counts)
        ]

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        row_wise = row_wise_of(stage)
        kept = reused_values(row_wise, loads_too=False) if schedule["keep"] else []
        kept_stride = round_up(row_wise.longest, MAX_TRIP_VALUES) + LINE_VALUES
        scratch_values = len(kept) * kept_stride  # of each thread
        code = row_code(stage, C_DIALECT, schedule.fixed, tuple(kept))
        source, problem = sources.assemble(
            code,
            schedule,
            files=("rows.c",),
            knobs={"u": schedule["unroll"]},
            problem=(volume(row_wise.rows), kept_stride, scratch_values, schedule["threads"]),
        )
        scratch = Scratch("kept", COMPUTE_BYTES * scratch_values * schedule["threads"])
        return Program.of(source, Launch((problem, scratch, *code.arguments)))

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        row_wise = row_wise_of(stage)
        lanes = lanes_of(knobs["isa"])
        threads = knobs["threads"]
        rows = volume(row_wise.rows)
        columns = row_wise.longest
        thread_rows = ceil_div(rows, threads)
        trip_columns = lanes * knobs["unroll"]
        trips = ceil_div(columns, trip_columns)

        if_keeping = pass_instructions(row_wise, reused_values(row_wise, loads_too=False), lanes)
        if_recomputing = pass_instructions(row_wise, [], lanes)
        instructions = [np.where(knobs["keep"], *counts) for counts in zip(if_keeping, if_recomputing, strict=True)]
        row_cycles: Column = 0.0
        for row_pass, count in zip(row_wise.passes, instructions, strict=True):
            row_cycles = sum(_pass_cycles(row_pass, count, lanes, knobs["unroll"]), start=row_cycles)

        strided = strided_loads(row_wise)
        kept_bytes = np.where(knobs["keep"], COMPUTE_BYTES * columns, 0)
        return sweep.plan_sweep(
            stage,
            knobs,
            device,
            share=thread_rows / rows,
            compute_cycles=thread_rows * row_cycles,
            run_bytes=STRIDED_RUN_BYTES if strided else sweep.LONG_RUN_BYTES,
            tile_bytes=stage.item_bytes * columns * len(stage.tensors) + kept_bytes,
            loops=(
                Loop("parallel_rows", None, threads, thread_rows, fill=rows / (thread_rows * threads)),
                Loop("row_tiles", "parallel_rows", thread_rows, 1),
                Loop("k_blocks", "row_tiles", len(row_wise.passes), columns),
                Loop("column_tiles", "k_blocks", trips, trip_columns, fill=columns / (trips * trip_columns)),
            ),
            facts={"gathered": strided, "instructions": sum(instructions)},
        )


def _pass_cycles(
    row_pass: RowPass, instructions: Column, lanes: Column, unroll: Column
) -> tuple[Column, Column, Column]:
    """The time of one pass over one row: its loop, combining the lanes, and its ragged end."""
    columns = row_pass.column.extent
    vectors = round_up(columns, lanes * unroll) / lanes
    vector_cycles = (instructions + LOOP_INSTRUCTIONS / unroll) / costs.INSTRUCTIONS_PER_CYCLE
    ragged_cycles = np.where(columns % (lanes * unroll), MASKED_VECTOR_CYCLES * unroll, 0)
    if not row_pass.kind:
        return vectors * vector_cycles, 0, ragged_cycles
    # Each of the `unroll` accumulators waits for its last addition.
    return vectors * np.maximum(vector_cycles, costs.FMA_LATENCY_CYCLES / unroll), REDUCTION_CYCLES, ragged_cycles
