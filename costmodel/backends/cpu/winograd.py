"""The `winograd` family: 3x3 convolutions of stride 1 with a quarter to a half of the multiplications.

A first step transforms the filters and packs them into panels. The second transforms blocks of `mc` tiles, each of
`tile` by `tile` outputs, and multiplies them by the panels: one GEMM for each point of a transformed tile.
"""

import itertools
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from collectors.device import Device
from collectors.program import Program
from costmodel.backends.cpu import costs, gemm_plan
from costmodel.backends.cpu.blocking import Blocking, balanced, copy_stride, useful_sizes
from costmodel.backends.cpu.gemm import accessors, gemm_program
from costmodel.backends.cpu.gemm_plan import copied_share, step_cycles, value_cycles
from costmodel.backends.cpu.isas import COMPUTE_BYTES, COMPUTE_DTYPE, ISAS, LINE_VALUES, lanes_of
from costmodel.backends.cpu.panels import (
    MICRO_KERNEL_CYCLES,
    REGISTER_TILES,
    TRANSPOSE_CYCLES,
    PanelOperands,
    computed_rows,
    copies_values,
)
from costmodel.backends.cpu.threads import largest_share, row_threads, thread_grids
from costmodel.kernels.family import gemm_of
from costmodel.kernels.lowering.contraction import Access
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, Loop, Operation, Plan, Storage, ceil_div, overlapped, round_up
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.tasks.affine import Affine, Index, plain, volume
from costmodel.tasks.formula import substituted, walk

FILTER_SIDE = 3
TAPS = FILTER_SIDE**2
HALO = FILTER_SIDE - 1  # how many more pixels than outputs a side has
OUTPUT_TILES = (2, 4)
TILE_BLOCKS = (12, 24, 48, 96)
REGISTER_TILES_OFFERED = 2  # the first of those that `outer` has
MIN_CHANNELS = 16  # with fewer, the transforms cost more than they save, and round worse than the plain sum

POINT_CYCLES = 3.5  # to transform one vector of one point
FILTER_TAP_CYCLES = TRANSPOSE_CYCLES + 0.4  # to transpose one value of a filter, and to transform it
FILTER_TRAFFIC = 1.5  # the bytes that move for each byte of the transformed filters
STORE_SPEEDUP = 2  # of the output's streams over MEMORY_BYTES_PER_CYCLE, since they are prefetched


@dataclass(frozen=True, kw_only=True)
class PaddedImage:
    """The pixels under a convolution's windows, padding included."""

    access: Access  # gives a pixel's channels
    images: int
    output_rows: int
    output_columns: int
    channels: int

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(stage: Stage) -> "PaddedImage | None":
        """None unless the stage is a convolution that this family can run."""
        gemm = stage.contraction
        if not gemm or len(gemm.x.own) < 2 or len(gemm.x.summed) != 3 or len(gemm.epilogue_access.along) > 1:
            return None
        *images, row, column = gemm.x.own
        tap_row, tap_column, channel = gemm.x.summed
        if tap_row.extent != FILTER_SIDE or tap_column.extent != FILTER_SIDE or channel.extent < MIN_CHANNELS:
            return None
        # With a stride and a dilation of 1, the next tap lies where the next output's same tap does.
        for part in walk(gemm.x.value):
            for affine in part.affines:
                if affine.factor(row) != affine.factor(tap_row) or affine.factor(column) != affine.factor(tap_column):
                    return None

        down = Index("down", row.extent + HALO)
        across = Index("across", column.extent + HALO)
        pixel = substituted(
            gemm.x.value, {row: plain(down), column: plain(across), tap_row: Affine(), tap_column: Affine()}
        )
        return PaddedImage(
            access=Access.of([pixel], gemm.x.batch, (*images, down, across), (channel,)),
            images=volume(images),
            output_rows=row.extent,
            output_columns=column.extent,
            channels=channel.extent,
        )

    def tiles(self, side: Column) -> Column:
        """How many tiles of this side cover the outputs."""
        return self.images * ceil_div(self.output_rows, side) * ceil_div(self.output_columns, side)


class Winograd:
    name = "winograd"
    version = 1
    kind = "cpu"
    compiled = ("isa", "tile", "mr", "nv")
    knobs = (*compiled, "mc", "threads", "batch_threads", "column_threads")

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        image = PaddedImage.of(stage)
        # Transformed filters in bfloat16 would round too coarsely, and in float32 take up to eight times the memory.
        if not image or stage.dtype != COMPUTE_DTYPE:
            return []
        gemm = gemm_of(stage)
        isa = device.isas[0]
        register_tiles = REGISTER_TILES[ISAS[isa].registers][:REGISTER_TILES_OFFERED]
        schedules = []
        for tile, (mr, nv) in itertools.product(OUTPUT_TILES, register_tiles):
            tiles = image.tiles(tile)
            panels = ceil_div(gemm.mnk[1], nv * ISAS[isa].lanes)
            for grid in thread_grids(device, gemm.batches, ceil_div(tiles, mr), panels):
                for mc in useful_sizes(TILE_BLOCKS, ceil_div(tiles, row_threads(grid))):
                    schedules.append(Schedule.of(self.name, isa=isa, tile=tile, mr=mr, nv=nv, mc=mc, **grid))
        return schedules

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        image = _image(stage)
        operands = PanelOperands.of(stage, swap=0)
        code = accessors(stage, schedule, image.access, operands.b, (image.output_rows, image.output_columns))
        image_rows, image_columns = code.kernel_sizes
        knobs = {
            "tile": schedule["tile"],
            "mr": schedule["mr"],
            "nv": schedule["nv"],
            "image_rows": image_rows,
            "image_columns": image_columns,
            "finish_in_registers": 0,
            **operands.macros,
        }
        return gemm_program(
            code,
            schedule,
            _blocking(stage, schedule),
            files=("panels.h", "winograd.c"),
            knobs=knobs,
            packed_tensors=gemm_of(stage).w.tensors,
        )

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        gemm = gemm_of(stage)
        pixels = _image(stage).access
        blocks = _blocking(stage, knobs)
        frozen = all(stage.tensor(name).frozen for name in gemm.w.tensors)
        lanes = lanes_of(knobs["isa"])
        mr = knobs["mr"]
        nv = knobs["nv"]
        nr = nv * lanes
        k = float(blocks.k)
        points = _points(knobs)
        tile_outputs = knobs["tile"] ** 2

        # The work of the busiest thread, with its padding.
        tiles = computed_rows(blocks.thread_rows, mr) * blocks.thread_batches
        columns = 1.0 * round_up(blocks.thread_columns, lanes)
        strips = tiles / mr
        panels = ceil_div(blocks.thread_columns, nr)

        # What it keeps in L2: a block of transformed tiles.
        block_bytes = COMPUTE_BYTES * np.minimum(blocks.mc, blocks.thread_rows) * points * k
        block_misses = costs.miss_share(block_bytes, device.l2_bytes)

        # What it moves. Pixels, filters and accumulators are all counted as transformed.
        pixel_values = tiles * points * k
        pixel_bytes = COMPUTE_BYTES * pixel_values
        filter_bytes = COMPUTE_BYTES * blocks.thread_batches * k * points * columns
        streamed_bytes = filter_bytes * blocks.row_blocks
        packed_bytes = 0.0 if frozen else float(COMPUTE_BYTES) * blocks.packed_values / knobs["threads"]
        accumulated_values = tiles * points * columns
        outputs = tiles * tile_outputs * columns
        output_bytes = stage.item_bytes * outputs

        # How long each part would take alone, in cycles.
        transforming_a_byte = TAPS / points * FILTER_TAP_CYCLES / COMPUTE_BYTES
        gathering_a_value = copied_share(pixels, 1) * value_cycles(pixels, lanes)
        transforming_pixels = pixel_values * (POINT_CYCLES / lanes + gathering_a_value + gemm_plan.RUN_CYCLES / k)
        cycles = {
            "pack": packed_bytes * (FILTER_TRAFFIC / costs.MEMORY_BYTES_PER_CYCLE + transforming_a_byte),
            "copy": transforming_pixels + pixel_bytes * block_misses / costs.MEMORY_BYTES_PER_CYCLE,
            "stream": (streamed_bytes + pixel_bytes * panels * block_misses) / costs.MEMORY_BYTES_PER_CYCLE,
            "multiply": strips * points * k * panels * step_cycles(mr * nv, mr + nv, knobs, device),
            "accumulate": strips * points * panels * MICRO_KERNEL_CYCLES + accumulated_values * POINT_CYCLES / lanes,
            "store": output_bytes * (gemm_plan.output_streams(gemm) / costs.MEMORY_BYTES_PER_CYCLE / STORE_SPEEDUP),
            "epilogue": outputs * value_cycles(gemm.epilogue_access, lanes),
        }
        us = {part: count / device.clock_mhz for part, count in cycles.items()}
        serial_us = us["pack"] + us["copy"] + us["accumulate"] + us["store"] + us["epilogue"]
        calls = 1 if frozen else 2

        tile_fill = gemm.mnk[0] / blocks.m / tile_outputs
        strip_fill = blocks.thread_rows * blocks.thread_batches / tiles
        operand_reads = {"x_tile": pixel_bytes * panels, "w_tile": filter_bytes * tiles / mr}
        accumulated_bytes = COMPUTE_BYTES * accumulated_values
        accumulators = {"sums": accumulated_bytes}
        results = {"partials": COMPUTE_BYTES * outputs}
        return Plan(
            knobs=knobs,
            time_us=overlapped(us["multiply"], us["stream"]) + serial_us + costs.start_us(knobs) * calls,
            facts={**gemm_plan.gemm_facts(gemm, knobs, blocks, device), "packed": 2 if frozen else 1},
            loops=(
                *blocks.thread_loops(knobs),
                Loop("row_blocks", "parallel_columns", blocks.row_blocks, blocks.mc, fill=tile_fill),
                Loop("column_tiles", "row_blocks", panels, nr, fill=blocks.thread_columns / (panels * nr)),
                Loop("k_blocks", "column_tiles", points, k),
                Loop("row_tiles", "k_blocks", blocks.mc / mr, mr, fill=strip_fill),
                Loop("k_steps", "row_tiles", k, 1),
            ),
            storage=(
                Storage("x", stage.item_bytes * tiles * k * tile_outputs, device.l2_bytes),
                Storage("w", filter_bytes, device.l2_bytes, reuse=blocks.row_blocks),
                Storage("x_tile", block_bytes, device.l2_bytes, reuse=panels),
                Storage("w_tile", COMPUTE_BYTES * k * nr, device.l2_bytes, reuse=blocks.mc / mr),
                gemm_plan.accumulator_storage(knobs, mr * nv, reuse=k),
                Storage("partials", COMPUTE_BYTES * points * blocks.mc * nr, device.l2_bytes),
                Storage("y", output_bytes, device.l2_bytes),
            ),
            operations=(
                Operation("pack", None, {"w": packed_bytes * TAPS / points}, {"w": packed_bytes}, us["pack"]),
                Operation("copy", "row_blocks", {"x": pixel_bytes}, {"x_tile": pixel_bytes}, us["copy"]),
                Operation("stream", "k_blocks", {"w": streamed_bytes}, {"w_tile": streamed_bytes}, us["stream"]),
                Operation("multiply", "k_steps", operand_reads, accumulators, us["multiply"]),
                Operation("reduce", "column_tiles", accumulators, {"partials": accumulated_bytes}, us["accumulate"]),
                Operation("compute", "column_tiles", results, {}, us["epilogue"]),
                Operation("store", "column_tiles", results, {"y": output_bytes}, us["store"]),
            ),
        )


def _blocking(stage: Stage, knobs: Knobs) -> Blocking:
    """Here M counts tiles and K channels. A block has one panel's columns, and all of K."""
    gemm = gemm_of(stage)
    image = _image(stage)
    tiles = image.tiles(knobs["tile"])
    n = gemm.mnk[1]
    k = image.channels
    nr = knobs["nv"] * lanes_of(knobs["isa"])
    thread_rows = largest_share(tiles, 1, row_threads(knobs))
    mc = balanced(thread_rows, knobs["mc"], knobs["mr"])
    return Blocking(
        m=tiles,
        n=n,
        k=k,
        batches=gemm.batches,
        thread_batches=ceil_div(gemm.batches, knobs["batch_threads"]),
        thread_rows=thread_rows,
        thread_columns=largest_share(n, nr, knobs["column_threads"]),
        mc=mc,
        nc=nr,
        kc=k,
        span=k,
        scratch_values=np.maximum(_compute_scratch(_points(knobs), mc, nr, k), _prepare_scratch(nr, k)),
        packed_values=gemm.batches * round_up(n, nr) * _points(knobs) * k,
    )


def _compute_scratch(points: Column, mc: Column, nr: Column, k: int) -> Column:
    """The regions that `compute` in winograd.c cuts a thread's scratch into, in values."""
    pixel = round_up(k, LINE_VALUES)
    copies = points * copy_stride(k)
    zeros = pixel
    # Each point's plane is padded to an odd number of cache lines, and that of the accumulators to whole lines first.
    planes = points * (mc * pixel + LINE_VALUES)
    accumulators = points * (mc * nr + 2 * LINE_VALUES)
    return copies + zeros + planes + accumulators


def _prepare_scratch(nr: Column, k: int) -> Column:
    """The regions that `prepare` in winograd.c cuts a thread's scratch into, in values."""
    copies = copies_values(TAPS * k + nr)
    taps = TAPS * k * nr
    return copies + taps


def _points(knobs: Knobs) -> Column:
    """The values of a transformed tile."""
    return (knobs["tile"] + HALO) ** 2


def _image(stage: Stage) -> PaddedImage:
    image = PaddedImage.of(stage)
    assert image
    return image
