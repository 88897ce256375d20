"""The `wgmma_wide` family: `wgmma` with more tiles, stream-K, swapped operands and consumers that take turns."""

import itertools
import struct
from collections.abc import Iterator

import numpy as np

from collectors.device import Device
from collectors.program import Launch, Program, Scratch, Value
from costmodel.backends.cuda import costs, gemm, hopper
from costmodel.backends.cuda.gemm_plan import ThreadBlock, plan_gemm
from costmodel.backends.cuda.grid import BAND, MAX_BLOCKS, MAX_SPLIT_BLOCKS, SPLITS, Grid
from costmodel.kernels.family import device_code, gemm_of
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, Plan
from costmodel.kernels.schedule import Knobs, Schedule

MOST_SUMS = {1: 128, 2: 192, 3: 96}  # that a thread can hold, by the number of consumers
MOST_SUMS_AS_LAUNCHED = 128  # for more, it takes registers from the producer
RING_BYTES = 4096
MOST_STAGES = 8
MOST_SWAPPED_ROWS = 64
MOST_STREAMED_STEPS = 1 << 15  # the kernel multiplies them by the square of the SMs, in 32 bits
BANDS = (BAND, 2, 32)
TILE_KNOBS = ("bm", "bn", "bk", "consumers", "turns", "swap", "cluster", "cluster_n")
TILES = [
    *(
        dict(zip(TILE_KNOBS, (bm, bn, 64, consumers, turns, 0, *clusters), strict=True))
        for (bm, consumers, turns), bn, clusters in itertools.product(
            ((64, 1, 0), (128, 2, 0), (192, 3, 0), (256, 2, 0), (64, 2, 1), (128, 2, 1)),
            range(48, 257, 16),
            ((1, 1), (2, 1), (1, 2)),
        )
    ),
    *(
        dict(zip(TILE_KNOBS, (64 * consumers, bn, bk, consumers, 0, 0, 1, 1), strict=True))
        for consumers, bn, bk in itertools.product((1, 2), (16, 32, 48, 64, 96), (64, 128))
        if bk == 128 or bn < 48
    ),
    *(
        dict(zip(TILE_KNOBS, (bm, 64 * consumers, bk, consumers, 0, 1, 1, 1), strict=True))
        for bm, consumers, bk in itertools.product((8, 16, 32, 64), (1, 2), (64, 128))
    ),
]


class WgmmaWide:
    name, version, kind = "wgmma_wide", 0, "cuda"
    knobs = (*TILE_KNOBS, "stages", "splits", "band")
    compiled = knobs[:-2]

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        if not hopper.can_feed(stage, device) or hopper.is_kn(stage):
            return []
        product, schedules = gemm_of(stage), list[Schedule]()
        for tile, resident in itertools.product(TILES, (1, 2)):
            room = (device.near_bytes // resident - 1024) - _shared_bytes(stage, {**tile, "stages": 0})
            stages = min(MOST_STAGES, int(room // _stage_bytes(tile)))
            if (
                stages >= 3
                and _sums(tile) <= (MOST_SUMS[tile["consumers"]] if resident == 1 else 64)
                and (resident == 1 or tile["cluster"] * tile["cluster_n"] == 1)
                and (resident == 1 or (tile["consumers"] < 3 and not tile["turns"]))
                and not (tile["swap"] and product.mnk[0] > MOST_SWAPPED_ROWS)
                and not (product.x.image and tile["cluster_n"] > 1)
            ):
                walks = _walks(Grid.of(product, tile), tile)
                schedules += [Schedule.of(self.name, **tile, stages=stages, **walk) for walk in walks]
        schedules = list(dict.fromkeys(schedules))
        return schedules

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        cluster, swap = schedule["cluster"] * schedule["cluster_n"], schedule["swap"]
        knobs = {knob: schedule[knob] for knob in self.compiled} | {
            "cluster": cluster,
            "cluster_m": schedule["cluster"],
            "tma_store": int(_stores_by_tma(stage, schedule)),
            "reallocate": int(_reallocates(schedule)),
        }
        kernel = hopper.instruction(schedule["bm" if swap else "bn"], stage.dtype, False)
        source, (output, _, *arguments) = gemm.assemble(
            stage, schedule, device, knobs, kernel + device_code("cuda/wgmma_wide.cu"), max_epilogue_width=2 - swap
        )
        # No block waits for another cluster, so the result does not depend on their all running at once.
        blocks = min(Grid.of(gemm_of(stage), schedule).tiles * schedule["splits"], device.units // cluster * cluster)
        partials = Scratch(
            "partials", (schedule["splits"] > 1) * 2 * blocks * 4 * schedule["bm"] * schedule["bn"], zeroed=False
        )
        band = Value(struct.pack("2i", schedule["band"], schedule.get("prefetch", 16)))
        launch = Launch(
            (*hopper.tensor_maps(stage, schedule), band, output, partials, *arguments),
            grid=(blocks,),
            block=(int(_threads(schedule)),),
            shared_bytes=int(_shared_bytes(stage, schedule)),
            dependent=True,
        )
        return Program.of(source, launch)

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        bm, bn, swap, team = knobs["bm"], knobs["bn"], knobs["swap"], _team(knobs)
        rows, columns = bm + swap * (bn - bm), bn + swap * (bm - bn)
        # With turns, only the last tile's store is waited for.
        hidden = np.where(knobs["turns"], np.ceil(Grid.of(gemm_of(stage), knobs).tiles / device.units), 1)
        block = ThreadBlock(
            threads=_threads(knobs),
            shared_bytes=_shared_bytes(stage, knobs),
            registers=np.minimum(40 + _sums(knobs), costs.REGISTERS_PER_SM // _threads(knobs)),
            warp_m=np.where(swap, bm, bm // team),
            warp_n=np.where(swap, bn // team, bn),
            instruction_k=16,
            stages=knobs["stages"],
            flops_per_cycle=costs.tensor_flops(device),
            shared_read_bytes=rows // 64 * (64 + columns) * knobs["bk"] * 2,
            store_efficiency=(0.5 + 1.5 * _stores_by_tma(stage, knobs)) * hidden,
            persistent=True,
            stream_k=True,
        )
        return plan_gemm(stage, knobs, block, device)


def _walks(grid: Grid, tile: Knobs) -> Iterator[dict[str, int]]:
    """The order of tiles matters only where they take several waves."""
    most_splits = 1 if tile["turns"] or grid.k_steps > MOST_STREAMED_STEPS else max(1, grid.k_steps // 2)
    many = grid.tiles > MAX_SPLIT_BLOCKS
    for splits in SPLITS[: 3 if many else None] if grid.tiles <= MAX_BLOCKS // max(BANDS) else ():
        bands = BANDS if many and splits == 1 and grid.tiles_m > BAND else BANDS[:1]
        yield from ({"splits": splits, "band": band} for band in bands if splits <= most_splits)


def _team(knobs: Knobs) -> Column:
    return knobs["consumers"] // (1 + knobs["turns"])


def _sums(knobs: Knobs) -> Column:
    return knobs["bm"] * knobs["bn"] // (128 * _team(knobs))


def _reallocates(knobs: Knobs) -> Column:
    return _sums(knobs) > MOST_SUMS_AS_LAUNCHED


def _threads(knobs: Knobs) -> Column:
    """Only a whole warpgroup can give up registers."""
    return 128 * knobs["consumers"] + 32 + 96 * _reallocates(knobs)


def _stores_by_tma(stage: Stage, knobs: Knobs) -> Column:
    return (1 - knobs["swap"]) * gemm.has_plain_output(stage)


def _stage_bytes(knobs: Knobs) -> Column:
    """With its two barriers."""
    return (knobs["bm"] + knobs["bn"]) * knobs["bk"] * 2 + 16


def _shared_bytes(stage: Stage, knobs: Knobs) -> Column:
    """The pipeline, each warp's ring, room to align them, and the last barriers."""
    rings = _stores_by_tma(stage, knobs) * 4 * knobs["consumers"] * RING_BYTES
    return knobs["stages"] * _stage_bytes(knobs) + rings + 1024 + 32
