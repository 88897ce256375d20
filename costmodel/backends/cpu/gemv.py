"""The `gemv` family: a few rows of x against a w that is read once, as fast as memory gives it.

A frozen w is packed into the panels that `outer` makes, `nv` vectors wide. Any other w is read where it lies.
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

import numpy as np

from collectors.device import Device
from collectors.program import Program
from costmodel.backends.cpu import costs, gemm_plan
from costmodel.backends.cpu.blocking import Blocking, balanced, copy_stride
from costmodel.backends.cpu.conversions import stored_dtype
from costmodel.backends.cpu.gemm import accessors, gemm_program
from costmodel.backends.cpu.gemm_plan import copied_to_float32_share, step_cycles, value_cycles
from costmodel.backends.cpu.isas import COMPUTE_BYTES, ISAS, LINE_BYTES, lanes_of
from costmodel.backends.cpu.panels import MICRO_KERNEL_CYCLES, REGISTER_TILES, PanelOperands, packing_values
from costmodel.backends.cpu.threads import largest_share, thread_grids
from costmodel.kernels.codegen.dialects import C_TYPES
from costmodel.kernels.family import gemm_of
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, Loop, Operation, Plan, Storage, ceil_div, overlapped, round_up
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.tasks.dtypes import DTYPES
from costmodel.tasks.errors import TaskError

MAX_ROWS = 4  # that one pass over w multiplies. A program is right for any M, but is offered only up to this
MAX_BLOCK_COLUMNS = 2048  # whose sums wait in scratch for the epilogue
IN_PLACE_VECTORS = 2  # the `nv` of a w that is not packed
IN_PLACE_DEPTH = 8  # the rows of a [K,N] matrix that are streamed at once
PACKING_DEPTH = 256  # the values of K that are packed at a time
# The kernels' constants, as timed on Zen 3.
MAX_STREAMS = 4  # the panels, or rows of an [N,K] matrix, that are read side by side
AHEAD_BYTES = 512  # how far ahead each stream is prefetched
# The most accumulators that several streams may have between them, so that 16 registers also hold their operands.
OUTER_ACCUMULATORS = 9
DOT_ACCUMULATORS = 12


class Layout(Enum):
    """How w lies when it is multiplied."""

    PANELS = auto()
    K_BY_N = auto()
    N_BY_K = auto()


class Gemv:
    name = "gemv"
    version = 1
    kind = "cpu"
    compiled = ("isa", "nv")
    knobs = (*compiled, "threads", "batch_threads", "column_threads")

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        if not stage.contraction or stage.contraction.mnk[0] > MAX_ROWS or not _layout(stage):
            return []
        gemm = stage.contraction
        isa = device.isas[0]
        widths = [IN_PLACE_VECTORS]
        if _layout(stage) is Layout.PANELS:
            widths = list(dict.fromkeys(nv for _, nv in REGISTER_TILES[ISAS[isa].registers]))
        return [
            Schedule.of(self.name, isa=isa, nv=nv, **grid)
            for nv in widths
            for grid in thread_grids(device, gemm.batches, 1, ceil_div(gemm.mnk[1], nv * ISAS[isa].lanes))
        ]

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        operands = PanelOperands.of(stage, swap=0)
        layout = _required_layout(stage)
        knobs = {
            "mr": MAX_ROWS,
            "nv": schedule["nv"],
            "max_streams": MAX_STREAMS,
            "ahead_bytes": AHEAD_BYTES,
            "line_bytes": LINE_BYTES,
            "outer_accumulators": OUTER_ACCUMULATORS,
            "dot_accumulators": DOT_ACCUMULATORS,
            "finish_in_registers": 0,
            **operands.macros,
        }
        if layout is Layout.K_BY_N:
            knobs["panel_type"] = C_TYPES[stored_dtype(stage, operands.b)]
        files = ("gemv_dot.h",) if layout is Layout.N_BY_K else ("panels.h", "packing.h", "gemv_outer.h")
        return gemm_program(
            accessors(stage, schedule, operands.a, operands.b),
            schedule,
            _blocking(stage, schedule),
            files=(*files, "gemv.c"),
            knobs=knobs,
            packed_tensors=operands.frozen_tensors,
        )

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        gemm = gemm_of(stage)
        operands = PanelOperands.of(stage, swap=0)
        blocks = _blocking(stage, knobs)
        lanes = lanes_of(knobs["isa"])
        is_packed = _required_layout(stage) is Layout.PANELS
        w_item_bytes = DTYPES[operands.panel_dtype if is_packed else stored_dtype(stage, operands.b)].item_bytes
        tile = _tile(stage, knobs, blocks, w_item_bytes)
        k = float(blocks.k)

        # The work of the busiest thread, with its padding.
        passes = 1.0 * blocks.thread_batches * blocks.row_blocks
        thread_tiles = ceil_div(blocks.thread_columns, tile.columns)
        outputs = 1.0 * blocks.thread_batches * blocks.m * blocks.thread_columns

        # What it moves.
        x_values = blocks.thread_batches * blocks.m * k
        x_bytes = stage.item_bytes * x_values
        x_tile_bytes = COMPUTE_BYTES * tile.rows * k
        w_bytes = w_item_bytes * passes * blocks.thread_columns * k
        output_bytes = stage.item_bytes * outputs
        gathered_share = copied_to_float32_share(stage, operands.a, blocks.span)

        # How long each part would take alone, in cycles. Prefetching goes on while a tile is started and ended.
        prefetches = tile.vectors * lanes * w_item_bytes / LINE_BYTES
        widenings = tile.vectors if w_item_bytes < COMPUTE_BYTES else 0
        loads = tile.rows + tile.vectors + prefetches
        step = step_cycles(tile.rows * tile.vectors, loads, knobs, device, widenings)
        cycles = {
            "copy": x_values * gathered_share * value_cycles(operands.a, lanes),
            "stream": costs.memory_cycles(w_bytes + x_bytes, tile.run_bytes),
            "multiply": passes * thread_tiles * (k / tile.step_depth * step + tile.overhead_cycles),
            "store": output_bytes * gemm_plan.output_streams(gemm) / costs.MEMORY_BYTES_PER_CYCLE,
            "epilogue": outputs * value_cycles(gemm.epilogue_access, lanes),
        }
        us = {part: count / device.clock_mhz for part, count in cycles.items()}
        serial_us = us["copy"] + us["store"] + us["epilogue"] + costs.start_us(knobs)

        column_fill = blocks.thread_columns / (thread_tiles * tile.columns)
        accumulators = {"sums": COMPUTE_BYTES * outputs}
        return Plan(
            knobs=knobs,
            time_us=overlapped(us["multiply"], us["stream"]) + serial_us,
            facts={**gemm_plan.gemm_facts(gemm, knobs, blocks, device), "gathered": gathered_share},
            loops=(
                *blocks.thread_loops(knobs),
                Loop("row_tiles", "parallel_columns", blocks.row_blocks, tile.rows),
                Loop("column_tiles", "row_tiles", thread_tiles, tile.columns, fill=column_fill),
                Loop("k_steps", "column_tiles", k / tile.step_depth, tile.step_depth),
            ),
            storage=(
                Storage("x", x_bytes, device.l2_bytes),
                Storage("w", w_bytes, device.l2_bytes),
                Storage("x_tile", x_tile_bytes, device.near_bytes, reuse=thread_tiles),
                gemm_plan.accumulator_storage(knobs, tile.rows * tile.vectors, reuse=k / tile.step_depth),
                Storage("y", output_bytes, device.l2_bytes),
            ),
            operations=(
                Operation("copy", "row_tiles", {"x": x_bytes}, {"x_tile": passes * x_tile_bytes}, us["copy"]),
                Operation("stream", "k_steps", {"w": w_bytes}, {}, us["stream"]),
                Operation("multiply", "k_steps", {"w": w_bytes}, accumulators, us["multiply"]),
                Operation("compute", "row_tiles", accumulators, {}, us["epilogue"]),
                Operation("store", "row_tiles", accumulators, {"y": output_bytes}, us["store"]),
            ),
        )


@dataclass(frozen=True, kw_only=True)
class _Tile:
    """The outputs that are summed in registers together."""

    rows: int
    columns: Column
    vectors: Column  # of w, in one step
    step_depth: Column  # the values of K in one step
    overhead_cycles: Column  # besides its steps
    run_bytes: Column  # of each stream of w


def _tile(stage: Stage, knobs: Knobs, blocks: Blocking, w_item_bytes: int) -> _Tile:
    """As `STREAMS` in gemv_dot.h and `PANELS` in gemv_outer.h choose it."""
    layout = _required_layout(stage)
    lanes = lanes_of(knobs["isa"])
    rows = min(blocks.m, MAX_ROWS)
    k = float(blocks.k)
    if layout is Layout.N_BY_K:
        streams = min(MAX_STREAMS, DOT_ACCUMULATORS // rows)
        sum_cycles = gemm_plan.HORIZONTAL_SUM_CYCLES + gemm_plan.TAIL_TERM_CYCLES * (blocks.k % lanes)
        return _Tile(
            rows=rows,
            columns=streams,
            vectors=streams,
            step_depth=lanes,
            overhead_cycles=rows * streams * sum_cycles,
            run_bytes=w_item_bytes * k * ceil_div(blocks.nc, streams),
        )
    nv = knobs["nv"]
    vectors = nv * np.clip(OUTER_ACCUMULATORS // (rows * nv), 1, MAX_STREAMS)
    if layout is Layout.PANELS:
        overhead_cycles = MICRO_KERNEL_CYCLES
        run_bytes = w_item_bytes * k * nv * lanes
    else:  # the accumulators are loaded and stored for each block of K
        overhead_cycles = blocks.k_blocks * rows * vectors
        run_bytes = w_item_bytes * blocks.nc
    return _Tile(
        rows=rows,
        columns=vectors * lanes,
        vectors=vectors,
        step_depth=1,
        overhead_cycles=overhead_cycles,
        run_bytes=run_bytes,
    )


@lru_cache(maxsize=1024)
def _layout(stage: Stage) -> Layout | None:
    """None if w would have to be computed or gathered at each call."""
    operands = PanelOperands.of(stage, swap=0)
    if operands.frozen_tensors:
        return Layout.PANELS
    w = operands.b
    if w.in_memory is not w.values[0] or len(w.across) > 1 or len(w.along) > 1:
        return None
    return Layout.K_BY_N if operands.b_transposed else Layout.N_BY_K


def _required_layout(stage: Stage) -> Layout:
    if layout := _layout(stage):
        return layout
    raise TaskError("the gemv family needs a w that is frozen, or that lies in memory as a matrix")


def _blocking(stage: Stage, knobs: Knobs) -> Blocking:
    gemm = gemm_of(stage)
    m, n, k = gemm.mnk
    packed = _required_layout(stage) is Layout.PANELS
    nr = knobs["nv"] * lanes_of(knobs["isa"])
    thread_columns = largest_share(n, nr, knobs["column_threads"])
    nc = balanced(thread_columns, MAX_BLOCK_COLUMNS, nr)
    kc = PACKING_DEPTH if packed else IN_PLACE_DEPTH

    # The regions that `compute` in gemv.c cuts a thread's scratch into.
    copies = MAX_ROWS * copy_stride(k)
    block = MAX_ROWS * copy_stride(nc)
    return Blocking(
        m=m,
        n=n,
        k=k,
        batches=gemm.batches,
        thread_batches=ceil_div(gemm.batches, knobs["batch_threads"]),
        thread_rows=m,
        thread_columns=thread_columns,
        mc=MAX_ROWS,
        nc=nc,
        kc=kc,
        span=k,
        scratch_values=copies + block + (packing_values(stage, kc, nc, nr) if packed else 0),
        packed_values=gemm.batches * round_up(n, nr) * k if packed else 0,
    )
