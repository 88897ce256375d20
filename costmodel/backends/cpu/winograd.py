"""The `winograd` family: 3x3 convolutions of stride 1 with a quarter to a half of the multiplications."""

import itertools
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from collectors.device import Device
from collectors.program import Program
from costmodel.backends.cpu import blocking, costs
from costmodel.backends.cpu.blocking import Blocking, balanced, copy_stride, row_threads, share, useful_sizes
from costmodel.backends.cpu.outer import PACK_CYCLES, TILE_CYCLES, TILES, Roles
from costmodel.backends.cpu.sources import ISAS, isa_column
from costmodel.kernels.codegen.accessors import epilogue_functions, operand_functions
from costmodel.kernels.codegen.frame import Frame
from costmodel.kernels.family import gemm_of
from costmodel.kernels.lowering.contraction import Access
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Loop, Operation, Plan, Storage, ceil_div, overlapped, round_up
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.tasks.affine import Affine, Index, plain, volume
from costmodel.tasks.formula import substituted, walk

OUTPUT_TILES = (2, 4)
TILE_BLOCKS = (12, 24, 48, 96)
FEWEST_CHANNELS = 16  # with fewer, the transforms cost more than they save, and round worse than the plain sum
POINT_CYCLES = 3.5  # to transform one vector of one point


@dataclass(frozen=True)
class Pixels:
    """The image under a convolution's windows, with its padding."""

    access: Access
    images: int
    rows: int  # of the output
    columns: int
    channels: int

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(stage: Stage) -> "Pixels | None":
        product = stage.contraction
        if (
            not product
            or len(product.x.own) < 2
            or len(product.x.summed) != 3
            or len(product.epilogue_access.along) > 1
        ):
            return None
        (*images, p, q), (r, s, c) = product.x.own, product.x.summed
        affines = [affine for part in walk(product.x.value) for affine in part.affines]
        slides = all(affine.factor(at) == affine.factor(tap) for affine in affines for at, tap in ((p, r), (q, s)))
        if (r.extent, s.extent) != (3, 3) or c.extent < FEWEST_CHANNELS or not slides:
            return None
        down, across = Index("down", p.extent + 2), Index("across", q.extent + 2)
        pixel = substituted(product.x.value, {p: plain(down), q: plain(across), r: Affine(), s: Affine()})
        access = Access.of([pixel], product.x.batch, (*images, down, across), (c,))
        return Pixels(access, volume(images), p.extent, q.extent, c.extent)


class Winograd:
    name, version, kind = "winograd", 1, "cpu"
    knobs = ("isa", "tile", "mr", "nv", "mc", "threads", "batch_threads", "column_threads")
    compiled = knobs[:4]

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        if not (pixels := Pixels.of(stage)):
            return []
        product, isa, schedules = gemm_of(stage), device.isas[0], []
        for tile, (mr, nv) in itertools.product(OUTPUT_TILES, TILES[ISAS[isa].registers][:2]):
            tiles = pixels.images * ceil_div(pixels.rows, tile) * ceil_div(pixels.columns, tile)
            panels = ceil_div(product.mnk[1], nv * ISAS[isa].lanes)
            schedules += [
                Schedule.of(self.name, isa=isa, tile=tile, mr=mr, nv=nv, mc=mc, **grid)
                for grid in blocking.thread_grids(device, product.batches, ceil_div(tiles, mr), panels)
                for mc in useful_sizes(TILE_BLOCKS, ceil_div(tiles, row_threads(grid)))
            ]
        return schedules

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        product, pixels, roles, frame = (
            gemm_of(stage),
            _pixels(stage),
            Roles.of(stage, 0),
            Frame(stage, "c", schedule.fixed),
        )
        generated = operand_functions(frame, "a", pixels.access) + operand_functions(frame, "b", roles.b)
        generated += epilogue_functions(frame, product.epilogue_access)
        knobs = {
            **{knob: schedule[knob] for knob in ("tile", "mr", "nv")},
            "image_rows": frame.size(pixels.rows),
            "image_columns": frame.size(pixels.columns),
            "b_transposed": int(roles.b_transposed),
            "finish_in_registers": 0,
        }
        files, blocks = ("product.h", "panels.h", "winograd.c"), self._blocking(stage, schedule)
        return blocking.program(frame, generated, files, knobs, schedule, blocks, product.w.tensors)

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        product, pixels, blocks = gemm_of(stage), _pixels(stage), self._blocking(stage, knobs)
        lanes, mr, nv, tile = isa_column(knobs["isa"], "lanes"), knobs["mr"], knobs["nv"], knobs["tile"]
        k, points, row_blocks = float(pixels.channels), (tile + 2) ** 2, ceil_div(blocks.rows, blocks.mc)
        tiles, columns = round_up(blocks.rows, mr // 2) * 1.0 * blocks.batches, round_up(blocks.columns, lanes) * 1.0
        panels, frozen = ceil_div(blocks.columns, nv * lanes), all(stage.tensor(t).frozen for t in product.w.tensors)
        spread, plane_bytes = 4 * tiles * points * k, 4 * np.minimum(blocks.mc, blocks.rows) * points * k
        weights, sums = 4.0 * blocks.batches * points * k * columns, 4 * tiles * points * columns
        stored, transformed = (
            4 * tiles * tile**2 * columns,
            (not frozen) * 4.0 * blocks.packed_values / knobs["threads"],
        )
        missed = costs.spilled(plane_bytes, device.l2_bytes)
        pixel_cycles = POINT_CYCLES / lanes + costs.copied_share(pixels.access, 1) * costs.value_cycles(
            pixels.access, lanes
        )
        cycles = {
            "pack": transformed * (1.5 / costs.FAR_BYTES_PER_CYCLE + 9 / points * (PACK_CYCLES + 0.4) / 4),
            "copy": spread / 4 * (pixel_cycles + costs.RUN_CYCLES / k) + spread * missed / costs.FAR_BYTES_PER_CYCLE,
            "stream": (weights * row_blocks + spread * panels * missed) / costs.FAR_BYTES_PER_CYCLE,
            "multiply": tiles / mr * points * k * panels * costs.step_cycles(mr * nv, mr + nv, knobs, device),
            "accumulate": tiles / mr * points * panels * TILE_CYCLES + sums / 4 * POINT_CYCLES / lanes,
            "store": stored * (costs.streams(product) / costs.FAR_BYTES_PER_CYCLE / 2),
            "finish": stored / 4 * costs.value_cycles(product.epilogue_access, lanes),
        }
        us = {name: count / device.clock_mhz for name, count in cycles.items()}
        serial_us = sum(us[name] for name in ("pack", "copy", "accumulate", "store", "finish"))
        return Plan(
            knobs=knobs,
            time_us=overlapped(us["multiply"], us["stream"]) + serial_us + costs.start_us(knobs) * (2 - frozen),
            facts=costs.shared_facts(product, knobs, blocks, device) | {"packed": 1 + frozen},
            loops=(
                *blocks.thread_loops(knobs),
                Loop(
                    "row_blocks", "parallel_columns", row_blocks, blocks.mc, product.mnk[0] / blocks.sizes[0] / tile**2
                ),
                Loop("column_tiles", "row_blocks", panels, nv * lanes, blocks.columns / (panels * nv * lanes)),
                Loop("k_blocks", "column_tiles", points, k),
                Loop("row_tiles", "k_blocks", blocks.mc / mr, mr, blocks.rows * blocks.batches / tiles),
                Loop("k_steps", "row_tiles", k, 1),
            ),
            storage=(
                Storage("x", spread / points * tile**2, device.l2_bytes),
                Storage("w", weights, device.l2_bytes, row_blocks),
                Storage("x_tile", plane_bytes, device.l2_bytes, panels),
                Storage("w_tile", 4 * k * nv * lanes, device.l2_bytes, blocks.mc / mr),
                Storage("sums", 4 * lanes * mr * nv, 4 * lanes * isa_column(knobs["isa"], "registers"), k),
                Storage("partials", 4 * points * blocks.mc * nv * lanes, device.l2_bytes),
                Storage("y", stored, device.l2_bytes),
            ),
            operations=(
                Operation("pack", None, {"w": transformed * 9 / points}, {"w": transformed}, us["pack"]),
                Operation("copy", "row_blocks", {"x": spread}, {"x_tile": spread}, us["copy"]),
                Operation(
                    "stream", "k_blocks", {"w": weights * row_blocks}, {"w_tile": weights * row_blocks}, us["stream"]
                ),
                Operation(
                    "multiply",
                    "k_steps",
                    {"x_tile": spread * panels, "w_tile": weights * tiles / mr},
                    {"sums": sums},
                    us["multiply"],
                ),
                Operation("reduce", "column_tiles", {"sums": sums}, {"partials": sums}, us["accumulate"]),
                Operation("compute", "column_tiles", {"partials": stored}, {}, us["finish"]),
                Operation("store", "column_tiles", {"partials": stored}, {"y": stored}, us["store"]),
            ),
        )

    def _blocking(self, stage: Stage, knobs: Knobs) -> Blocking:
        product, pixels, tile = gemm_of(stage), _pixels(stage), knobs["tile"]
        n, k, nr, points = (
            product.mnk[1],
            pixels.channels,
            knobs["nv"] * isa_column(knobs["isa"], "lanes"),
            (tile + 2) ** 2,
        )
        tiles = pixels.images * ceil_div(pixels.rows, tile) * ceil_div(pixels.columns, tile)
        rows = share(tiles, 1, row_threads(knobs))
        mc, line = balanced(rows, knobs["mc"], knobs["mr"]), round_up(k, 16)
        computing = points * (copy_stride(k) + mc * (line + nr) + 48) + line
        return Blocking(
            sizes=(tiles, n, k, product.batches), batches=ceil_div(product.batches, knobs["batch_threads"]),
            rows=rows, columns=share(n, nr, knobs["column_threads"]), mc=mc, nc=nr, kc=k, span=k,
            scratch_values=np.maximum(computing, 16 * copy_stride(9 * k + nr) + 9 * k * nr),
            packed_values=product.batches * round_up(n, nr) * points * k,
        )  # fmt: skip


def _pixels(stage: Stage) -> Pixels:
    pixels = Pixels.of(stage)
    assert pixels
    return pixels
