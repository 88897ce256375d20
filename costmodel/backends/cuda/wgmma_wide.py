"""The `wgmma_wide` family: `wgmma` with more tiles, stream-K, swapped operands and consumers that take turns.

It is launched as a programmatic dependent launch, so it sets up and prefetches while the kernel before it still runs.
"""

import itertools
import struct
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from collectors.device import Device
from collectors.program import Launch, Program, Scratch, Value
from costmodel.backends.cuda import costs, gemm, hopper
from costmodel.backends.cuda.costs import WARP_THREADS, WARPGROUP_THREADS
from costmodel.backends.cuda.gemm_plan import FRAGMENT_STORE_EFFICIENCY, TMA_STORE_EFFICIENCY, ThreadBlock, plan_gemm
from costmodel.backends.cuda.grid import BAND, MAX_BLOCKS, MAX_SPLIT_BLOCKS, MIN_STEPS_PER_SPLIT, SPLITS, Grid
from costmodel.kernels.family import device_code, gemm_of
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, Plan
from costmodel.kernels.schedule import Knobs, Schedule

MAX_ACCUMULATORS = {1: 128, 2: 192, 3: 96}  # of a thread, by the number of consumers
MAX_ACCUMULATORS_AS_LAUNCHED = 128  # for more, a consumer takes registers from the producer
MAX_ACCUMULATORS_SHARING_AN_SM = 64
OTHER_REGISTERS = 40  # of a consumer thread, beside its accumulators
RING_BYTES = 4096  # in which each consumer warp stages its output
FLAG_BYTES = 32  # the consumers' turn barriers, and split-K's count of arrivals
MIN_STAGES = 3
MAX_STAGES = 8
MAX_SWAPPED_ROWS = 64
MAX_STREAM_K_STEPS = 1 << 15  # the kernel multiplies them by the square of the SMs, in 32 bits
MAX_SPLITS_OF_MANY_TILES = 4
PARTIAL_TILES_PER_BLOCK = 2  # a block's share of stream-K touches two tiles at most
BANDS = (BAND, 2, 32)
PREFETCH_SLABS = 16  # of its first tile's weights, which a block brings into L2 before it may read them
OVERLAPPED_US = 1.0  # of the launch, which passes while the kernel before still runs


def _tile(bm: int, bn: int, consumers: int, **others: int) -> dict[str, int]:
    usual = {"bk": hopper.SLAB, "turns": 0, "swap": 0, "cluster": 1, "cluster_n": 1}
    return {"bm": bm, "bn": bn, "consumers": consumers, **usual, **others}


# Widths in steps of 16, so that some tile fills the SMs evenly.
WIDE_TILES = [
    _tile(bm, bn, consumers, turns=turns, cluster=cluster_m, cluster_n=cluster_n)
    for (bm, consumers, turns), bn, (cluster_m, cluster_n) in itertools.product(
        ((64, 1, 0), (128, 2, 0), (192, 3, 0), (256, 2, 0), (64, 2, 1), (128, 2, 1)),
        range(48, 257, 16),
        ((1, 1), (2, 1), (1, 2)),
    )
]
# A small GEMM waits for memory, so it wants many narrow tiles that are deep in K.
NARROW_TILES = [
    _tile(hopper.WGMMA_ROWS * consumers, bn, consumers, bk=bk)
    for consumers, bn, bk in itertools.product((1, 2), (16, 32, 48, 64, 96), (64, 128))
]
# With few rows, the weights take the instruction's fixed side.
SWAPPED_TILES = [
    _tile(bm, hopper.WGMMA_ROWS * consumers, consumers, bk=bk, swap=1)
    for bm, consumers, bk in itertools.product((8, 16, 32, 64), (1, 2), (64, 128))
]
TILES = [*WIDE_TILES, *(tile for tile in NARROW_TILES if tile not in WIDE_TILES), *SWAPPED_TILES]


class WgmmaWide:
    name = "wgmma_wide"
    version = 0
    kind = "cuda"
    compiled = (*TILES[0], "stages")
    knobs = (*compiled, "splits", "band")

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        if not hopper.can_feed(stage, device) or hopper.is_kn(stage):
            return []
        schedules = []
        for tile in TILES:
            if _suits(stage, tile):
                walks = list(_walks(Grid.of(gemm_of(stage), tile), tile))
                for stages in _pipeline_depths(stage, tile, device):
                    schedules += [Schedule.of(self.name, **tile, stages=stages, **walk) for walk in walks]
        return schedules

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        cluster_blocks = schedule["cluster"] * schedule["cluster_n"]
        macros = {knob: schedule[knob] for knob in self.compiled} | {
            "cluster": cluster_blocks,
            "cluster_m": schedule["cluster"],
            "tma_store": int(_stores_by_tma(stage, schedule)),
            "reallocate": int(_reallocates(schedule)),
        }
        columns = schedule["bm"] if schedule["swap"] else schedule["bn"]
        kernel = hopper.instruction(columns, stage.dtype, False) + device_code("cuda/wgmma_wide.cu")
        # A thread's neighbouring accumulators lie along M when the operands are swapped.
        epilogue_width = 1 if schedule["swap"] else gemm.FRAGMENT_WIDTH
        source, arguments = gemm.assemble(stage, schedule, device, macros, kernel, max_epilogue_width=epilogue_width)
        output, _split_k_partials, *others = arguments
        # No block waits for another cluster, so the result does not depend on their all running at once.
        work_items = Grid.of(gemm_of(stage), schedule).tiles * schedule["splits"]
        blocks = min(work_items, device.units // cluster_blocks * cluster_blocks)
        walk = Value(struct.pack("2i", schedule["band"], PREFETCH_SLABS))
        launch = Launch(
            (*hopper.tensor_maps(stage, schedule), walk, output, _stream_k_partials(schedule, blocks), *others),
            grid=(blocks,),
            block=(int(_threads(schedule)),),
            shared_bytes=int(_shared_bytes(stage, schedule)),
            dependent=True,
        )
        return Program.of(source, launch)

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        bm = knobs["bm"]
        bn = knobs["bn"]
        swap = knobs["swap"]
        store_efficiency = np.where(_stores_by_tma(stage, knobs), TMA_STORE_EFFICIENCY, FRAGMENT_STORE_EFFICIENCY)
        # With turns, only the store of a block's last tile is waited for.
        tiles_per_store = np.where(knobs["turns"], np.ceil(Grid.of(gemm_of(stage), knobs).tiles / device.units), 1)
        block = ThreadBlock(
            threads=_threads(knobs),
            shared_bytes=_shared_bytes(stage, knobs),
            registers=np.minimum(OTHER_REGISTERS + _accumulators(knobs), costs.REGISTERS_PER_SM // _threads(knobs)),
            warp_m=np.where(swap, bm, bm // _team(knobs)),
            warp_n=np.where(swap, bn // _team(knobs), bn),
            instruction_k=gemm.INSTRUCTION_K,
            stages=knobs["stages"],
            flops_per_cycle=costs.tensor_flops(device),
            shared_read_bytes=hopper.shared_read_bytes(np.where(swap, bn, bm), np.where(swap, bm, bn), knobs["bk"]),
            store_efficiency=store_efficiency * tiles_per_store,
            persistent=True,
            stream_k=True,
        )
        plan = plan_gemm(stage, knobs, block, device)
        return replace(plan, time_us=plan.time_us - OVERLAPPED_US)


def _suits(stage: Stage, tile: Knobs) -> bool:
    contraction = gemm_of(stage)
    m, _, _ = contraction.mnk
    if tile["swap"] and m > MAX_SWAPPED_ROWS:
        return False
    if contraction.x.image and tile["cluster_n"] > 1:  # the im2col load has no multicast
        return False
    return _accumulators(tile) <= MAX_ACCUMULATORS[tile["consumers"]]


def _pipeline_depths(stage: Stage, tile: Knobs, device: Device) -> list[int]:
    """As many stages as fit in an SM; and for a small tile as fit in half, so that the next launch fits beside it."""
    shared_bytes = [device.near_bytes]
    is_simple = tile["cluster"] == tile["cluster_n"] == 1 and tile["consumers"] < 3 and not tile["turns"]
    if is_simple and _accumulators(tile) <= MAX_ACCUMULATORS_SHARING_AN_SM:
        shared_bytes.append(device.near_bytes // 2)
    overhead_bytes = costs.RESERVED_SHARED_BYTES + _shared_bytes(stage, {**tile, "stages": 0})
    depths = {min(MAX_STAGES, int((size - overhead_bytes) // _stage_bytes(tile))) for size in shared_bytes}
    return sorted((depth for depth in depths if depth >= MIN_STAGES), reverse=True)


def _walks(grid: Grid, tile: Knobs) -> Iterator[dict[str, int]]:
    """The run-time knobs: how K is split, and the order of the tiles, which matters only over several waves."""
    if grid.tiles > MAX_BLOCKS // max(BANDS):
        return
    many_tiles = grid.tiles > MAX_SPLIT_BLOCKS
    for band in BANDS if many_tiles and grid.tiles_m > BAND else [BAND]:
        yield {"splits": 1, "band": band}
    if tile["turns"] or grid.k_steps > MAX_STREAM_K_STEPS:
        return
    max_splits = grid.k_steps // MIN_STEPS_PER_SPLIT
    if many_tiles:
        max_splits = min(max_splits, MAX_SPLITS_OF_MANY_TILES)
    yield from ({"splits": splits, "band": BAND} for splits in SPLITS if 1 < splits <= max_splits)


def _stream_k_partials(schedule: Schedule, blocks: int) -> Scratch:
    tiles = PARTIAL_TILES_PER_BLOCK * blocks if schedule["splits"] > 1 else 0
    return Scratch("partials", tiles * schedule["bm"] * schedule["bn"] * gemm.ACCUMULATOR_BYTES, zeroed=False)


def _team(knobs: Knobs) -> Column:
    """The consumers that share a tile. Two that take turns have a tile each."""
    return knobs["consumers"] // (1 + knobs["turns"])


def _accumulators(knobs: Knobs) -> Column:
    return knobs["bm"] * knobs["bn"] // (WARPGROUP_THREADS * _team(knobs))


def _reallocates(knobs: Knobs) -> Column:
    return _accumulators(knobs) > MAX_ACCUMULATORS_AS_LAUNCHED


def _threads(knobs: Knobs) -> Column:
    producer = np.where(_reallocates(knobs), WARPGROUP_THREADS, WARP_THREADS)  # only a warpgroup can give up registers
    return WARPGROUP_THREADS * knobs["consumers"] + producer


def _stores_by_tma(stage: Stage, knobs: Knobs) -> Column:
    return (knobs["swap"] == 0) & gemm.has_plain_output(stage)


def _stage_bytes(knobs: Knobs) -> Column:
    """With its two barriers."""
    return (knobs["bm"] + knobs["bn"]) * knobs["bk"] * gemm.OPERAND_BYTES + 2 * hopper.BARRIER_BYTES


def _shared_bytes(stage: Stage, knobs: Knobs) -> Column:
    consumer_warps = knobs["consumers"] * WARPGROUP_THREADS // WARP_THREADS
    ring_bytes = np.where(_stores_by_tma(stage, knobs), consumer_warps * RING_BYTES, 0)
    return knobs["stages"] * _stage_bytes(knobs) + ring_bytes + hopper.TILE_ALIGNMENT_BYTES + FLAG_BYTES
