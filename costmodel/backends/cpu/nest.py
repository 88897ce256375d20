"""The `nest` family: any stage as a loop nest, in tiles of `height` by `width` that the threads share out.

`axis` chooses the index that vectors run along.
"""

import itertools

import numpy as np

from collectors.device import Device
from collectors.program import Launch, Program
from costmodel.backends.cpu import costs, sources, sweep
from costmodel.backends.cpu.blocking import useful_sizes
from costmodel.backends.cpu.isas import lanes_of
from costmodel.backends.shapes import NestShape
from costmodel.kernels.codegen.dialects import C_DIALECT
from costmodel.kernels.codegen.sweeps import nest_code
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Loop, Plan, ceil_div, round_up
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.tasks.affine import volume

HEIGHTS = (4, 16, 64)
WIDTHS = (64, 512, 16384)

TILE_CYCLES = 20  # to enter and leave a tile
ROW_CYCLES = 4  # to enter and leave one of its rows
RAGGED_ROW_CYCLES = 12  # the same, if the row ends in a masked vector
OVERLAPPING_REDUCTIONS = 2  # the chains of additions that a core runs at once, besides those that are unrolled
LONG_REDUCTION_TERMS = 64  # from here on, a reduction's loads decide how memory is read


class CpuNest:
    name = "nest"
    version = 1
    kind = "cpu"
    compiled = ("isa", "axis", "unroll")
    knobs = (*compiled, "height", "width", "threads")

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        schedules = []
        for axis, nest in enumerate(stage.nests):
            rows = nest.row.extent
            columns = nest.column.extent
            for unroll, height, width in itertools.product(
                sweep.unrolls(columns, device), useful_sizes(HEIGHTS, rows), useful_sizes(WIDTHS, columns)
            ):
                knobs = {"axis": axis, "unroll": unroll, "height": height, "width": width}
                tiles = volume(nest.outer) * ceil_div(rows, height) * ceil_div(columns, width)
                for threads in sweep.thread_counts(device, tiles):
                    schedules.append(Schedule.of(self.name, isa=device.isas[0], threads=threads, **knobs))
        return schedules

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        nest = stage.nests[schedule["axis"]]
        sizes = (volume(nest.outer), nest.row.extent, nest.column.extent)
        code = nest_code(stage, C_DIALECT, schedule.fixed, schedule["axis"])
        source, problem = sources.assemble(
            code,
            schedule,
            files=("nest.c",),
            knobs={"u": schedule["unroll"]},
            problem=(*sizes, schedule["height"], schedule["width"], schedule["threads"]),
        )
        return Program.of(source, Launch((problem, *code.arguments)))

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        lanes = lanes_of(knobs["isa"])
        threads = knobs["threads"]
        nest = NestShape.of(stage, knobs, lanes)
        height = np.minimum(knobs["height"], nest.rows)
        width = np.minimum(knobs["width"], nest.columns)
        trip_columns = lanes * knobs["unroll"]
        padded_columns = round_up(nest.columns, trip_columns)

        # The work of the busiest thread.
        tiles = 1.0 * nest.outer * ceil_div(nest.rows, height) * ceil_div(nest.columns, width)
        thread_tiles = ceil_div(tiles, threads)
        share = thread_tiles / tiles
        vectors = share * nest.outer * nest.rows * padded_columns / lanes

        issue_cycles = nest.vector_instructions / costs.INSTRUCTIONS_PER_CYCLE
        chain_cycles = nest.terms * costs.FMA_LATENCY_CYCLES / knobs["unroll"] / OVERLAPPING_REDUCTIONS
        row_cycles = np.where(padded_columns > nest.columns, RAGGED_ROW_CYCLES, ROW_CYCLES)
        loop_cycles = thread_tiles * (TILE_CYCLES + height * row_cycles)

        # A strided access uses a cache line only as far as the tile's rows, or a reduction's vectors, reach along it.
        if nest.terms >= LONG_REDUCTION_TERMS:
            run_bytes = stage.item_bytes * trip_columns
        else:
            row_run_bytes = np.where(width < nest.columns, stage.item_bytes * width, sweep.LONG_RUN_BYTES)
            run_bytes = np.where(nest.strided_accesses, stage.item_bytes * height, row_run_bytes)

        trips = ceil_div(width, trip_columns)
        return sweep.plan_sweep(
            stage,
            knobs,
            device,
            share=share,
            compute_cycles=vectors * np.maximum(issue_cycles, chain_cycles) + loop_cycles,
            run_bytes=run_bytes,
            tile_bytes=stage.item_bytes * height * width * len(stage.tensors),
            loops=(
                Loop("parallel_rows", None, threads, thread_tiles, fill=tiles / (thread_tiles * threads)),
                Loop("row_tiles", "parallel_rows", thread_tiles, height),
                Loop("column_tiles", "row_tiles", trips, trip_columns, fill=nest.columns / padded_columns),
                Loop("k_steps", "column_tiles", max(1, nest.terms), 1),
            ),
            facts={"gathered": nest.strided_accesses, "instructions": nest.vector_instructions},
        )
