"""Rough rates of a CPU core, for the analytic estimate. Learned models correct them."""

import numpy as np

from collectors.device import Device
from costmodel.backends.cpu.blocking import Blocking
from costmodel.backends.cpu.sources import isa_column
from costmodel.kernels.lowering.contraction import ACCUMULATOR, Access, Contraction
from costmodel.kernels.lowering.loops import loads
from costmodel.kernels.plan import Column, ceil_div
from costmodel.kernels.schedule import Knobs
from costmodel.kernels.work import instructions, padded_share

FMAS_PER_CYCLE = LOADS_PER_CYCLE = 2
INSTRUCTIONS_PER_CYCLE = 2.5
FMA_LATENCY_CYCLES = 4
L2_BYTES_PER_CYCLE = 28
FAR_BYTES_PER_CYCLE = 10  # one core, from L3 or memory
FAR_LATENCY_BYTES = 256  # what each new run of addresses costs before the prefetcher follows it
RUN_CYCLES = 15  # to find where a run starts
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


def value_cycles(access: Access, lanes: Column) -> Column:
    """To compute or copy one value of an operand or an epilogue."""
    per_vector = instructions(access.values, access.along[-1], lanes) / INSTRUCTIONS_PER_CYCLE + 0.5
    return (per_vector * ceil_div(access.run, lanes) + RUN_CYCLES * (len(access.along) > 1)) / access.run


def copied_share(access: Access, span: Column) -> Column:
    """How much of an operand must be copied even without `pack`: what is computed, on a border, or across runs."""
    return np.where(span <= access.run, padded_share(*access.values), 1.0) if access.in_memory else 1.0


def streams(product: Contraction) -> int:
    """How many tensors of the output's size the epilogue touches."""
    finish = product.epilogue_access
    return (
        sum(
            load is not ACCUMULATOR and {finish.across[-1], finish.along[-1]} <= load.free
            for load in loads(*finish.values)
        )
        or 1
    )


def shared_facts(product: Contraction, knobs: Knobs, blocks: Blocking, device: Device) -> dict[str, Column]:
    lanes, (rows, columns, k, batches) = isa_column(knobs["isa"], "lanes"), blocks.sizes
    return {
        "width_used": lanes / isa_column(device.isas[0], "lanes"),
        "units_used": knobs["threads"] / device.units,
        "unit_fill": 1.0
        * batches
        * rows
        * columns
        / (1.0 * blocks.batches * blocks.rows * blocks.columns * knobs["threads"]),
        "k_alignment": min(k & -k, 1024),  # rows a large power of two apart compete for the same cache sets
        "n_alignment": min(product.mnk[1] & -product.mnk[1], 1024),
        "k_tail": 1 + k % lanes * ceil_div(k, blocks.span),
        "streams": streams(product),
        "packed": 1 + (blocks.packed_values > 0),
    }
