"""The `cuda_rows` family: reductions along rows and then the rows' outputs, as in softmax and the norms.

`across` threads share a row, in vectors of `unroll` values, and a block takes `down` rows. Each thread keeps its
`items` vectors in registers from one pass to the next. With `items` 0, every pass reads the row again.
"""

import itertools

import numpy as np

from collectors.device import Device
from collectors.program import Program
from costmodel.backends.cuda import costs, sweep
from costmodel.backends.shapes import strided_loads
from costmodel.kernels.codegen.dialects import CUDA_DIALECT
from costmodel.kernels.codegen.sweeps import reused_values, row_code
from costmodel.kernels.family import row_wise_of
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Plan, ceil_div, round_up
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.kernels.work import pass_instructions
from costmodel.tasks.affine import volume

ROW_THREADS = (8, 32, 64, 128, 256, 512, 1024)
BLOCK_THREADS = (128, 256)  # unless one row takes more
MAX_KEPT_VALUES = 32  # of a row, in one thread's registers
LARGE_BLOCK_THREADS = 512  # a larger block leaves each thread half the registers
MAX_KEPT_VALUES_IN_LARGE_BLOCK = 16

LOOP_INSTRUCTIONS = 4  # for each trip of each pass
REDUCTION_INSTRUCTIONS = 12  # to combine the values of a row's threads
WARP_REDUCTION_CYCLES = 150  # by shuffles
BLOCK_REDUCTION_CYCLES = 300  # by shuffles, and then through shared memory
CACHED_LOAD_SPEEDUP = 3  # of a later pass, which finds the row in cache


class CudaRows:
    name = "cuda_rows"
    version = 1
    kind = "cuda"
    compiled = ("unroll", "across", "down", "items")
    knobs = compiled

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        row_wise = stage.row_wise
        if not row_wise:
            return []
        columns = row_wise.longest
        has_values_to_keep = bool(reused_values(row_wise, loads_too=True))
        schedules = []
        for unroll, across in itertools.product(sweep.vector_widths(stage, columns), ROW_THREADS):
            half_would_idle = across * unroll >= 2 * columns
            if half_would_idle and across != ROW_THREADS[0]:
                continue
            downs = sorted({max(1, threads // across) for threads in BLOCK_THREADS})
            item_counts = _item_counts(columns, unroll, across) if has_values_to_keep else [0]
            for down, items in itertools.product(downs, item_counts):
                schedules.append(Schedule.of(self.name, unroll=unroll, across=across, down=down, items=items))
        return schedules

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        row_wise = row_wise_of(stage)
        rows = volume(row_wise.rows)
        kept = reused_values(row_wise, loads_too=True) if schedule["items"] else []
        return sweep.sweep_program(
            row_code(stage, CUDA_DIALECT, schedule.fixed, tuple(kept), schedule["unroll"]),
            schedule,
            device,
            kernel="rows",
            knobs={"items": schedule["items"]},
            problem=[rows],
            blocks=ceil_div(rows, schedule["down"]),
        )

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        row_wise = row_wise_of(stage)
        rows = volume(row_wise.rows)
        columns = row_wise.longest
        passes = len(row_wise.passes)
        reductions = passes - 1  # the last pass writes the output
        keeps = knobs["items"] > 0
        blocks = 1.0 * ceil_div(rows, knobs["down"])
        trip_columns = knobs["unroll"] * knobs["across"]
        trips = ceil_div(columns, trip_columns)

        if_keeping = sum(pass_instructions(row_wise, reused_values(row_wise, loads_too=True), 1))
        if_rereading = sum(pass_instructions(row_wise, [], 1))
        trip_instructions = knobs["unroll"] * np.where(keeps, if_keeping, if_rereading) + LOOP_INSTRUCTIONS * passes
        issued = sweep.INDEX_INSTRUCTIONS + trips * trip_instructions + REDUCTION_INSTRUCTIONS * reductions

        # A thread that keeps its values issues all its loads at once.
        rereading_waits = ceil_div(trips, sweep.LOADS_IN_FLIGHT) * (1 + reductions / CACHED_LOAD_SPEEDUP)
        load_waits = np.where(keeps, 1, rereading_waits)
        reduction_cycles = np.where(knobs["across"] > costs.WARP_THREADS, BLOCK_REDUCTION_CYCLES, WARP_REDUCTION_CYCLES)
        return sweep.plan_sweep(
            stage,
            knobs,
            device,
            blocks=blocks,
            fill=rows * columns / (blocks * knobs["down"] * round_up(columns, trip_columns)),
            thread_instructions=issued,
            thread_waits=load_waits + reductions * reduction_cycles / costs.LOAD_LATENCY_CYCLES,
            contiguous_values=1 if strided_loads(row_wise) else np.minimum(trip_columns, columns),
            input_reads=np.where(keeps, 1, max(1, reductions)),
        )


def _item_counts(columns: int, unroll: int, across: int) -> list[int]:
    """0, and also the count that holds a thread's whole share of a row, if its registers allow that."""
    items = sweep.next_power_of_two(ceil_div(columns, unroll * across))
    max_values = MAX_KEPT_VALUES_IN_LARGE_BLOCK if across > LARGE_BLOCK_THREADS else MAX_KEPT_VALUES
    return [0, items] if items * unroll <= max_values else [0]
