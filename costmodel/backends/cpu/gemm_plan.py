"""The parts of a plan that the CPU's GEMM families share."""

import numpy as np

from collectors.device import Device
from costmodel.backends.cpu import conversions, costs
from costmodel.backends.cpu.blocking import Blocking
from costmodel.backends.cpu.isas import COMPUTE_BYTES, lanes_of, registers_of
from costmodel.backends.shapes import alignment
from costmodel.kernels.lowering.contraction import ACCUMULATOR, Access, Contraction
from costmodel.kernels.lowering.loops import loads
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, Storage, ceil_div
from costmodel.kernels.schedule import Knobs
from costmodel.kernels.work import instructions, padded_share

UNFUSED_FMA_SLOTS = 1.5  # what a multiplication and an addition take of the FMA units, where they are not fused
# What widening a vector of bfloat16 takes of the FMA units. On Zen 3, AVX2's shuffle mostly finds another port.
AVX2_WIDENING_SLOTS = 0.1
WIDENING_SLOTS = 2  # an extension and a shift, in the other forms
VECTOR_STORE_CYCLES = 0.5
RUN_CYCLES = 15  # to find where a run starts
HORIZONTAL_SUM_CYCLES = 5  # to add up a vector's lanes and store the result
TAIL_TERM_CYCLES = 3  # of a dot product, for each value of K that whole vectors leave over
MAX_ALIGNMENT = 1024  # in values; the model is told of none larger


def step_cycles(fmas: Column, loads: Column, knobs: Knobs, device: Device, widenings: Column = 0) -> Column:
    """One step of a micro-kernel. The FMA units bound it, or the loads, or each accumulator's wait for its last FMA.

    `widenings` is how many of its loads are of bfloat16.
    """
    unfused = (knobs["isa"] == "portable") & (device.arch == "x86_64")
    is_avx2 = knobs["isa"] == "avx2"
    widening_slots = widenings * np.where(is_avx2, AVX2_WIDENING_SLOTS, WIDENING_SLOTS)
    fma_slots = fmas * np.where(unfused, UNFUSED_FMA_SLOTS, 1.0) + widening_slots
    fma_cycles = fma_slots / costs.FMAS_PER_CYCLE
    load_cycles = (loads + widenings * is_avx2) / costs.LOADS_PER_CYCLE  # that shuffle loads its order
    return np.maximum(np.maximum(fma_cycles, load_cycles), costs.FMA_LATENCY_CYCLES)


def value_cycles(access: Access, lanes: Column) -> Column:
    """The time to compute or copy one value of an operand or an epilogue."""
    vector_instructions = instructions(access.values, access.along[-1], lanes)
    vector_cycles = vector_instructions / costs.INSTRUCTIONS_PER_CYCLE + VECTOR_STORE_CYCLES
    start_cycles = RUN_CYCLES if len(access.along) > 1 else 0
    return (vector_cycles * ceil_div(access.run, lanes) + start_cycles) / access.run


def copied_share(access: Access, span: Column) -> Column:
    """The share of an operand that is copied even without `pack`: what is computed, on a border, or across runs."""
    if not access.in_memory:
        return 1.0
    return np.where(span <= access.run, padded_share(*access.values), 1.0)


def copied_to_float32_share(stage: Stage, access: Access, span: Column) -> Column:
    """As `copied_share`, for a kernel that wants the operand in float32. All of a bfloat16 one is then copied."""
    return 1.0 if conversions.is_narrow(stage, access) else copied_share(access, span)


def output_streams(gemm: Contraction) -> int:
    """How many tensors of the output's size the epilogue touches, the output among them."""
    epilogue = gemm.epilogue_access
    both_axes = {epilogue.across[-1], epilogue.along[-1]}
    streams = [load for load in loads(*epilogue.values) if load is not ACCUMULATOR and both_axes <= load.free]
    return max(1, len(streams))


def accumulator_storage(knobs: Knobs, accumulators: Column, reuse: Column) -> Storage:
    """A micro-kernel's accumulators, each a vector, in the registers."""
    vector_bytes = COMPUTE_BYTES * lanes_of(knobs["isa"])
    return Storage("sums", vector_bytes * accumulators, vector_bytes * registers_of(knobs["isa"]), reuse)


def gemm_facts(gemm: Contraction, knobs: Knobs, blocks: Blocking, device: Device) -> dict[str, Column]:
    lanes = lanes_of(knobs["isa"])
    outputs = 1.0 * blocks.batches * blocks.m * blocks.n
    busiest_thread_outputs = 1.0 * blocks.thread_batches * blocks.thread_rows * blocks.thread_columns
    return {
        "width_used": lanes / lanes_of(device.isas[0]),
        "units_used": knobs["threads"] / device.units,
        "unit_fill": outputs / (busiest_thread_outputs * knobs["threads"]),
        # Rows that lie a large power of two apart compete for the same cache sets.
        "k_alignment": alignment(blocks.k, MAX_ALIGNMENT),
        "n_alignment": alignment(gemm.mnk[1], MAX_ALIGNMENT),
        # Facts are positive, so counts that may be 0, and yes or no, start from 1.
        "k_tail": 1 + (blocks.k % lanes) * ceil_div(blocks.k, blocks.span),
        "streams": output_streams(gemm),
        "packed": np.where(blocks.packed_values > 0, 2, 1),
    }
