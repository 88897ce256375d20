"""The plan of a tiled GPU kernel, with rough rates for the analytic estimate. Learned models correct them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from collectors.device import Device
from costmodel.backends.cuda.grid import BAND, Grid, contiguous_values
from costmodel.kernels.family import product_of
from costmodel.kernels.lowering.contraction import SUMS
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, Loop, Operation, Plan, Storage, ceil_div, overlapped, round_up
from costmodel.kernels.schedule import Knobs
from costmodel.kernels.work import instructions

# Dense float16 products with float32 sums, for each SM and cycle, from NVIDIA's peak figures.
TENSOR_FLOPS = {80: 2048, 86: 512, 87: 2048, 89: 512, 90: 4096, 100: 8192, 120: 512}
REGISTERS_PER_SM = 65536
MOST_RESIDENT_BLOCKS = 32
RESERVED_SHARED_BYTES = 1024
SHARED_BYTES_PER_CYCLE = 128
SM_BYTES_PER_CYCLE = 56  # what one SM can draw from L2
L2_BYTES_PER_CYCLE = 4200  # what all of them can
STORE_BYTES_PER_CYCLE = 24
DRAM_EFFICIENCY = 0.88
LOAD_LATENCY_CYCLES = 900
SPLIT_CYCLES = 2000
LAUNCH_US = 2.2


@dataclass(frozen=True, kw_only=True)
class Block:
    """What one thread block of a family does, beyond what its tile sizes say."""

    threads: Column
    shared_bytes: Column
    registers: Column  # per thread: a fit to what ptxas allocates
    warp_m: Column  # the outputs of a warp, or of a warpgroup
    warp_n: Column
    instruction_k: int
    stages: Column
    flops_per_cycle: Column  # of an SM that runs nothing else
    shared_read_bytes: Column  # per step of K
    store_efficiency: Column = 1.0
    persistent: bool = False
    streams: bool = False  # one block to an SM, and only the last wave's tiles are split


def tensor_flops(device: Device) -> int:
    return TENSOR_FLOPS.get(device.capability, 2048)


def fma_lanes(device: Device) -> int:
    """The float32 products that one unit starts in a cycle."""
    if device.arch.startswith("sm_"):
        return 192 if device.capability < 50 else 64 if device.capability in (60, 70, 72, 75, 80) else 128
    return 16 if device.kind == "cpu" else 128 if device.arch.startswith("gfx11") else 64


def resident_blocks(block: Block, device: Device) -> Column:
    warps_by_registers = REGISTERS_PER_SM // 4 // (32 * round_up(block.registers, 8)) * 4
    by_warps = np.minimum(warps_by_registers, device.threads_per_unit // 32) // (block.threads // 32)
    by_shared = device.near_bytes // (block.shared_bytes + RESERVED_SHARED_BYTES)
    return np.clip(np.minimum(by_warps, by_shared), 1, MOST_RESIDENT_BLOCKS)


class Spread(NamedTuple):
    """How the work falls on the SMs."""

    blocks: Column
    steps: Column  # of K, in each
    resident: Column
    per_sm: Column  # the blocks of the busiest
    waves: Column
    busy_sms: Column
    parking: Column  # the partial tiles that splitting K leaves


def _spread(grid: Grid, splits: Column, block: Block, device: Device) -> Spread:
    units, blocks = device.units, 1.0 * grid.tiles * splits
    if block.streams:
        left = grid.tiles % units
        sharers = np.minimum(left * splits, units)
        per_sm, parking = grid.tiles // units + left / np.maximum(sharers, 1), sharers + left * (left * splits > units)
        return Spread(1.0 * grid.tiles, grid.k_steps, 1, per_sm, np.ceil(per_sm), np.minimum(blocks, units), parking)
    resident, steps = resident_blocks(block, device), ceil_div(grid.k_steps, splits)
    waves = np.ceil(blocks / (resident * units))
    return Spread(blocks, steps, resident, np.ceil(blocks / units), waves, np.minimum(blocks, units), blocks)


def tiled_plan(stage: Stage, knobs: Knobs, block: Block, device: Device) -> Plan:
    product = product_of(stage)
    (m, n, k), item, grid = map(float, product.mnk), stage.item_bytes, Grid.of(product, knobs)
    bm, bn, bk, splits, cluster = knobs["bm"], knobs["bn"], knobs["bk"], knobs["splits"], knobs.get("cluster", 1)
    x_bytes, w_bytes = (
        max(1.0, sum(stage.tensor(name).size_bytes for name in o.tensors)) for o in (product.x, product.w)
    )
    y_bytes = float(sum(t.size_bytes for t in stage.tensors if t.name not in product.x.tensors | product.w.tensors))
    line_bytes, finish = item * k * grid.batches, product.finish
    x_bytes = min(x_bytes, m * line_bytes)  # a strided convolution skips pixels
    finishing = 0 if product.epilogue is SUMS else instructions(finish.values, finish.along[-1], 1)

    blocks, steps, resident, per_sm, waves, busy_sms, parking = _spread(grid, splits, block, device)
    together, cluster_n = np.minimum(resident, np.ceil(per_sm)), knobs.get("cluster_n", 1)
    stage_bytes, tile_bytes = item * (bm + bn) * bk, 4.0 * bm * bn
    x_loaded, w_loaded = m * line_bytes * grid.tiles_n / cluster_n, n * line_bytes * grid.tiles_m / cluster
    shared_read, parked = blocks * steps * block.shared_read_bytes, (splits > 1) * parking * tile_bytes
    # Operands that do not fit in L2 come from DRAM again for each band of tile rows.
    bands = ceil_div(grid.tiles_m, knobs.get("band", BAND) * cluster)
    dram_bytes = x_bytes + y_bytes / 2 + w_bytes * (1 + (w_bytes > device.l2_bytes / 2) * (bands - 1))
    operands = {"x_tile": shared_read / 2, "w_tile": shared_read / 2}
    in_flight = together * np.minimum(block.stages - 1, steps) * stage_bytes
    received = (x_loaded * cluster_n + w_loaded * cluster) / blocks
    rounds, parks = per_sm if block.streams else waves, np.ceil(parking / device.units)
    cycles = {
        "multiply": per_sm * steps * 2 * bm * bn * bk / block.flops_per_cycle,
        "shared": per_sm * steps * (block.shared_read_bytes + stage_bytes) / SHARED_BYTES_PER_CYCLE,
        "l2": np.maximum(per_sm * received / SM_BYTES_PER_CYCLE, (x_loaded + w_loaded) / L2_BYTES_PER_CYCLE),
        "latency": rounds * LOAD_LATENCY_CYCLES * np.maximum(1, steps / (block.stages - 1)),
        "reduce": (splits > 1) * (SPLIT_CYCLES + (parks + splits) * tile_bytes / SM_BYTES_PER_CYCLE),
        "store": waves * item * np.minimum(bm, m) * bn / (STORE_BYTES_PER_CYCLE * block.store_efficiency)
        + per_sm * bm * bn * finishing / fma_lanes(device),
    }
    us = {name: count / device.clock_mhz for name, count in cycles.items()}
    us["dram"] = dram_bytes / (1e3 * device.memory_gb_s * DRAM_EFFICIENCY)
    pipeline_us = overlapped(*(us[name] for name in ("multiply", "shared", "l2", "latency", "dram")))
    return Plan(
        knobs=knobs,
        time_us=LAUNCH_US + pipeline_us + us["reduce"] + us["store"],
        facts={
            "units_used": busy_sms / device.units,
            "unit_fill": blocks / (per_sm * device.units),
            "blocks_per_unit": blocks / device.units,
            "resident": resident,
            "warps_per_unit": together * block.threads / 32,
            "in_flight_share": in_flight * busy_sms / (1e3 * device.memory_gb_s),
            "pipeline_turns": steps / block.stages,
            "wave_footprint": item * k / splits * np.sqrt(busy_sms * together * bm * bn) * 2 / device.l2_bytes,
            "persistent": 1 + block.persistent,
            "last_wave": (blocks - (waves - 1) * resident * device.units) / device.units,
            "blocks_on_busiest": per_sm,
            "serial_steps": waves * steps,
            "step_cycles": pipeline_us * device.clock_mhz / (waves * steps),
            "l2_pressure": (x_loaded + w_loaded) / L2_BYTES_PER_CYCLE / cycles["l2"],
            "x_share": x_loaded / (x_loaded + w_loaded),
            "padded_loads": blocks * steps * stage_bytes / (x_loaded * cluster_n + w_loaded * cluster),
            "register_share": block.registers * block.threads / REGISTERS_PER_SM,
            "k_alignment": min(contiguous_values(product) & -contiguous_values(product), 256),
            "n_alignment": min(product.mnk[1] & -product.mnk[1], 256),
        },
        loops=(
            Loop("parallel_rows", None, grid.tiles_m, bm, m / (grid.tiles_m * bm)),
            Loop("parallel_columns", "parallel_rows", grid.tiles_n, bn, n / (grid.tiles_n * bn)),
            Loop("waves", "parallel_columns", waves, together, blocks / (waves * together * device.units)),
            Loop("k_blocks", "waves", steps, bk, k / (steps * splits * bk)),
            Loop("row_tiles", "k_blocks", bm / block.warp_m, block.warp_m),
            Loop("column_tiles", "row_tiles", bn / block.warp_n, block.warp_n),
            Loop("k_steps", "column_tiles", bk / block.instruction_k, block.instruction_k),
        ),
        storage=(
            Storage("x", x_bytes, device.l2_bytes, x_loaded / x_bytes),
            Storage("w", w_bytes, device.l2_bytes, w_loaded / w_bytes),
            Storage("x_tile", item * block.stages * bm * bk, device.near_bytes, bn / block.warp_n),
            Storage("w_tile", item * block.stages * bn * bk, device.near_bytes, bm / block.warp_m),
            Storage("sums", tile_bytes * together, 4 * REGISTERS_PER_SM, steps),
            Storage("partials", parked, device.l2_bytes, splits),
            Storage("y", y_bytes, device.l2_bytes),
        ),
        operations=(
            Operation("fetch", None, {"x": x_bytes, "w": dram_bytes - x_bytes - y_bytes / 2}, {}, us["dram"]),
            Operation(
                "stream", "k_blocks", {"x": x_loaded, "w": w_loaded}, {"x_tile": x_loaded, "w_tile": w_loaded}, us["l2"]
            ),
            Operation("wait", "k_blocks", {"w_tile": in_flight}, {}, us["latency"]),
            Operation("reread", "k_steps", operands, {}, us["shared"]),
            Operation("multiply", "k_steps", operands, {"sums": blocks * tile_bytes}, us["multiply"]),
            Operation("reduce", "waves", {"sums": parked}, {"partials": parked}, us["reduce"]),
            Operation("store", "waves", {"sums": grid.tiles * tile_bytes}, {"y": y_bytes}, us["store"]),
        ),
    )
