"""The plan of a tiled CUDA GEMM, which all of its families share.

A family describes its thread block. From that follow how the blocks fall on the SMs, the bytes that they move, and
the time that each part of the GPU would take alone. The estimate is a launch, then the parts of the main loop
overlapped, then split-K's reduction and the epilogue.
"""

from dataclasses import dataclass

import numpy as np

from collectors.device import Device
from costmodel.backends.cuda import costs
from costmodel.backends.cuda.gemm import ACCUMULATOR_BYTES, contiguous_values
from costmodel.backends.cuda.grid import BAND, Grid
from costmodel.backends.shapes import alignment
from costmodel.kernels.family import gemm_of
from costmodel.kernels.lowering.contraction import ACCUMULATOR
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, Loop, Operation, Plan, Storage, ceil_div, overlapped, round_up
from costmodel.kernels.schedule import Knobs
from costmodel.kernels.work import instructions

STORE_BYTES_PER_CYCLE = 24  # of one SM, at a store efficiency of 1
FRAGMENT_STORE_EFFICIENCY = 0.5  # of threads that store their own fragments
TMA_STORE_EFFICIENCY = 2.0
SPLIT_K_CYCLES = 2000  # what reducing split tiles costs, besides moving them
OUTPUT_DRAM_SHARE = 0.5  # of the output's bytes, which are charged to DRAM
WEIGHTS_L2_SHARE = 0.5  # weights larger than this share of L2 do not stay in it
MAX_ALIGNMENT = 256  # in values; the model is told of none larger


@dataclass(frozen=True, kw_only=True)
class ThreadBlock:
    """What one thread block of a family does, beyond what its tile sizes say."""

    threads: Column
    shared_bytes: Column
    registers: Column  # of a thread: a fit to what ptxas allocates
    warp_m: Column  # the tile of a warp, or of a warpgroup
    warp_n: Column
    instruction_k: int
    stages: Column  # of its pipeline
    flops_per_cycle: Column  # of an SM that runs nothing else
    shared_read_bytes: Column  # in each step of K
    store_efficiency: Column  # relative to STORE_BYTES_PER_CYCLE
    persistent: bool = False
    stream_k: bool = False  # each SM has one block, and only the last wave's tiles are split


@dataclass(frozen=True, kw_only=True)
class Distribution:
    """How the work falls on the SMs."""

    blocks: Column
    k_steps: Column  # of each block
    resident: Column  # the blocks that an SM has room for
    per_sm: Column  # the blocks of the busiest SM
    waves: Column
    serial_blocks: Column  # that the busiest SM runs one after another. Under stream-K the last is part of one
    busy_sms: Column
    partial_tiles: Column  # that go through memory, if K is split

    @property
    def concurrent(self) -> Column:
        """The blocks that the busiest SM really runs at once."""
        return np.minimum(self.resident, np.ceil(self.per_sm))


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """Sizes and movements in bytes, over the whole kernel unless a comment says otherwise."""

    x: float
    w: float
    y: float  # with the tensors that the epilogue reads
    from_dram: Column
    x_from_l2: Column
    w_from_l2: Column
    into_shared: Column  # more than comes from L2, where a cluster multicasts
    from_shared: Column
    partials: Column
    stage: Column  # one stage of one block's pipeline
    accumulators: Column  # of one block
    in_flight: Column  # on their way to one SM at any moment

    @property
    def from_l2(self) -> Column:
        return self.x_from_l2 + self.w_from_l2


def plan_gemm(stage: Stage, knobs: Knobs, block: ThreadBlock, device: Device) -> Plan:
    """The plan of schedules that have the knobs `bm`, `bn`, `bk` and `splits`, and run in such blocks."""
    grid = Grid.of(gemm_of(stage), knobs)
    if block.stream_k:
        work = _distribute_stream_k(grid, knobs["splits"], device)
    else:
        work = _distribute_split_k(grid, knobs["splits"], block, device)
    traffic = _traffic(stage, knobs, block, grid, work, device)
    cycles = _cycles(stage, knobs, block, work, traffic, device)
    us = {part: count / device.clock_mhz for part, count in cycles.items()}
    us["dram"] = traffic.from_dram / costs.dram_bytes_per_us(device)
    main_loop_us = overlapped(us["multiply"], us["shared"], us["l2"], us["latency"], us["dram"])

    _, n, k = gemm_of(stage).mnk
    serial_steps = work.waves * work.k_steps
    # The tiles that run at once, taken as a square of the output, read this many rows of x and of w.
    wave_side = np.sqrt(work.busy_sms * work.concurrent * knobs["bm"] * knobs["bn"])
    wave_bytes = stage.item_bytes * k / knobs["splits"] * wave_side * 2
    return Plan(
        knobs=knobs,
        time_us=costs.LAUNCH_US + main_loop_us + us["reduce"] + us["store"],
        facts={
            "units_used": work.busy_sms / device.units,
            "unit_fill": work.blocks / (work.per_sm * device.units),
            "blocks_per_unit": work.blocks / device.units,
            "resident": work.resident,
            "warps_per_unit": work.concurrent * block.threads / costs.WARP_THREADS,
            "in_flight_share": traffic.in_flight * work.busy_sms / costs.rated_bytes_per_us(device),
            "pipeline_turns": work.k_steps / block.stages,
            "wave_footprint": wave_bytes / device.l2_bytes,
            "persistent": 2 if block.persistent else 1,  # facts are positive
            "last_wave": (work.blocks - (work.waves - 1) * work.resident * device.units) / device.units,
            "blocks_on_busiest": work.per_sm,
            "serial_steps": serial_steps,
            "step_cycles": main_loop_us * device.clock_mhz / serial_steps,
            "l2_pressure": traffic.from_l2 / costs.L2_BYTES_PER_CYCLE / cycles["l2"],
            "x_share": traffic.x_from_l2 / traffic.from_l2,
            "padded_loads": work.blocks * work.k_steps * traffic.stage / traffic.into_shared,
            "register_share": block.registers * block.threads / costs.REGISTERS_PER_SM,
            "k_alignment": alignment(contiguous_values(stage), MAX_ALIGNMENT),
            "n_alignment": alignment(n, MAX_ALIGNMENT),
        },
        loops=_loops(stage, knobs, block, grid, work, device),
        storage=_storage(stage, knobs, block, work, traffic, device),
        operations=_operations(grid, work, traffic, us),
    )


def _resident_blocks(block: ThreadBlock, device: Device) -> Column:
    """The blocks that fit on an SM, by its registers, its warps and its shared memory."""
    warp_registers = costs.WARP_THREADS * round_up(block.registers, costs.REGISTER_GRANULE)
    scheduler_warps = costs.REGISTERS_PER_SM // costs.SCHEDULERS_PER_SM // warp_registers
    sm_warps = np.minimum(scheduler_warps * costs.SCHEDULERS_PER_SM, device.threads_per_unit // costs.WARP_THREADS)
    by_warps = sm_warps // (block.threads // costs.WARP_THREADS)
    by_shared = device.near_bytes // (block.shared_bytes + costs.RESERVED_SHARED_BYTES)
    return np.clip(np.minimum(by_warps, by_shared), 1, costs.MAX_RESIDENT_BLOCKS)


def _distribute_split_k(grid: Grid, splits: Column, block: ThreadBlock, device: Device) -> Distribution:
    """Every tile is split, and each split is a block."""
    blocks = 1.0 * grid.tiles * splits
    resident = _resident_blocks(block, device)
    waves = np.ceil(blocks / (resident * device.units))
    return Distribution(
        blocks=blocks,
        k_steps=ceil_div(grid.k_steps, splits),
        resident=resident,
        per_sm=np.ceil(blocks / device.units),
        waves=waves,
        serial_blocks=waves,
        busy_sms=np.minimum(blocks, device.units),
        partial_tiles=blocks,
    )


def _distribute_stream_k(grid: Grid, splits: Column, device: Device) -> Distribution:
    """Full waves run whole tiles. The SMs then share out the steps of the tiles that are left."""
    full_waves, tiles_left = divmod(grid.tiles, device.units)
    sharing_sms = np.minimum(tiles_left * splits, device.units)
    per_sm = full_waves + tiles_left / np.maximum(sharing_sms, 1)
    # With fewer SMs than splits, the SMs' shares cross the borders between tiles, and each crossing leaves a part more.
    crossings = np.where(tiles_left * splits > device.units, tiles_left, 0)
    return Distribution(
        blocks=1.0 * grid.tiles,
        k_steps=grid.k_steps,
        resident=1,
        per_sm=per_sm,
        waves=np.ceil(per_sm),
        serial_blocks=per_sm,
        busy_sms=np.minimum(1.0 * grid.tiles * splits, device.units),
        partial_tiles=sharing_sms + crossings,
    )


def _traffic(stage: Stage, knobs: Knobs, block: ThreadBlock, grid: Grid, work: Distribution, device: Device) -> Traffic:
    gemm = gemm_of(stage)
    m, n, k = map(float, gemm.mnk)
    cluster_m = knobs.get("cluster", 1)
    cluster_n = knobs.get("cluster_n", 1)
    row_bytes = stage.item_bytes * k * grid.batches  # of one row of an operand, in all batches

    x_bytes = min(_stored_bytes(stage, gemm.x.tensors), m * row_bytes)  # a strided convolution skips pixels
    w_bytes = _stored_bytes(stage, gemm.w.tensors)
    operand_tensors = gemm.x.tensors | gemm.w.tensors
    y_bytes = float(sum(tensor.size_bytes for tensor in stage.tensors if tensor.name not in operand_tensors))

    # Weights that do not stay in L2 come from DRAM again for each band of tile rows.
    bands = ceil_div(grid.tiles_m, knobs.get("band", BAND) * cluster_m)
    w_fetches = bands if w_bytes > WEIGHTS_L2_SHARE * device.l2_bytes else 1
    x_from_l2 = m * row_bytes * grid.tiles_n / cluster_n
    w_from_l2 = n * row_bytes * grid.tiles_m / cluster_m

    stage_bytes = stage.item_bytes * (knobs["bm"] + knobs["bn"]) * knobs["bk"]
    accumulator_bytes = float(ACCUMULATOR_BYTES) * knobs["bm"] * knobs["bn"]
    return Traffic(
        x=x_bytes,
        w=w_bytes,
        y=y_bytes,
        from_dram=x_bytes + y_bytes * OUTPUT_DRAM_SHARE + w_bytes * w_fetches,
        x_from_l2=x_from_l2,
        w_from_l2=w_from_l2,
        into_shared=x_from_l2 * cluster_n + w_from_l2 * cluster_m,
        from_shared=work.blocks * work.k_steps * block.shared_read_bytes,
        partials=np.where(knobs["splits"] > 1, work.partial_tiles * accumulator_bytes, 0.0),
        stage=stage_bytes,
        accumulators=accumulator_bytes,
        in_flight=work.concurrent * np.minimum(block.stages - 1, work.k_steps) * stage_bytes,
    )


def _stored_bytes(stage: Stage, tensors: set[str]) -> float:
    """At least 1, since plans divide by it and an operand may be computed from its indices alone."""
    return max(1.0, sum(stage.tensor(name).size_bytes for name in tensors))


def _cycles(
    stage: Stage, knobs: Knobs, block: ThreadBlock, work: Distribution, traffic: Traffic, device: Device
) -> dict[str, Column]:
    """What each part of the busiest SM would take if nothing overlapped it."""
    gemm = gemm_of(stage)
    bm = knobs["bm"]
    bn = knobs["bn"]
    splits = knobs["splits"]
    sm_steps = work.per_sm * work.k_steps

    sm_receive_cycles = work.per_sm * (traffic.into_shared / work.blocks) / costs.SM_BYTES_PER_CYCLE
    # All stages but the one being multiplied load at once, so they share one wait.
    waits = np.maximum(1, work.k_steps / (block.stages - 1))

    # The SM writes its share of the partial tiles, and reads all the splits of one.
    moved_tiles = np.ceil(work.partial_tiles / device.units) + splits
    reduce_cycles = SPLIT_K_CYCLES + moved_tiles * traffic.accumulators / costs.SM_BYTES_PER_CYCLE

    stored_bytes = work.waves * stage.item_bytes * np.minimum(bm, gemm.mnk[0]) * bn
    store_cycles = stored_bytes / (STORE_BYTES_PER_CYCLE * block.store_efficiency)
    epilogue_instructions = (
        0
        if gemm.epilogue is ACCUMULATOR
        else instructions(gemm.epilogue_access.values, gemm.epilogue_access.along[-1], 1)
    )
    epilogue_cycles = work.per_sm * bm * bn * epilogue_instructions / costs.fma_lanes(device)
    return {
        "multiply": sm_steps * 2 * bm * bn * knobs["bk"] / block.flops_per_cycle,
        "shared": sm_steps * (block.shared_read_bytes + traffic.stage) / costs.SHARED_BYTES_PER_CYCLE,
        "l2": np.maximum(sm_receive_cycles, traffic.from_l2 / costs.L2_BYTES_PER_CYCLE),
        "latency": work.serial_blocks * costs.LOAD_LATENCY_CYCLES * waits,
        "reduce": np.where(splits > 1, reduce_cycles, 0.0),
        "store": store_cycles + epilogue_cycles,
    }


def _loops(
    stage: Stage, knobs: Knobs, block: ThreadBlock, grid: Grid, work: Distribution, device: Device
) -> tuple[Loop, ...]:
    m, n, k = gemm_of(stage).mnk
    bm = knobs["bm"]
    bn = knobs["bn"]
    bk = knobs["bk"]
    wave_fill = work.blocks / (work.waves * work.concurrent * device.units)
    return (
        Loop("parallel_rows", None, grid.tiles_m, bm, fill=m / (grid.tiles_m * bm)),
        Loop("parallel_columns", "parallel_rows", grid.tiles_n, bn, fill=n / (grid.tiles_n * bn)),
        Loop("waves", "parallel_columns", work.waves, work.concurrent, fill=wave_fill),
        Loop("k_blocks", "waves", work.k_steps, bk, fill=k / (work.k_steps * knobs["splits"] * bk)),
        Loop("row_tiles", "k_blocks", bm / block.warp_m, block.warp_m),
        Loop("column_tiles", "row_tiles", bn / block.warp_n, block.warp_n),
        Loop("k_steps", "column_tiles", bk / block.instruction_k, block.instruction_k),
    )


def _storage(
    stage: Stage, knobs: Knobs, block: ThreadBlock, work: Distribution, traffic: Traffic, device: Device
) -> tuple[Storage, ...]:
    bm = knobs["bm"]
    bn = knobs["bn"]
    row_bytes = stage.item_bytes * block.stages * knobs["bk"]  # of one row of a tile, in all stages
    register_file_bytes = costs.REGISTER_BYTES * costs.REGISTERS_PER_SM
    return (
        Storage("x", traffic.x, device.l2_bytes, reuse=traffic.x_from_l2 / traffic.x),
        Storage("w", traffic.w, device.l2_bytes, reuse=traffic.w_from_l2 / traffic.w),
        Storage("x_tile", bm * row_bytes, device.near_bytes, reuse=bn / block.warp_n),
        Storage("w_tile", bn * row_bytes, device.near_bytes, reuse=bm / block.warp_m),
        Storage("sums", traffic.accumulators * work.concurrent, register_file_bytes, reuse=work.k_steps),
        Storage("partials", traffic.partials, device.l2_bytes, reuse=knobs["splits"]),
        Storage("y", traffic.y, device.l2_bytes),
    )


def _operations(grid: Grid, work: Distribution, traffic: Traffic, us: dict[str, Column]) -> tuple[Operation, ...]:
    from_dram = {"x": traffic.x, "w": traffic.from_dram - traffic.x - traffic.y * OUTPUT_DRAM_SHARE}
    from_l2 = {"x": traffic.x_from_l2, "w": traffic.w_from_l2}
    into_shared = {"x_tile": traffic.x_from_l2, "w_tile": traffic.w_from_l2}
    from_shared = {"x_tile": traffic.from_shared / 2, "w_tile": traffic.from_shared / 2}
    return (
        Operation("fetch", None, from_dram, {}, us["dram"]),
        Operation("stream", "k_blocks", from_l2, into_shared, us["l2"]),
        Operation("wait", "k_blocks", {"w_tile": traffic.in_flight}, {}, us["latency"]),
        Operation("reread", "k_steps", from_shared, {}, us["shared"]),
        Operation("multiply", "k_steps", from_shared, {"sums": work.blocks * traffic.accumulators}, us["multiply"]),
        Operation("reduce", "waves", {"sums": traffic.partials}, {"partials": traffic.partials}, us["reduce"]),
        Operation("store", "waves", {"sums": grid.tiles * traffic.accumulators}, {"y": traffic.y}, us["store"]),
    )
