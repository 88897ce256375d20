"""Rough rates of a CPU core, for the analytic estimate. Learned models correct them."""

import numpy as np

from collectors.device import Device
from costmodel.kernels.cpu.blocking import Blocking, is_image, isa_column
from costmodel.kernels.plan import Column, ceil_div
from costmodel.kernels.schedule import Knobs
from costmodel.tasks.operators import Operator

FMAS_PER_CYCLE = LOADS_PER_CYCLE = 2
FMA_LATENCY_CYCLES = 4
L2_BYTES_PER_CYCLE = 28
FAR_BYTES_PER_CYCLE = 10  # one core, from L3 or memory
FAR_LATENCY_BYTES = 256  # what each new run of addresses costs before the prefetcher follows it
CALL_US = 0.1
FORK_US = 1.5


def step_cycles(fmas: Column, loads: Column, knobs: Knobs, device: Device) -> Column:
    """One step of a micro-kernel: bound by the FMA units, by the loads, or by each sum waiting for its last FMA."""
    unfused = (knobs["isa"] == "portable") & (device.arch == "x86_64")
    return np.maximum(
        np.maximum(fmas * (1 + 0.5 * unfused) / FMAS_PER_CYCLE, loads / LOADS_PER_CYCLE), FMA_LATENCY_CYCLES
    )


def spilled(size_bytes: Column, capacity_bytes: int) -> Column:
    """The share of a working set that misses a cache which other data passes through too."""
    return np.clip(size_bytes / capacity_bytes - 0.5, 0, 1)


def far_cycles(size_bytes: Column, run_bytes: Column) -> Column:
    return size_bytes * (1 + FAR_LATENCY_BYTES / run_bytes) / FAR_BYTES_PER_CYCLE


def start_us(knobs: Knobs) -> Column:
    return CALL_US + FORK_US * np.log2(knobs["threads"])


def gathered_share(task: Operator, blocks: Blocking) -> Column:
    """How much of an image must be copied even without `pack`: windows on its border, or across filter rows."""
    if not is_image(task):
        return 0.0
    _, rows, columns, _ = task.output_shape
    run = int(np.prod(task.input_shapes["w"][2:]))
    return np.where(blocks.span == run, min(1.0, 1 / rows + 2 / columns) * (run < task.mnk[2]), 1.0)


def shared_facts(task: Operator, knobs: Knobs, blocks: Blocking, device: Device) -> dict[str, Column]:
    lanes, k = isa_column(knobs["isa"], "lanes"), task.mnk[2]
    return {
        "width_used": lanes / isa_column(device.isas[0], "lanes"),
        "units_used": knobs["threads"] / device.units,
        "unit_fill": task.mnk[0] * task.mnk[1] / (1.0 * blocks.rows * blocks.columns * knobs["threads"]),
        "gathered": gathered_share(task, blocks),
        "k_alignment": min(k & -k, 1024),  # rows a large power of two apart compete for the same cache sets
        "n_alignment": min(task.mnk[1] & -task.mnk[1], 1024),
        "k_tail": 1 + k % lanes * ceil_div(k, blocks.span),
    }
