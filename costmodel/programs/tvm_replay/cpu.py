"""The plan of a replayed stage that is tiled for a CPU: two outer levels, then a cache tile, then a register tile."""

from dataclasses import dataclass

import numpy as np

from collectors.device import Device
from costmodel.backends.cpu import costs
from costmodel.backends.cpu.isas import ISAS
from costmodel.kernels.plan import Column, Loop, Operation, Plan, Storage, ceil_div, overlapped
from costmodel.programs.tvm_replay.nest import VALUE_BYTES, TvmStage
from costmodel.programs.tvm_replay.tiling import (
    ALL_REDUCED,
    ALL_SPATIAL,
    BLOCK,
    INNER,
    K_STEP,
    ONE_STEP,
    OUTER,
    VTHREAD,
    Tiling,
    contiguous_values,
)

DEFAULT_ISA = "avx2"  # for a device that names none
L1_TILE = (OUTER, INNER)  # the spatial levels that should stay in L1 during one step
L2_TILE = (VTHREAD, OUTER, INNER)  # those that should stay in L2 during the whole reduction
ALWAYS_UNROLLED_ROWS = 8  # a register tile with so few counts as unrolled without being asked

LOOP_CYCLES = 3  # to enter and leave a loop
ACCUMULATOR_CYCLES = 1.5  # to load and store one, around a step in registers
MEMORY_FMA_CYCLES = 1.2  # for an FMA whose accumulator lies in memory
RUN_WASTE_VALUES = 8  # what is loaded in vain with each run: half a cache line


@dataclass(frozen=True, kw_only=True)
class OperandFootprint:
    """How one operand passes through the caches."""

    size_bytes: Column
    l1_tile_bytes: Column
    l2_tile_bytes: Column
    run: Column  # the values of the L1 tile that lie together
    loaded_bytes: Column  # into L1, by the whole kernel

    @classmethod
    def of(cls, name: str, tiling: Tiling) -> "OperandFootprint":
        l1_tile_bytes = tiling.tile_bytes(name, L1_TILE, ONE_STEP)
        run = contiguous_values(tiling.tile(name, L1_TILE, ONE_STEP), tiling.shape(name))
        bytes_per_tile = l1_tile_bytes * (1 + RUN_WASTE_VALUES / run)
        return cls(
            size_bytes=tiling.tile_bytes(name, ALL_SPATIAL, ALL_REDUCED),
            l1_tile_bytes=l1_tile_bytes,
            l2_tile_bytes=tiling.tile_bytes(name, L2_TILE, ALL_REDUCED),
            run=run,
            loaded_bytes=bytes_per_tile * tiling.outputs(BLOCK, VTHREAD) * tiling.terms(K_STEP),
        )

    def fetched_bytes(self, device: Device) -> Column:
        """What comes from beyond L2: all of it once, and then what misses."""
        return self.loaded_bytes * costs.miss_share(self.l2_tile_bytes, device.l2_bytes) + self.size_bytes


def tiled_plan(stage: TvmStage, stages: list[TvmStage], task_sizes: list[int], device: Device) -> Plan:
    """The plan of the kernel that `stage`, one of a program's `stages`, runs in."""
    tiling = Tiling.of(stage.tilings, task_sizes)
    isa = ISAS[device.isas[0] if device.isas else DEFAULT_ISA]
    x = OperandFootprint.of("x", tiling)
    w = OperandFootprint.of("w", tiling)
    steps = tiling.terms(K_STEP)
    step_terms = tiling.terms(*ONE_STEP)
    outputs = tiling.outputs(*ALL_SPATIAL)
    output_bytes = VALUE_BYTES * outputs

    # The register tile. What whole vectors leave of a row takes narrower ones, an instruction for each set bit.
    width = tiling.spatial[-1][INNER]
    rows = tiling.outputs(INNER) / width
    vectors = width // isa.lanes + np.bitwise_count(np.asarray(width % isa.lanes, np.int64))
    accumulators = rows * vectors
    fits_registers = accumulators + np.minimum(rows, vectors) < isa.registers
    is_unrolled = (stage.unroll_steps >= rows) | (rows <= ALWAYS_UNROLLED_ROWS)
    in_registers = fits_registers & is_unrolled
    tile_steps = outputs / tiling.outputs(INNER) * steps

    # What the register tiles read again from L2, because the cache tile does not fit L1.
    l1_working_bytes = x.l1_tile_bytes + w.l1_tile_bytes + VALUE_BYTES * tiling.outputs(*L1_TILE)
    read_bytes = VALUE_BYTES * tile_steps * step_terms * (rows + width)
    reread_bytes = read_bytes * costs.miss_share(l1_working_bytes, device.near_bytes)

    # How long each part would take alone.
    parallel_trips = stage.root().extent("parallel")
    share = ceil_div(parallel_trips, device.units) / parallel_trips  # of the busiest thread
    cycles = {
        "multiply": tile_steps * step_terms * _term_cycles(rows, vectors, in_registers),
        "reduce": tile_steps * (np.where(in_registers, ACCUMULATOR_CYCLES * accumulators, 0.0) + LOOP_CYCLES),
        "stream": (x.loaded_bytes + w.loaded_bytes + reread_bytes) / costs.L2_BYTES_PER_CYCLE,
        "fetch": (x.fetched_bytes(device) + w.fetched_bytes(device)) / costs.MEMORY_BYTES_PER_CYCLE,
    }
    us = {part: count * share / device.clock_mhz for part, count in cycles.items()}

    attached_stages = sum(other.host is stage or stage.host is other for other in stages)
    loaded = {"x": x.loaded_bytes, "w": w.loaded_bytes}
    into_tiles = {"x_tile": x.loaded_bytes, "w_tile": w.loaded_bytes}
    reread = {"x_tile": reread_bytes, "w_tile": reread_bytes}
    return Plan(
        knobs={**tiling.knobs(), "cached": attached_stages},
        time_us=costs.FORK_US + overlapped(us["multiply"] + us["reduce"], us["stream"], us["fetch"]),
        facts={
            "spatial_axes": len(tiling.spatial),
            "reduced_axes": len(tiling.reduced),
            "in_registers": np.where(in_registers, 2, 1),  # facts are positive
            "step_unrolled": stage.unroll_ratio(rows * step_terms),
            "products_per_read": accumulators / (rows + vectors),
            "x_run": x.run,
            "w_run": w.run,
        },
        loops=(
            Loop("threads", None, parallel_trips, 1 / share, fill=1 / (share * device.units)),
            Loop("k_blocks", "threads", steps, step_terms),
            Loop("outer_tiles", "k_blocks", tiling.outputs(OUTER), tiling.outputs(INNER)),
            Loop("row_tiles", "outer_tiles", rows, width),
            Loop("vectors", "row_tiles", vectors, isa.lanes, fill=width / (vectors * isa.lanes)),
        ),
        storage=(
            Storage("x", x.l2_tile_bytes, device.l2_bytes, reuse=x.loaded_bytes / x.size_bytes),
            Storage("w", w.l2_tile_bytes, device.l2_bytes, reuse=w.loaded_bytes / w.size_bytes),
            Storage("x_tile", x.l1_tile_bytes, device.near_bytes),
            Storage("w_tile", w.l1_tile_bytes, device.near_bytes),
            Storage("sums", accumulators, isa.registers, reuse=step_terms),  # in registers, not bytes
            Storage("y", output_bytes, device.l2_bytes, reuse=steps),
        ),
        operations=(
            Operation("fetch", None, {"x": x.size_bytes, "w": w.size_bytes}, {}, us["fetch"]),
            Operation("stream", "k_blocks", loaded, into_tiles, us["stream"]),
            Operation("multiply", "vectors", reread, {"sums": output_bytes}, us["multiply"]),
            Operation("reduce", "outer_tiles", {"sums": output_bytes}, {"y": output_bytes * steps}, us["reduce"]),
        ),
    )


def _term_cycles(rows: Column, vectors: Column, in_registers: Column) -> Column:
    """The time for a register tile to add one term of the reduction."""
    fmas = rows * vectors
    issue_cycles = np.maximum(fmas / costs.FMAS_PER_CYCLE, (rows + vectors) / costs.LOADS_PER_CYCLE)
    if_in_registers = np.maximum(issue_cycles, costs.FMA_LATENCY_CYCLES)
    if_in_memory = MEMORY_FMA_CYCLES * fmas + rows / costs.LOADS_PER_CYCLE
    return np.where(in_registers, if_in_registers, if_in_memory)
