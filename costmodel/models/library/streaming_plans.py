"""The plans of kernels that pass over their data once or twice: elementwise work, rows, pooling and depthwise."""

from dataclasses import replace

import numpy as np

from costmodel.kernels.plan import Column, Loop, ceil_div, round_up
from costmodel.models.library.gemm_plan import alignment
from costmodel.models.library.rates import Rates
from costmodel.models.library.work import KernelPlan, KernelWork, kernel_plan

BLOCK_VALUES = 512  # PyTorch gives 128 threads four values each
BLOCK_CYCLES = 40  # between the starts of two blocks on a unit
MEMORY_LATENCY_US = 0.6
# Instructions for each value, with its loads, stores and conversions.
VALUE_INSTRUCTIONS = {
    **{"copy": 5, "add": 6, "mul": 6, "relu": 6, "div": 16, "tanh": 24, "gelu": 30, "pow": 80},
    **{"softmax": 30, "layernorm": 24, "rmsnorm": 18, "reduce": 6},
}
INDEXING_INSTRUCTIONS = 40  # to find a value's place in a strided tensor, which takes divisions
STRIDED_TRAFFIC = 2  # scalar loads of a strided tensor use only part of each sector that the cache sends
ROW_PASSES = {"softmax": 3, "layernorm": 2, "rmsnorm": 2, "reduce": 1}  # over a row that registers cannot hold
WARP_ROW_COLUMNS = 1024  # up to which a warp keeps a softmax's row in registers
WARP_THREADS = 32
ROW_BLOCK_THREADS = 128
REDUCTION_INSTRUCTIONS = 60  # of each thread, to combine the threads' sums
ROW_LATENCY_US = 0.15  # of each round of a block's loads along its row
WINDOW_INSTRUCTIONS = 60  # to find an output's window
# For each value of a window, by operator and by whether channels are last.
TAP_INSTRUCTIONS = {"maxpool": (14, 12), "avgpool": (10, 10), "depthwise": (7, 3)}


def elementwise_plan(operator: str, sizes: dict[str, np.ndarray], rates: Rates) -> KernelPlan:
    values = sizes["rows"] * sizes["columns"]
    instructions = VALUE_INSTRUCTIONS[operator] + INDEXING_INSTRUCTIONS * sizes["strided"]
    output_bytes = values * rates.item_bytes
    input_bytes = output_bytes * sizes["inputs"]
    loaded_bytes = input_bytes * np.where(sizes["strided"], STRIDED_TRAFFIC, 1)
    work = _streaming_work(values, instructions, input_bytes + output_bytes, loaded_bytes + output_bytes, rates)
    facts = {"inputs": 1 + sizes["inputs"], "instructions": instructions / rates.item_bytes}
    return kernel_plan(work, rates, {"bytes": output_bytes}, facts)


def row_plan(operator: str, sizes: dict[str, np.ndarray], rates: Rates) -> KernelPlan:
    rows, columns = sizes["rows"], sizes["columns"]
    units = rates.gpu.units
    tensor_bytes = rows * columns * rates.item_bytes
    footprint_bytes = tensor_bytes + (rows * rates.item_bytes if operator == "reduce" else tensor_bytes)
    by_warps = (columns <= WARP_ROW_COLUMNS) & (operator in ("softmax", "reduce"))
    threads = np.where(by_warps, WARP_THREADS, ROW_BLOCK_THREADS)
    if operator == "reduce":  # PyTorch shares a long row among blocks
        blocks = ceil_div(rows * columns, BLOCK_VALUES)
        rounds = np.ones_like(rows)
    else:
        blocks = ceil_div(rows * threads, ROW_BLOCK_THREADS)
        rounds = ceil_div(columns, BLOCK_VALUES)
    rereads = np.where(by_warps, 0, ROW_PASSES[operator] - 1)
    resident_rows = np.minimum(rows, units * rates.gpu.architecture.threads / BLOCK_VALUES)
    missed_share = rates.miss_share(2 * resident_rows * columns * rates.item_bytes)
    instructions = rows * (round_up(columns, threads) * VALUE_INSTRUCTIONS[operator] + threads * REDUCTION_INSTRUCTIONS)
    work = KernelWork(
        blocks=blocks,
        compute_us=instructions / rates.instructions * np.maximum(1, units / blocks),
        l2_bytes=footprint_bytes + rereads * tensor_bytes,
        memory_bytes=rates.first_pass_bytes(footprint_bytes) + rereads * tensor_bytes * missed_share,
        footprint_bytes=footprint_bytes,
        serial_us=2 * MEMORY_LATENCY_US + ROW_LATENCY_US * np.sqrt(rounds),
    )
    facts = {"alignment.n": alignment(columns * 4), "rereads": 1 + rereads}
    loops = (Loop("steps", "waves", rounds, threads, columns / 2 ** np.ceil(np.log2(columns))),)
    return kernel_plan(work, rates, {"m": rows, "n": columns}, facts, loops)


def window_plan(operator: str, sizes: dict[str, np.ndarray], rates: Rates) -> KernelPlan:
    """Pooling or a depthwise convolution, in which each output reads a window of one channel."""
    values = sizes["batch"] * sizes["output_pixels"] * sizes.get("outputs", sizes["channels"])
    channels_first, channels_last = TAP_INSTRUCTIONS[operator]
    tap_instructions = np.where(sizes["channels_last"], channels_last, channels_first)
    instructions = WINDOW_INSTRUCTIONS + sizes["taps"] * tap_instructions
    input_values = sizes["batch"] * sizes["height"] * sizes["width"] * sizes["channels"]
    tensor_bytes = (input_values + values) * rates.item_bytes
    work = _streaming_work(values, instructions, tensor_bytes, tensor_bytes, rates)
    return kernel_plan(with_bias_pass(work, sizes, values, rates), rates, {"bytes": tensor_bytes}, window_facts(sizes))


def window_facts(sizes: dict[str, np.ndarray]) -> dict[str, Column]:
    facts = {name: sizes[name] for name in ("taps", "strides", "width", "channels")}
    return facts | {"channels_last": 1 + sizes["channels_last"], "alignment.channels": alignment(sizes["channels"])}


def with_bias_pass(work: KernelWork, sizes: dict[str, np.ndarray], values: Column, rates: Rates) -> KernelWork:
    """PyTorch adds a convolution's bias in a kernel of its own."""
    moved_bytes = 2 * values * rates.item_bytes
    instructions = VALUE_INSTRUCTIONS["add"] + INDEXING_INSTRUCTIONS
    bias_us = _streaming_work(values, instructions, moved_bytes, moved_bytes, rates).time_us(rates)
    return replace(work, serial_us=work.serial_us + sizes.get("bias", 0) * bias_us)


def _streaming_work(
    values: Column, instructions: Column, footprint_bytes: Column, l2_bytes: Column, rates: Rates
) -> KernelWork:
    blocks = ceil_div(values, BLOCK_VALUES)
    units = rates.gpu.units
    block_us = np.maximum(BLOCK_VALUES * instructions * units / rates.instructions, BLOCK_CYCLES / rates.gpu.boost_mhz)
    return KernelWork(
        blocks=blocks,
        compute_us=ceil_div(blocks, units) * block_us,
        l2_bytes=l2_bytes,
        memory_bytes=rates.first_pass_bytes(footprint_bytes),
        footprint_bytes=footprint_bytes,
        serial_us=MEMORY_LATENCY_US,
    )
