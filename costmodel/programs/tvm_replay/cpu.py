"""The plan of a replayed stage that is tiled for a CPU: two outer levels, then a cache tile, then a register tile."""

import math

import numpy as np

from collectors.device import Device
from costmodel.backends.cpu import costs
from costmodel.backends.cpu.isas import ISAS
from costmodel.kernels.plan import Loop, Operation, Plan, Storage, ceil_div, overlapped
from costmodel.programs.tvm_replay.contraction import BLOCK, INNER, OUTER, VTHREAD, Contraction, contiguous
from costmodel.programs.tvm_replay.nest import Stage

LOOP_CYCLES = 3  # to enter and leave a loop


def tiled_plan(stage: Stage, stages: list[Stage], sizes: list[int], device: Device) -> Plan:
    work, isa = Contraction.of(stage.tilings, sizes), ISAS[device.isas[0] if device.isas else "avx2"]
    width, (steps, depth) = work.spatial[-1][INNER], (work.reduction(0), work.reduction(1, 2))
    # What is left of a row after whole vectors takes narrower ones, an instruction for each set bit.
    vectors = width // isa.lanes + np.bitwise_count(np.asarray(width % isa.lanes, np.int64))
    rows, outputs = work.level(INNER) / width, work.level(*range(5))
    sums, unroll = rows * vectors, 0 if stage.unroll is None else stage.unroll
    in_registers = (sums + np.minimum(rows, vectors) < isa.registers) & ((unroll >= rows) | (rows <= 8))
    step_cycles = np.where(
        in_registers,
        np.maximum(np.maximum(sums / costs.FMAS_PER_CYCLE, (rows + vectors) / costs.LOADS_PER_CYCLE), 4),
        1.2 * sums + rows / 2,
    )
    parallel = stage.root().extent("parallel")
    share = ceil_div(parallel, device.units) / parallel  # of the busiest thread
    tiles = outputs / work.level(INNER) * steps
    near, far = (
        {name: 4.0 * math.prod(work.tile(name, levels, reduced)) for name in "xw"}
        for levels, reduced in (((OUTER, INNER), (1, 2)), ((VTHREAD, OUTER, INNER), (0, 1, 2)))
    )
    wholes = {name: 4.0 * math.prod(work.tile(name, range(5), range(3))) for name in "xw"}
    runs = {n: contiguous(work.tile(n, (OUTER, INNER), (1, 2)), work.tile(n, range(5), range(3))) for n in "xw"}
    loaded = {name: near[name] * (1 + 8 / runs[name]) * work.level(BLOCK, VTHREAD) * steps for name in "xw"}
    near_bytes = sum(near.values()) + 4 * work.level(OUTER, INNER)
    reread = 4 * tiles * depth * (rows + width) * costs.miss_share(near_bytes, device.near_bytes)
    cycles = {
        "multiply": tiles * depth * step_cycles,
        "reduce": tiles * (1.5 * sums * in_registers + LOOP_CYCLES),
        "stream": (sum(loaded.values()) + reread) / costs.L2_BYTES_PER_CYCLE,
        "fetch": sum(loaded[n] * costs.miss_share(far[n], device.l2_bytes) + wholes[n] for n in "xw")
        / costs.MEMORY_BYTES_PER_CYCLE,
    }
    us = {name: count * share / device.clock_mhz for name, count in cycles.items()}
    return Plan(
        knobs={**work.factors(), "cached": sum(other.host is stage or stage.host is other for other in stages)},
        time_us=costs.FORK_US + overlapped(us["multiply"] + us["reduce"], us["stream"], us["fetch"]),
        facts={
            "spatial_axes": len(work.spatial),
            "reduced_axes": len(work.reduced),
            "in_registers": 1 + in_registers,
            "step_unrolled": np.minimum(2, (1 + unroll) / (rows * depth)),
            "products_per_read": sums / (rows + vectors),
            **{f"{name}_run": runs[name] for name in "xw"},
        },
        loops=(
            Loop("threads", None, parallel, 1 / share, 1 / (share * device.units)),
            Loop("k_blocks", "threads", steps, depth),
            Loop("outer_tiles", "k_blocks", work.level(OUTER), work.level(INNER)),
            Loop("row_tiles", "outer_tiles", rows, width),
            Loop("vectors", "row_tiles", vectors, isa.lanes, width / (vectors * isa.lanes)),
        ),
        storage=(
            *(Storage(name, far[name], device.l2_bytes, loaded[name] / wholes[name]) for name in "xw"),
            *(Storage(f"{name}_tile", near[name], device.near_bytes) for name in "xw"),
            Storage("sums", sums, isa.registers, depth),
            Storage("y", 4 * outputs, device.l2_bytes, steps),
        ),
        operations=(
            Operation("fetch", None, wholes, {}, us["fetch"]),
            Operation("stream", "k_blocks", loaded, {f"{name}_tile": loaded[name] for name in "xw"}, us["stream"]),
            Operation(
                "multiply", "vectors", {"x_tile": reread, "w_tile": reread}, {"sums": 4 * outputs}, us["multiply"]
            ),
            Operation("reduce", "outer_tiles", {"sums": 4 * outputs}, {"y": 4 * outputs * steps}, us["reduce"]),
        ),
    )
