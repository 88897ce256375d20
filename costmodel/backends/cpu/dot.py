"""The `dot` family: a blocked GEMM whose micro-kernels are dot products, with nothing transposed. It suits a thin x.

A block of x (`mc` by `kc`) stays in cache while strips of `nr` rows of w stream past it, `mr` rows of x at a time.
With `pack`, the block is copied even where it could be read in place. A bfloat16 x is always copied, as float32.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from collectors.device import Device
from collectors.program import Program
from costmodel.backends.cpu import costs, gemm_plan
from costmodel.backends.cpu.blocking import Blocking, balanced, copy_stride, depth_blocks, useful_sizes
from costmodel.backends.cpu.conversions import is_narrow, is_usable_in_place
from costmodel.backends.cpu.gemm import accessors, gemm_program
from costmodel.backends.cpu.gemm_plan import (
    HORIZONTAL_SUM_CYCLES,
    TAIL_TERM_CYCLES,
    copied_share,
    copied_to_float32_share,
    step_cycles,
    value_cycles,
)
from costmodel.backends.cpu.isas import COMPUTE_BYTES, ISAS, lanes_of
from costmodel.backends.cpu.threads import largest_share, row_threads, thread_grids
from costmodel.kernels.family import gemm_of
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Loop, Operation, Plan, Storage, ceil_div, overlapped, round_up
from costmodel.kernels.schedule import Knobs, Schedule

# By the number of vector registers: each (mr, nr). An instruction set narrower than the CPU's best gets only the first.
REGISTER_TILES = {16: ((3, 4), (2, 4), (1, 8), (1, 4)), 32: ((4, 6), (4, 4), (2, 8), (1, 8))}
ROW_BLOCKS = (12, 36, 108)
DEPTH_BLOCKS = (512, 2048, 8192)

X_MISS_SHARE = 0.5  # of the time to fetch x, which the thread waits for


class Dot:
    name = "dot"
    version = 2
    kind = "cpu"
    compiled = ("isa", "mr", "nr")
    knobs = (*compiled, "mc", "kc", "pack", "threads", "batch_threads", "column_threads")

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        if not stage.contraction:
            return []
        return [
            Schedule.of(self.name, isa=isa, **knobs) for isa in device.isas for knobs in _tilings(stage, device, isa)
        ]

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        gemm = gemm_of(stage)
        code = accessors(stage, schedule, gemm.x.along_runs, gemm.w.along_runs, b_as_stored=True)
        return gemm_program(
            code,
            schedule,
            _blocking(stage, schedule),
            files=("dot.c",),
            knobs={"mr": schedule["mr"], "nr": schedule["nr"]},
        )

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        gemm = gemm_of(stage)
        x = gemm.x.along_runs
        w = gemm.w.along_runs
        blocks = _blocking(stage, knobs)
        item_bytes = stage.item_bytes
        lanes = lanes_of(knobs["isa"])
        mr = knobs["mr"]
        nr = knobs["nr"]
        k = float(blocks.k)

        # The work of the busiest thread, with its padding. Rows that fill no tile go one at a time.
        rows = 1.0 * blocks.thread_rows
        columns = 1.0 * round_up(blocks.thread_columns, nr) * blocks.thread_batches
        strips = columns / nr
        whole_tiles, single_rows = divmod(blocks.thread_rows, mr)
        row_tiles = whole_tiles + single_rows
        k_blocks = blocks.k_blocks

        # What it keeps in the caches.
        run_bytes = item_bytes * blocks.kc
        x_run_bytes = COMPUTE_BYTES * blocks.kc
        block_bytes = np.minimum(blocks.mc, rows) * x_run_bytes
        strip_bytes = nr * run_bytes
        x_l1_misses = costs.miss_share(block_bytes + strip_bytes, device.near_bytes)
        x_l2_misses = costs.miss_share(block_bytes, device.l2_bytes)
        w_l1_misses = costs.miss_share(strip_bytes + mr * x_run_bytes, device.near_bytes)

        # What it moves.
        x_values = rows * k * blocks.thread_batches
        w_values = columns * k * blocks.row_blocks
        gathered_share = copied_to_float32_share(stage, x, blocks.span)
        x_copied_values = x_values * np.maximum(knobs["pack"], gathered_share)
        w_copied_values = w_values * copied_share(w, blocks.span)
        x_copied_bytes = item_bytes * x_copied_values
        w_bytes = item_bytes * w_values
        outputs = rows * columns
        output_bytes = item_bytes * outputs
        accumulated_bytes = COMPUTE_BYTES * outputs
        x_read_bytes = accumulated_bytes / nr * k  # by the micro-kernels
        w_read_bytes = item_bytes * columns * k * row_tiles
        reread_bytes = x_read_bytes * x_l1_misses * (1 + x_l2_misses) + w_read_bytes * w_l1_misses

        # How long each part would take alone, in cycles.
        copying = x_copied_values * value_cycles(x, lanes) + w_copied_values * value_cycles(w, lanes)
        widenings = nr if is_narrow(stage, w) else 0
        tile_step = step_cycles(mr * nr, mr + nr, knobs, device, widenings)
        single_row_step = step_cycles(nr, 1 + nr, knobs, device, widenings)
        tails = TAIL_TERM_CYCLES * (blocks.span % lanes) * k / blocks.span
        cycles = {
            "copy": copying + costs.memory_cycles(item_bytes * x_values, run_bytes) * X_MISS_SHARE,
            "stream": costs.memory_cycles(w_bytes, run_bytes),
            "reread": reread_bytes / costs.L2_BYTES_PER_CYCLE,
            "multiply": strips * k / lanes * (whole_tiles * tile_step + single_rows * single_row_step),
            "reduce": outputs * (k_blocks * HORIZONTAL_SUM_CYCLES + tails),
            "store": output_bytes * gemm_plan.output_streams(gemm) / costs.MEMORY_BYTES_PER_CYCLE,
            "epilogue": outputs * value_cycles(gemm.epilogue_access, lanes),
        }
        us = {part: count / device.clock_mhz for part, count in cycles.items()}
        serial_us = us["copy"] + us["reduce"] + us["store"] + us["epilogue"] + costs.start_us(knobs)

        column_fill = blocks.thread_columns * blocks.thread_batches / columns
        operand_reads = {"x_tile": x_read_bytes, "w_tile": w_read_bytes}
        accumulators = {"sums": accumulated_bytes}
        return Plan(
            knobs=knobs,
            time_us=overlapped(us["multiply"], us["stream"], us["reread"]) + serial_us,
            facts={**gemm_plan.gemm_facts(gemm, knobs, blocks, device), "gathered": gathered_share},
            loops=(
                *blocks.thread_loops(knobs),
                Loop("row_blocks", "parallel_columns", blocks.row_blocks, blocks.mc),
                Loop("k_blocks", "row_blocks", k_blocks, blocks.kc),
                Loop("column_tiles", "k_blocks", blocks.thread_columns / nr, nr, fill=column_fill),
                Loop("row_tiles", "column_tiles", blocks.mc / mr, mr, fill=rows / mr / row_tiles),
                Loop("k_steps", "row_tiles", blocks.kc / lanes, lanes),
            ),
            storage=(
                Storage("x", item_bytes * rows * k, device.l2_bytes),
                Storage("w", item_bytes * columns * k, device.l2_bytes, reuse=blocks.row_blocks),
                Storage("x_tile", block_bytes, device.near_bytes, reuse=strips),
                Storage("w_tile", strip_bytes, device.near_bytes, reuse=blocks.mc / mr),
                gemm_plan.accumulator_storage(knobs, mr * nr, reuse=blocks.kc / lanes),
                Storage("y", output_bytes, device.l2_bytes, reuse=k_blocks),
            ),
            operations=(
                Operation("copy", "k_blocks", {"x": x_copied_bytes}, {"x_tile": x_copied_bytes}, us["copy"]),
                Operation("stream", "column_tiles", {"w": w_bytes}, {"w_tile": w_bytes}, us["stream"]),
                Operation("reread", "k_steps", {"x_tile": reread_bytes}, {}, us["reread"]),
                Operation("multiply", "k_steps", operand_reads, accumulators, us["multiply"]),
                Operation("reduce", "row_tiles", {"sums": accumulated_bytes * k_blocks}, {}, us["reduce"]),
                Operation("compute", "row_blocks", accumulators, {}, us["epilogue"]),
                Operation("store", "row_tiles", accumulators, {"y": output_bytes * k_blocks}, us["store"]),
            ),
        )


def _tilings(stage: Stage, device: Device, isa: str) -> Iterator[dict[str, int]]:
    """Each choice of the register tile, the threads' layout, the blocks and `pack`."""
    gemm = gemm_of(stage)
    m, n, k = gemm.mnk
    tiles = REGISTER_TILES[ISAS[isa].registers]
    pack_choices = (0, 1) if is_usable_in_place(stage, gemm.x.along_runs) else (0,)
    for mr, nr in tiles if isa == device.isas[0] else tiles[:1]:
        for grid in thread_grids(device, gemm.batches, ceil_div(m, mr), ceil_div(n, nr)):
            row_sizes = useful_sizes(ROW_BLOCKS, ceil_div(m, row_threads(grid)))
            for mc, kc, pack in itertools.product(row_sizes, useful_sizes(DEPTH_BLOCKS, k), pack_choices):
                yield {"mr": mr, "nr": nr, "mc": mc, "kc": kc, "pack": pack, **grid}


def _blocking(stage: Stage, knobs: Knobs) -> Blocking:
    gemm = gemm_of(stage)
    m, n, k = gemm.mnk
    thread_rows = largest_share(m, knobs["mr"], row_threads(knobs))
    thread_columns = largest_share(n, knobs["nr"], knobs["column_threads"])
    mc = balanced(thread_rows, knobs["mc"], knobs["mr"])
    kc, span = depth_blocks(k, knobs["kc"], [gemm.x.along_runs, gemm.w.along_runs])

    # The regions that `compute` in dot.c cuts a thread's scratch into.
    a_copies = mc * copy_stride(kc)
    b_copies = knobs["nr"] * copy_stride(kc)
    block = mc * copy_stride(thread_columns)
    return Blocking(
        m=m,
        n=n,
        k=k,
        batches=gemm.batches,
        thread_batches=ceil_div(gemm.batches, knobs["batch_threads"]),
        thread_rows=thread_rows,
        thread_columns=thread_columns,
        mc=mc,
        nc=thread_columns,
        kc=kc,
        span=span,
        scratch_values=a_copies + b_copies + block,
    )
