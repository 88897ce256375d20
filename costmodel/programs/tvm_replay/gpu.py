"""The plan of a replayed stage that is tiled for a GPU.

In each step of the reduction, a block copies a tile of each operand into shared memory, and its threads multiply them.
"""

import math
from dataclasses import dataclass

import numpy as np

from collectors.device import Device
from costmodel.backends.cuda import costs
from costmodel.kernels.plan import Column, Loop, Operation, Plan, Storage, ceil_div, overlapped, round_up
from costmodel.programs.tvm_replay.nest import VALUE_BYTES, TvmStage
from costmodel.programs.tvm_replay.occupancy import BASE_REGISTERS, FETCH_LATENCY_CYCLES, Occupancy
from costmodel.programs.tvm_replay.tiling import (
    ALL_REDUCED,
    ALL_SPATIAL,
    BLOCK,
    BLOCK_TILE,
    INNER,
    K_INNER,
    K_OUTER,
    K_STEP,
    ONE_STEP,
    OPERANDS,
    OUTER,
    SECTOR_VALUES,
    THREAD_TILE,
    VTHREAD,
    Tiling,
    contiguous_values,
)

COPY_INSTRUCTIONS = 8  # to work out an address, load a value and store it
SPILL_INSTRUCTIONS = 2  # for each spilled register and each term
SHARED_READS_PER_CYCLE = 2  # of a warp, without bank conflicts
L2_SPEEDUP = 2.5  # over DRAM's bandwidth
MAX_VECTOR_VALUES = 4  # of one load


@dataclass(frozen=True, kw_only=True)
class OperandTraffic:
    """How one operand passes through shared memory."""

    name: str
    size_bytes: Column
    tile_shape: list[Column]  # of a block, in one step
    tile_values: Column
    tile_run: Column  # the tile's values that lie together in global memory
    vector: Column  # the values that a thread copies at once
    copies: Column  # that a thread makes in a step
    fragment: Column  # the values that a thread reads for the innermost level of the reduction
    thread_run: Column  # a thread's values that lie together in the tile
    reads: Column  # that a thread makes in a step
    words: Column  # that one read of a warp touches
    conflicts: Column  # the most of those in one bank
    loaded_bytes: Column  # from global memory, by the whole kernel
    read_bytes: Column  # from shared memory, by the whole kernel

    @classmethod
    def of(cls, name: str, tiling: Tiling, occupancy: Occupancy, vector: Column, unrolled: Column) -> "OperandTraffic":
        steps = tiling.terms(K_STEP)
        tile_shape = tiling.tile(name, BLOCK_TILE, ONE_STEP)
        tile_values = math.prod(tile_shape, start=1.0)
        fragment = tiling.thread_values(name, [K_INNER])
        # Once its loops are unrolled, the compiler reads each value only once in a step.
        reads = np.where(unrolled, tiling.thread_values(name, ONE_STEP), fragment * tiling.terms(K_OUTER))
        words, conflicts = tiling.shared_access(name)
        return cls(
            name=name,
            size_bytes=tiling.tile_bytes(name, ALL_SPATIAL, ALL_REDUCED),
            tile_shape=tile_shape,
            tile_values=tile_values,
            tile_run=contiguous_values(tile_shape, tiling.shape(name)),
            vector=vector,
            copies=ceil_div(tile_values, occupancy.threads * vector),
            fragment=fragment,
            thread_run=contiguous_values(tiling.tile(name, THREAD_TILE, ONE_STEP), tile_shape),
            reads=reads,
            words=words,
            conflicts=conflicts,
            loaded_bytes=VALUE_BYTES * occupancy.blocks * steps * tile_values,
            read_bytes=VALUE_BYTES * occupancy.blocks * occupancy.threads * steps * reads,
        )

    @property
    def tile_name(self) -> str:
        return f"{self.name}_tile"

    def stream(self, device: Device) -> Operation:
        """From L2 into shared memory. L2 is read in whole sectors, so short runs waste most of each."""
        moved_bytes = self.loaded_bytes * (1 + (SECTOR_VALUES - 1) / self.tile_run)
        time_us = moved_bytes / (L2_SPEEDUP * costs.dram_bytes_per_us(device))
        reads = {self.name: self.loaded_bytes}
        writes = {self.tile_name: self.loaded_bytes}
        return Operation(f"stream_{self.name}", f"copy_{self.name}", reads, writes, time_us)

    def reread(self, warp_steps: Column, device: Device) -> Operation:
        """From shared memory into registers, on an SM whose warps take so many steps together."""
        time_us = warp_steps * self.reads * self.conflicts / SHARED_READS_PER_CYCLE / device.clock_mhz
        return Operation(f"reread_{self.name}", "k_steps", {self.tile_name: self.read_bytes}, {}, time_us)

    def copy_loop(self, threads: Column) -> Loop:
        fill = self.tile_values / (self.copies * threads * self.vector)
        return Loop(f"copy_{self.name}", "k_blocks", self.copies, self.vector, fill=fill)


def tiled_plan(stage: TvmStage, stages: list[TvmStage], task_sizes: list[int], device: Device) -> Plan:
    """The plan of the kernel that `stage`, one of a program's `stages`, runs in."""
    tiling = Tiling.of(stage.tilings, task_sizes)
    accumulators = tiling.outputs(VTHREAD, OUTER, INNER)
    steps = tiling.terms(K_STEP)
    step_terms = tiling.terms(*ONE_STEP)
    step_fmas = accumulators * step_terms
    output_bytes = VALUE_BYTES * tiling.outputs(*ALL_SPATIAL)
    store_sectors = tiling.store_sectors()

    registers = BASE_REGISTERS + accumulators + sum(tiling.thread_values(name, ()) for name in OPERANDS)
    block_threads = round_up(stage.root().extent("thread"), costs.WARP_THREADS)
    max_registers = np.minimum(costs.MAX_THREAD_REGISTERS, costs.REGISTERS_PER_SM // block_threads)
    spilled = np.maximum(0, registers - max_registers)
    shared_bytes = sum(tiling.tile_bytes(name, BLOCK_TILE, ONE_STEP) for name in OPERANDS) * stage.pipeline_stages
    occupancy = Occupancy.of(stage.root(), device, np.clip(registers, 1, max_registers), shared_bytes)

    unrolled = stage.unroll_steps >= step_fmas
    x_vector, w_vector = _copy_vectors(stage, stages)
    x = OperandTraffic.of("x", tiling, occupancy, x_vector, unrolled)
    w = OperandTraffic.of("w", tiling, occupancy, w_vector, unrolled)

    # How long each part of the busiest SM would take alone.
    warps = occupancy.per_unit * occupancy.warps
    warp_steps = warps * steps
    issue_cycles = costs.WARP_THREADS / costs.fma_lanes(device)  # of one instruction of a warp
    term_instructions = accumulators + SPILL_INSTRUCTIONS * spilled
    multiply_us = warp_steps * term_instructions * step_terms * issue_cycles / device.clock_mhz
    copy_us = warp_steps * (x.copies + w.copies) * COPY_INSTRUCTIONS * issue_cycles / device.clock_mhz
    wait_us = occupancy.waves * steps * FETCH_LATENCY_CYCLES / stage.pipeline_stages / device.clock_mhz
    fetch_us = (x.size_bytes + w.size_bytes + output_bytes) / costs.dram_bytes_per_us(device)
    store_us = warps * accumulators * store_sectors / device.clock_mhz  # at a sector a cycle
    streams = [x.stream(device), w.stream(device)]
    rereads = [x.reread(warp_steps, device), w.reread(warp_steps, device)]
    stream_us = sum(operation.time_us for operation in streams)
    reread_us = sum(operation.time_us for operation in rereads)
    main_loop_us = overlapped(multiply_us + copy_us, reread_us, stream_us, wait_us, fetch_us)

    output_shape = [math.prod(axis) for axis in tiling.spatial]
    block_shape = [math.prod(axis[VTHREAD:]) for axis in tiling.spatial]
    block_fill = tiling.outputs(BLOCK) / np.maximum(occupancy.blocks, tiling.outputs(BLOCK))
    resident_warps = occupancy.warps_per_unit
    tile_reads = {x.tile_name: x.read_bytes, w.tile_name: w.read_bytes}
    return Plan(
        knobs={
            **tiling.knobs(),
            "vector.0": x.vector,
            "vector.1": w.vector,
            "vector.2": stage.extent("vector"),
            "pipeline": stage.pipeline_stages,
        },
        time_us=costs.LAUNCH_US + main_loop_us + store_us,
        facts={
            "spatial_axes": len(tiling.spatial),
            "reduced_axes": len(tiling.reduced),
            "stride": tiling.stride,
            "blocks_per_unit": occupancy.blocks / device.units,
            "unit_fill": occupancy.blocks / (occupancy.per_unit * device.units),
            "warps_per_unit": resident_warps,
            "scheduler_fill": resident_warps / round_up(resident_warps, costs.SCHEDULERS_PER_SM),
            "registers": registers,
            "spilled": 1 + spilled,  # facts are positive
            "step_unrolled": stage.unroll_ratio(step_fmas),
            "body_unrolled": stage.unroll_ratio(accumulators * tiling.terms(K_INNER)),
            "step_products": step_fmas,
            "products_per_read": step_fmas / (x.reads + w.reads),
            "products_per_copy": step_fmas / (x.copies + w.copies),
            "store_sectors": store_sectors,
            "store_run": tiling.spatial[-1][OUTER] * tiling.spatial[-1][INNER],
            "output_run": contiguous_values(block_shape, output_shape),
            **_operand_facts(x, stage),
            **_operand_facts(w, stage),
        },
        loops=(
            *occupancy.loops("", block_fill, device),
            Loop("k_blocks", "threads", steps, step_terms),
            x.copy_loop(occupancy.threads),
            w.copy_loop(occupancy.threads),
            Loop("k_steps", "k_blocks", tiling.terms(K_OUTER), tiling.terms(K_INNER)),
            Loop("outer_tiles", "k_steps", tiling.outputs(OUTER), tiling.outputs(INNER)),
            Loop("vthreads", "outer_tiles", tiling.outputs(VTHREAD), tiling.outputs(*THREAD_TILE)),
        ),
        storage=(
            Storage("x", x.size_bytes, device.l2_bytes, reuse=x.loaded_bytes / x.size_bytes),
            Storage("w", w.size_bytes, device.l2_bytes, reuse=w.loaded_bytes / w.size_bytes),
            Storage("x_tile", VALUE_BYTES * x.tile_values, device.near_bytes, reuse=x.read_bytes / x.loaded_bytes),
            Storage("w_tile", VALUE_BYTES * w.tile_values, device.near_bytes, reuse=w.read_bytes / w.loaded_bytes),
            Storage("sums", VALUE_BYTES * accumulators, costs.REGISTER_BYTES * max_registers, reuse=steps * step_terms),
            Storage("y", output_bytes, device.l2_bytes),
        ),
        operations=(
            Operation("fetch", None, {"x": x.size_bytes, "w": w.size_bytes}, {}, fetch_us),
            *streams,
            *rereads,
            Operation("copy", "k_blocks", {}, {}, copy_us),
            Operation("wait", "k_blocks", {}, {}, wait_us),
            Operation("multiply", "vthreads", tile_reads, {"sums": output_bytes}, multiply_us),
            Operation("store", "threads", {"sums": output_bytes}, {"y": output_bytes}, store_us),
        ),
    )


def _copy_vectors(stage: TvmStage, stages: list[TvmStage]) -> tuple[Column, Column]:
    """The vector widths of the first two stages that fill shared memory for this one, or 1 where there is none."""
    widths = [other.extent("vector") for other in stages if other.scope == "shared" and other.host is stage]
    widths += [1.0, 1.0]
    return widths[0], widths[1]


def _operand_facts(operand: OperandTraffic, stage: TvmStage) -> dict[str, Column]:
    facts = {
        "words": operand.words,
        "conflicts": operand.conflicts,
        "run": operand.tile_run,
        "fragment": operand.fragment,
        "thread_run": operand.thread_run,
        "alignment": np.gcd(np.asarray(operand.tile_shape[-1], np.int64), MAX_VECTOR_VALUES),
        "copy_unrolled": stage.unroll_ratio(operand.copies),
    }
    return {f"{operand.name}_{name}": value for name, value in facts.items()}
