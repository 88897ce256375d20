"""The plan of a replayed stage that is tiled for a GPU."""

import math

import numpy as np

from collectors.device import Device
from costmodel.backends.cuda.costs import DRAM_EFFICIENCY, LAUNCH_US, REGISTERS_PER_SM, fma_lanes
from costmodel.kernels.plan import Loop, Operation, Plan, Storage, ceil_div, overlapped, round_up
from costmodel.programs.tvm_replay.contraction import (
    BLOCK,
    INNER,
    OUTER,
    THREAD,
    VTHREAD,
    WARP,
    Contraction,
    contiguous,
)
from costmodel.programs.tvm_replay.nest import Stage
from costmodel.programs.tvm_replay.occupancy import BASE_REGISTERS, FETCH_LATENCY_CYCLES, Occupancy

MOST_REGISTERS = 255
FETCH_INSTRUCTIONS = 8  # to work out an address, load a value and store it
L2_SPEED = 2.5  # over memory's


def tiled_plan(stage: Stage, stages: list[Stage], sizes: list[int], device: Device) -> Plan:
    work, clock = Contraction.of(stage.tilings, sizes), device.clock_mhz
    caches = [other for other in stages if other.scope == "shared" and other.host is stage]
    vectors = dict(zip("xw", [cache.extent("vector") for cache in caches] + [1.0, 1.0], strict=False))
    sums, steps, depth = work.level(VTHREAD, OUTER, INNER), work.reduction(0), work.reduction(1, 2)
    shapes = {name: work.tile(name, (VTHREAD, THREAD, OUTER, INNER), (1, 2)) for name in "xw"}
    tiles = {name: math.prod(shape, start=1.0) for name, shape in shapes.items()}
    wholes = {name: 4.0 * math.prod(work.tile(name, range(5), range(3))) for name in "xw"}
    fragments = {name: work.thread_values(name, (2,)) for name in "xw"}
    wanted = BASE_REGISTERS + sums + sum(work.thread_values(name, ()) for name in "xw")
    most = np.minimum(MOST_REGISTERS, REGISTERS_PER_SM // round_up(stage.root().extent("thread"), WARP))
    run = Occupancy.of(stage.root(), device, np.clip(wanted, 1, most), 4 * sum(tiles.values()) * stage.pipeline)
    # Once its loops are unrolled, the compiler reads each value only once in a step.
    unroll = 0 if stage.unroll is None else stage.unroll
    unrolled = unroll >= sums * depth
    reads = {n: np.where(unrolled, work.thread_values(n, (1, 2)), fragments[n] * work.reduction(1)) for n in "xw"}
    access = {name: work.shared_access(name) for name in "xw"}
    copies = {name: ceil_div(tiles[name], run.threads * vectors[name]) for name in "xw"}
    # Memory is read in whole sectors, so short runs waste most of each.
    runs = {name: contiguous(shapes[name], work.tile(name, range(5), range(3))) for name in "xw"}
    loaded = {name: 4 * run.blocks * steps * tiles[name] for name in "xw"}
    warp_steps, stored, sectors = run.per_unit * run.warps * steps, 4 * work.level(*range(5)), work.store_sectors()
    issue_cycles, bytes_per_us = WARP / fma_lanes(device), 1e3 * device.memory_gb_s * DRAM_EFFICIENCY
    spilled = np.maximum(0, wanted - most)
    us = {
        "multiply": warp_steps * (sums + 2 * spilled) * depth * issue_cycles / clock,
        "copy": warp_steps * sum(copies.values()) * FETCH_INSTRUCTIONS * issue_cycles / clock,
        "wait": run.waves * steps * FETCH_LATENCY_CYCLES / stage.pipeline / clock,
        "fetch": (sum(wholes.values()) + stored) / bytes_per_us,
        "store": run.per_unit * run.warps * sums * sectors / clock,
        **{f"reread_{n}": warp_steps * reads[n] * access[n][1] / 2 / clock for n in "xw"},
        **{f"stream_{n}": loaded[n] * (1 + 7 / runs[n]) / (L2_SPEED * bytes_per_us) for n in "xw"},
    }
    shared = {f"{name}_tile": 4 * run.blocks * run.threads * steps * reads[name] for name in "xw"}
    sides = us["reread_x"] + us["reread_w"], us["stream_x"] + us["stream_w"]
    inner, body = work.level(INNER), work.level(OUTER, INNER)
    return Plan(
        knobs={
            **work.factors(),
            "vector.0": vectors["x"],
            "vector.1": vectors["w"],
            "vector.2": stage.extent("vector"),
            "pipeline": stage.pipeline,
        },
        time_us=LAUNCH_US + overlapped(us["multiply"] + us["copy"], *sides, us["wait"], us["fetch"]) + us["store"],
        facts={
            "spatial_axes": len(work.spatial),
            "reduced_axes": len(work.reduced),
            "stride": work.stride,
            "blocks_per_unit": run.blocks / device.units,
            "unit_fill": run.blocks / (run.per_unit * device.units),
            "warps_per_unit": run.warps * run.resident,
            "scheduler_fill": run.warps * run.resident / round_up(run.warps * run.resident, 4),
            "registers": wanted,
            "spilled": 1 + spilled,
            "step_unrolled": np.minimum(2, (1 + unroll) / (sums * depth)),
            "body_unrolled": np.minimum(2, (1 + unroll) / (sums * work.reduction(2))),
            "step_products": sums * depth,
            "products_per_read": sums * depth / sum(reads.values()),
            "products_per_copy": sums * depth / sum(copies.values()),
            "store_sectors": sectors,
            "store_run": work.spatial[-1][OUTER] * work.spatial[-1][INNER],
            "output_run": contiguous([math.prod(a[1:]) for a in work.spatial], [math.prod(a) for a in work.spatial]),
            **{f"{name}_words": access[name][0] for name in "xw"},
            **{f"{name}_conflicts": access[name][1] for name in "xw"},
            **{f"{name}_run": runs[name] for name in "xw"},
            **{f"{name}_fragment": fragments[name] for name in "xw"},
            **{
                f"{name}_thread_run": contiguous(work.tile(name, (OUTER, INNER), (1, 2)), shapes[name]) for name in "xw"
            },
            **{f"{name}_alignment": np.gcd(np.asarray(shapes[name][-1], np.int64), 4) for name in "xw"},
            **{f"{name}_copy_unrolled": np.minimum(2, (1 + unroll) / copies[name]) for name in "xw"},
        },
        loops=(
            *run.loops("", work.level(BLOCK) / np.maximum(run.blocks, work.level(BLOCK)), device),
            Loop("k_blocks", "threads", steps, depth),
            *(
                Loop(f"copy_{n}", "k_blocks", copies[n], vectors[n], tiles[n] / (copies[n] * run.threads * vectors[n]))
                for n in "xw"
            ),
            Loop("k_steps", "k_blocks", work.reduction(1), work.reduction(2)),
            Loop("outer_tiles", "k_steps", work.level(OUTER), inner),
            Loop("vthreads", "outer_tiles", work.level(VTHREAD), body),
        ),
        storage=(
            *(Storage(name, wholes[name], device.l2_bytes, loaded[name] / wholes[name]) for name in "xw"),
            *(Storage(f"{n}_tile", 4 * tiles[n], device.near_bytes, shared[f"{n}_tile"] / loaded[n]) for n in "xw"),
            Storage("sums", 4 * sums, 4 * most, steps * depth),
            Storage("y", stored, device.l2_bytes),
        ),
        operations=(
            Operation("fetch", None, wholes, {}, us["fetch"]),
            *(
                Operation(f"stream_{n}", f"copy_{n}", {n: loaded[n]}, {f"{n}_tile": loaded[n]}, us[f"stream_{n}"])
                for n in "xw"
            ),
            *(
                Operation(f"reread_{n}", "k_steps", {f"{n}_tile": shared[f"{n}_tile"]}, {}, us[f"reread_{n}"])
                for n in "xw"
            ),
            Operation("copy", "k_blocks", {}, {}, us["copy"]),
            Operation("wait", "k_blocks", {}, {}, us["wait"]),
            Operation("multiply", "vthreads", shared, {"sums": stored}, us["multiply"]),
            Operation("store", "threads", {"sums": stored}, {"y": stored}, us["store"]),
        ),
    )
