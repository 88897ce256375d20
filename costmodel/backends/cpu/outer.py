"""The `outer` family: a blocked GEMM with packed panels and outer-product micro-kernels, as in BLIS.

A block of b's panels (`kc` by `nc`) stays in L2 while strips of `mr` rows of a pass over it, `mc` rows to a block.
With `swap`, a is w and b is x, which suits a small M. With `pack`, a's strips are copied even where they could be
read in place. Those of a bfloat16 a are always copied, as float32.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from collectors.device import Device
from collectors.program import Program
from costmodel.backends.cpu import costs, gemm_plan
from costmodel.backends.cpu.blocking import Blocking, balanced, depth_blocks, useful_sizes
from costmodel.backends.cpu.conversions import is_usable_in_place
from costmodel.backends.cpu.gemm import accessors, gemm_program
from costmodel.backends.cpu.gemm_plan import copied_to_float32_share, step_cycles, value_cycles
from costmodel.backends.cpu.isas import COMPUTE_BYTES, ISAS, LINE_VALUES, lanes_of
from costmodel.backends.cpu.panels import (
    MICRO_KERNEL_CYCLES,
    REGISTER_TILES,
    TRANSPOSE_CYCLES,
    PanelOperands,
    computed_rows,
    copies_values,
    packing_values,
)
from costmodel.backends.cpu.threads import largest_share, row_threads, thread_grids
from costmodel.kernels.family import gemm_of
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, Loop, Operation, Plan, Storage, ceil_div, overlapped, round_up
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.kernels.work import instructions
from costmodel.tasks.symbols import is_symbolic

# The choices of (mc, nc, kc). An instruction set that is narrower than the CPU's best gets fewer.
BLOCK_SIZES = ((192, 1536), (48, 96, 192, 384), (128, 256, 512, 1024))
NARROW_ISA_BLOCK_SIZES = ((1536,), (96, 192, 384), (128, 512))
# An epilogue of up to so many instructions is applied in registers, where each accumulator needs its own copy of it.
MAX_INLINED_EPILOGUE_INSTRUCTIONS = 12
EPILOGUE_LANES = 8  # at which it is counted, whatever the instruction set

PACKING_MISS_SHARE = 0.25  # of the time to fetch b, which packing waits for
ACCUMULATOR_MISS_CYCLES = 2  # to load one accumulator that has left L2
ROW_START_CYCLES = gemm_plan.RUN_CYCLES / 2  # to find one row of a strip
STORE_SPEEDUP = 3  # of the output's streams over MEMORY_BYTES_PER_CYCLE, since they are prefetched
OUTPUT_TRANSPOSE_CYCLES = 2 * TRANSPOSE_CYCLES  # for each value, with `swap`


class Outer:
    name = "outer"
    version = 2
    kind = "cpu"
    compiled = ("isa", "swap", "mr", "nv")
    knobs = (*compiled, "mc", "nc", "kc", "pack", "threads", "batch_threads", "column_threads")

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        if not stage.contraction:
            return []
        return [
            Schedule.of(self.name, isa=isa, swap=swap, **knobs)
            for isa, swap in itertools.product(device.isas, (0, 1))
            for knobs in _tilings(stage, device, isa, swap)
        ]

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        operands = PanelOperands.of(stage, schedule["swap"])
        knobs = {
            "mr": schedule["mr"],
            "nv": schedule["nv"],
            "swap": schedule["swap"],
            "a_contiguous": int(operands.a.in_memory is not None and len(operands.a.along) == 1),
            "finish_in_registers": int(not schedule["swap"] and _has_light_epilogue(stage)),
            **operands.macros,
        }
        code = accessors(stage, schedule, operands.a, operands.b)
        return gemm_program(
            code,
            schedule,
            _blocking(stage, schedule),
            files=("panels.h", "packing.h", "outer.c"),
            knobs=knobs,
            packed_tensors=operands.frozen_tensors,
        )

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        gemm = gemm_of(stage)
        blocks = _blocking(stage, knobs)
        item_bytes = stage.item_bytes
        lanes = lanes_of(knobs["isa"])
        swap = knobs["swap"]
        mr = knobs["mr"]
        nv = knobs["nv"]
        nr = nv * lanes
        k = float(blocks.k)

        # The work of the busiest thread, with its padding.
        rows = computed_rows(blocks.thread_rows, mr) * blocks.thread_batches
        columns = 1.0 * round_up(blocks.thread_columns, lanes)
        strips = rows / mr
        panels = ceil_div(blocks.thread_columns, nr)
        edge_vectors = columns / lanes - (panels - 1) * nv  # the width of the last panel
        column_blocks = ceil_div(blocks.thread_columns, blocks.nc)
        k_blocks = blocks.k_blocks

        # What it keeps in the caches.
        panel_item_bytes = np.where(blocks.packed_values > 0, item_bytes, COMPUTE_BYTES)
        strip_bytes = COMPUTE_BYTES * mr * blocks.kc
        panel_block_bytes = panel_item_bytes * blocks.nc * blocks.kc
        partials_bytes = COMPUTE_BYTES * blocks.mc * blocks.nc
        l2_working_bytes = panel_block_bytes + np.where(k_blocks > 1, partials_bytes, 0)

        # What it moves. Panels that hold all of K serve every block of rows.
        a_values = rows * k * column_blocks
        b_values = 1.0 * blocks.thread_batches * panels * nr * k * np.where(k_blocks > 1, blocks.row_blocks, 1)
        gathered_share = _by_swap(stage, swap, lambda operands: copied_to_float32_share(stage, operands.a, blocks.span))
        a_copied_values = a_values * np.maximum(knobs["pack"], gathered_share)
        a_bytes = item_bytes * a_values
        b_bytes = item_bytes * b_values
        a_copied_bytes = item_bytes * a_copied_values
        run_bytes = item_bytes * blocks.kc
        panel_read_bytes = panel_item_bytes * strips * k * columns
        outputs = rows * columns
        output_bytes = item_bytes * outputs
        accumulated_bytes = COMPUTE_BYTES * outputs

        # How long each part would take alone, in cycles.
        packing = b_values * _by_swap(
            stage, swap, lambda operands: _packing_cycles(stage, operands, lanes, blocks.span)
        )
        packing += costs.memory_cycles(b_bytes, run_bytes) * PACKING_MISS_SHARE
        widens = panel_item_bytes < COMPUTE_BYTES
        panel_step = step_cycles(mr * nv, mr + nv, knobs, device, widens * nv)
        edge_step = step_cycles(mr * edge_vectors, mr + edge_vectors, knobs, device, widens * edge_vectors)
        panel_misses = costs.miss_share(panel_block_bytes, device.l2_bytes)
        reloading = ACCUMULATOR_MISS_CYCLES * mr * nv * costs.miss_share(l2_working_bytes, device.l2_bytes)
        storing_a_byte = gemm_plan.output_streams(gemm) / costs.MEMORY_BYTES_PER_CYCLE / STORE_SPEEDUP
        transposing_a_byte = np.where(swap, OUTPUT_TRANSPOSE_CYCLES / item_bytes, 0.0)
        cycles = {
            "pack": np.where(blocks.packed_values > 0, 0.0, packing),
            "copy": a_copied_values * _by_swap(stage, swap, lambda operands: value_cycles(operands.a, lanes)),
            "stream": costs.memory_cycles(a_bytes + b_bytes, run_bytes),
            "reread": panel_read_bytes / costs.L2_BYTES_PER_CYCLE * (1 + panel_misses),
            "multiply": strips * k * ((panels - 1) * panel_step + edge_step),
            "accumulate": strips * k_blocks * (panels * (MICRO_KERNEL_CYCLES + reloading) + mr * ROW_START_CYCLES),
            "store": output_bytes * (storing_a_byte + transposing_a_byte),
            "epilogue": outputs * value_cycles(gemm.epilogue_access, lanes),
        }
        us = {part: count / device.clock_mhz for part, count in cycles.items()}
        serial_us = us["pack"] + us["copy"] + us["accumulate"] + us["store"] + us["epilogue"] + costs.start_us(knobs)

        row_fill = blocks.thread_rows * blocks.thread_batches / rows
        operand_reads = {"x_tile": a_bytes, "w_tile": panel_read_bytes}
        accumulators = {"sums": accumulated_bytes}
        partials = {"partials": accumulated_bytes}
        return Plan(
            knobs=knobs,
            time_us=overlapped(us["multiply"], us["stream"], us["reread"]) + serial_us,
            facts={**gemm_plan.gemm_facts(gemm, knobs, blocks, device), "gathered": gathered_share},
            loops=(
                *blocks.thread_loops(knobs),
                Loop("column_blocks", "parallel_columns", column_blocks, blocks.nc),
                Loop("row_blocks", "column_blocks", blocks.row_blocks, blocks.mc),
                Loop("k_blocks", "row_blocks", k_blocks, blocks.kc),
                Loop("row_tiles", "k_blocks", blocks.mc / mr, mr, fill=row_fill),
                Loop("column_tiles", "row_tiles", blocks.nc / nr, nr, fill=blocks.thread_columns / columns),
                Loop("k_steps", "column_tiles", blocks.kc, 1, fill=edge_vectors / nv),
            ),
            storage=(
                Storage("x", item_bytes * blocks.thread_rows * k, device.l2_bytes, reuse=column_blocks),
                Storage("w", item_bytes * blocks.thread_columns * k, device.l2_bytes, reuse=blocks.row_blocks),
                Storage("x_tile", strip_bytes, device.near_bytes, reuse=blocks.nc / nr),
                Storage("w_tile", panel_block_bytes, device.l2_bytes, reuse=blocks.mc / mr),
                gemm_plan.accumulator_storage(knobs, mr * nv, reuse=blocks.kc),
                Storage("partials", partials_bytes, device.l2_bytes, reuse=k_blocks),
                Storage("y", output_bytes, device.l2_bytes),
            ),
            operations=(
                Operation("pack", "k_blocks", {"w": b_bytes}, {"w_tile": b_bytes}, us["pack"]),
                Operation("copy", "row_tiles", {"x": a_copied_bytes}, {"x_tile": a_copied_bytes}, us["copy"]),
                Operation("stream", "row_tiles", {"x": a_bytes}, {"x_tile": a_bytes}, us["stream"]),
                Operation("reread", "k_steps", {"w_tile": panel_read_bytes}, {}, us["reread"]),
                Operation("multiply", "k_steps", operand_reads, accumulators, us["multiply"]),
                Operation(
                    "reduce", "column_tiles", accumulators, {"partials": accumulated_bytes * k_blocks}, us["accumulate"]
                ),
                Operation("compute", "row_tiles", partials, {}, us["epilogue"]),
                Operation("store", "row_blocks", partials, {"y": output_bytes}, us["store"]),
            ),
        )


def _tilings(stage: Stage, device: Device, isa: str, swap: int) -> Iterator[dict[str, int]]:
    """Each choice of the register tile, the threads' layout, the blocks and `pack`."""
    gemm = gemm_of(stage)
    operands = PanelOperands.of(stage, swap)
    m, n, k = gemm.mnk
    rows, columns = (n, m) if swap else (m, n)
    lanes = ISAS[isa].lanes
    tiles = REGISTER_TILES[ISAS[isa].registers]
    is_widest = isa == device.isas[0]
    row_sizes, column_sizes, depth_sizes = BLOCK_SIZES if is_widest else NARROW_ISA_BLOCK_SIZES
    pack_choices = (0, 1) if is_widest and is_usable_in_place(stage, operands.a) else (0,)

    for mr, nv in tiles if is_widest else tiles[:1]:
        column_tile = nv * lanes if operands.frozen_tensors else lanes
        for grid in thread_grids(device, gemm.batches, ceil_div(rows, mr), ceil_div(columns, column_tile)):
            for mc, nc, kc, pack in itertools.product(
                useful_sizes(row_sizes, ceil_div(rows, row_threads(grid))),
                useful_sizes(column_sizes, ceil_div(columns, grid["column_threads"])),
                useful_sizes(depth_sizes, k),
                pack_choices,
            ):
                yield {"mr": mr, "nv": nv, "mc": mc, "nc": nc, "kc": kc, "pack": pack, **grid}


def _blocking(stage: Stage, knobs: Knobs) -> Blocking:
    gemm = gemm_of(stage)
    m, n, k = gemm.mnk
    swap = knobs["swap"]
    lanes = lanes_of(knobs["isa"])
    mr = knobs["mr"]
    nr = knobs["nv"] * lanes
    a_rows = np.where(swap, n, m)
    b_rows = np.where(swap, m, n)
    prepacked = _by_swap(stage, swap, lambda operands: bool(operands.frozen_tensors))

    thread_rows = largest_share(a_rows, mr, row_threads(knobs))
    # Threads share out panels that are packed in advance whole, and other columns by the vector.
    thread_columns = largest_share(b_rows, np.where(prepacked, nr, lanes), knobs["column_threads"])
    mc = balanced(thread_rows, knobs["mc"], mr)
    nc = balanced(thread_columns, knobs["nc"], nr)
    kc, span = depth_blocks(k, knobs["kc"], [gemm.x.along_runs, gemm.w.along_runs])

    # The regions that `compute` in outer.c cuts a thread's scratch into. The accumulators of a whole block wait there
    # for the next block of K, or to be transposed; otherwise those of one strip do.
    copies = copies_values(kc + nc + np.where(swap, mc, 0))
    panels = np.where(prepacked, 0, nc * kc)
    block = np.where((swap > 0) | (is_symbolic(k) or kc < k), mc, mr) * (nc + LINE_VALUES)
    packing = np.where(prepacked, packing_values(stage, kc, nc, nr), 0)
    return Blocking(
        m=a_rows,
        n=b_rows,
        k=k,
        batches=gemm.batches,
        thread_batches=ceil_div(gemm.batches, knobs["batch_threads"]),
        thread_rows=thread_rows,
        thread_columns=thread_columns,
        mc=mc,
        nc=nc,
        kc=kc,
        span=span,
        scratch_values=np.maximum(copies + panels + block, packing),
        packed_values=np.where(prepacked, gemm.batches * round_up(b_rows, nr) * k, 0),
    )


def _has_light_epilogue(stage: Stage) -> bool:
    """Whether the epilogue is short, and its rows and its columns are each a single run."""
    epilogue = gemm_of(stage).epilogue_access
    if len(epilogue.along) > 1 or len(epilogue.across) > 1:
        return False
    return instructions(epilogue.values, epilogue.along[-1], EPILOGUE_LANES) <= MAX_INLINED_EPILOGUE_INSTRUCTIONS


def _packing_cycles(stage: Stage, operands: PanelOperands, lanes: Column, span: Column) -> Column:
    """The time to bring one value of b into a panel."""
    if operands.b_transposed:
        return value_cycles(operands.b, lanes)
    return value_cycles(operands.b, lanes) * copied_to_float32_share(stage, operands.b, span) + TRANSPOSE_CYCLES


def _by_swap(stage: Stage, swap: Column, measure: Callable[[PanelOperands], Column]) -> Column:
    """For each schedule, a measure of the operands in the order that its `swap` gives them."""
    return np.where(swap, measure(PanelOperands.of(stage, 1)), measure(PanelOperands.of(stage, 0)))
