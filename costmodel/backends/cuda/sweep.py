"""What the `cuda_nest` and `cuda_rows` families share. Both sweep their tensors once, with no tiles in shared memory.

Their blocks have `across` by `down` threads, and each thread handles vectors of `unroll` values.
"""

import struct
from collections.abc import Mapping, Sequence

import numpy as np

from collectors.device import Device
from collectors.program import Launch, Program, Source, Value
from costmodel.backends.cuda import costs
from costmodel.backends.cuda.sources import architecture, prelude
from costmodel.kernels.codegen.frame import GeneratedCode
from costmodel.kernels.family import defines, device_code
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, Loop, Operation, Plan, Storage, overlapped
from costmodel.kernels.schedule import Knobs, Schedule

VECTOR_WIDTHS = (1, 2, 4, 8)
MAX_VECTOR_BYTES = 16  # the widest load
MAX_GRID_BLOCKS = 2**20  # beyond this, each block takes several turns
INDEX_INSTRUCTIONS = 40  # to find a thread's position
LOADS_IN_FLIGHT = 4  # of a thread's loop, which share one wait


def vector_widths(stage: Stage, columns: int) -> list[int]:
    """The values of `unroll` that one load can serve, and that rows of this length can fill."""
    return [width for width in VECTOR_WIDTHS if width * stage.item_bytes <= MAX_VECTOR_BYTES and width <= columns]


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def sweep_program(
    code: GeneratedCode,
    schedule: Schedule,
    device: Device,
    *,
    kernel: str,
    knobs: Mapping[str, object],
    problem: Sequence[int],
    blocks: int,
) -> Program:
    """Puts a sweep's source and launch together.

    Args:
        kernel: The name of the `.cuh` file that goes before the generated code, and of the `.cu` file that follows it.
        knobs: The kernel's macros, besides the block's shape.
        problem: The fields of its `struct Problem`.
        blocks: How many blocks would cover the stage in one turn each.
    """
    macros = {"across": schedule["across"], "down": schedule["down"], **knobs}
    if schedule.fixed:
        macros["fixed"] = ", ".join(map(str, problem))
    text = defines(macros) + prelude(code) + f"constexpr int U = {schedule['unroll']};\n"
    text += device_code(f"cuda/{kernel}.cuh") + code.functions + device_code(f"cuda/{kernel}.cu")
    launch = Launch(
        (Value(struct.pack(f"{len(problem)}q", *problem)), *code.arguments),
        grid=(min(blocks, MAX_GRID_BLOCKS),),
        block=(schedule["across"] * schedule["down"],),
    )
    return Program.of(Source("cuda", text, (architecture(device),)), launch)


def plan_sweep(
    stage: Stage,
    knobs: Knobs,
    device: Device,
    *,
    blocks: Column,
    fill: Column,
    thread_instructions: Column,
    thread_waits: Column,
    contiguous_values: Column,
    input_reads: Column,
) -> Plan:
    """The plan of a sweep: a launch, then arithmetic, L2, latency and DRAM overlapped.

    Args:
        fill: The share of the threads' values that lie inside the output.
        thread_instructions: What one thread issues.
        thread_waits: How many load latencies one thread waits for.
        contiguous_values: How many of the values that a block touches lie together.
        input_reads: How often each input is read from L2.
    """
    threads = knobs["across"] * knobs["down"]
    resident = np.clip(device.threads_per_unit // threads, 1, costs.MAX_RESIDENT_BLOCKS)
    per_sm = np.ceil(blocks / device.units)
    waves = np.ceil(blocks / (resident * device.units))

    output_bytes = float(stage.output.size_bytes)
    input_bytes = stage.size_bytes - output_bytes
    sector_waste = np.maximum(1, costs.SECTOR_BYTES / (contiguous_values * stage.item_bytes))
    l2_bytes = (input_bytes * input_reads + output_bytes) * sector_waste
    l2_bytes_per_cycle = np.minimum(costs.L2_BYTES_PER_CYCLE, blocks * costs.SM_BYTES_PER_CYCLE)

    compute_us = per_sm * threads * thread_instructions / costs.fma_lanes(device) / device.clock_mhz
    l2_us = l2_bytes / l2_bytes_per_cycle / device.clock_mhz
    latency_us = waves * thread_waits * costs.LOAD_LATENCY_CYCLES / device.clock_mhz
    dram_us = stage.size_bytes / costs.dram_bytes_per_us(device)
    return Plan(
        knobs=knobs,
        time_us=costs.LAUNCH_US + overlapped(compute_us, l2_us, latency_us, dram_us),
        facts={
            "units_used": np.minimum(blocks, device.units) / device.units,
            "unit_fill": blocks / (per_sm * device.units),
            "blocks_per_unit": blocks / device.units,
            "resident": resident,
            "instructions": thread_instructions,
        },
        loops=(
            Loop("waves", None, waves, resident, fill=blocks / (waves * resident * device.units)),
            Loop("row_tiles", "waves", knobs["down"], 1),
            Loop("column_tiles", "row_tiles", knobs["across"], knobs["unroll"], fill=fill),
        ),
        storage=(
            Storage("x", input_bytes, device.l2_bytes, reuse=input_reads),
            Storage("y", output_bytes, device.l2_bytes),
        ),
        operations=(
            Operation("fetch", None, {"x": input_bytes}, {"y": output_bytes}, dram_us),
            Operation("stream", "column_tiles", {"x": l2_bytes}, {}, l2_us),
            Operation("wait", "column_tiles", {"x": input_bytes}, {}, latency_us),
            Operation("compute", "column_tiles", {}, {"y": output_bytes}, compute_us),
        ),
    )
