"""The plan of fused attention. Prefill is tiled as FlashAttention is, and decoding streams the cached keys."""

import numpy as np

from costmodel.kernels.plan import Column, Loop, ceil_div, round_up
from costmodel.models.library.gemm_plan import BLOCK_CYCLES, alignment
from costmodel.models.library.rates import LAUNCH_US, Rates
from costmodel.models.library.work import KernelPlan, KernelWork, kernel_plan

QUERY_TILE = 128
KEY_TILE = 64
MIN_QUERY_TILE = 16  # the rows of a matrix instruction
MATRIX_SHARE = 0.8  # of a large GEMM's rate, since the two products wait for the softmax between them
SCORE_INSTRUCTIONS = 6  # of the softmax, for each score; the exponential counts as several
STEP_CYCLES = 600  # the least that a tile of keys takes
MIN_SPLIT_KEYS = 256  # decoding shares a long cache among blocks, in parts of at least this
# The kernels that update a server's cache. These are rounded from a least-squares fit to aiconfigurator's tables.
UPDATE_US = 7
UPDATE_BYTES_PER_CYCLE = 3.5  # of new queries, keys and values, on each unit
UPDATE_HEAD_CYCLES = 2000  # for each head of each sequence


def attention_plan(sizes: dict[str, np.ndarray], rates: Rates) -> KernelPlan:
    batch, heads, queries, depth = (sizes[name] for name in ("batch", "heads", "queries", "depth"))
    key_heads = np.where(sizes["key_heads"] > 0, sizes["key_heads"], heads)
    units = rates.gpu.units
    is_decoding = queries == 1
    window = np.where(sizes["window"] > 0, np.minimum(sizes["window"], sizes["keys"]), sizes["keys"])
    keys = np.minimum(sizes["keys"], window + queries - 1)  # that any query sees
    seen_keys = np.where(sizes["causal"], _mean_causal_keys(queries, sizes["keys"], window), window)

    # In decoding, the heads that share keys are the rows of one tile.
    rows = np.where(is_decoding, heads / key_heads, queries)
    tile = np.minimum(QUERY_TILE, round_up(rows, MIN_QUERY_TILE))
    row_tiles = ceil_div(rows, tile)
    tiled_heads = batch * np.where(is_decoding, key_heads, heads)
    tiles = tiled_heads * row_tiles
    split = np.where(is_decoding, np.clip(units // tiles, 1, ceil_div(keys, MIN_SPLIT_KEYS)), 1)
    blocks = tiles * split
    diagonal_keys = np.where(sizes["causal"], tile / 2, 0)  # computed and then masked
    steps = np.maximum(1, np.minimum(seen_keys + diagonal_keys, keys) / split / KEY_TILE)
    longest_steps = ceil_div(window, split * KEY_TILE)

    score_us = 4 * depth / (MATRIX_SHARE * rates.matrix_flops) + SCORE_INSTRUCTIONS / rates.instructions
    step_us = tile * KEY_TILE * score_us * units
    block_us = steps * step_us + BLOCK_CYCLES / rates.gpu.boost_mhz * tile / QUERY_TILE
    longest_block_us = longest_steps * np.maximum(step_us, STEP_CYCLES / rates.gpu.boost_mhz)

    cache_item_bytes = np.where(sizes["float8_cache"], 1, rates.item_bytes)
    key_bytes = 2 * batch * key_heads * keys * depth * cache_item_bytes
    query_bytes = 2 * batch * heads * queries * depth * rates.output_bytes
    new_bytes = batch * queries * (heads + 2 * key_heads) * depth * rates.output_bytes
    update_us = _update_us(new_bytes, tiled_heads, rates)
    combining_us = np.where(split > 1, LAUNCH_US, 0)
    work = KernelWork(
        blocks=blocks,
        compute_us=np.maximum(blocks / units * block_us, longest_block_us),
        l2_bytes=query_bytes + 2 * blocks * steps * KEY_TILE * depth * cache_item_bytes,
        memory_bytes=rates.first_pass_bytes(key_bytes + query_bytes),
        footprint_bytes=key_bytes + query_bytes,
        flops=4 * batch * heads * queries * seen_keys * depth,
        serial_us=2 * BLOCK_CYCLES / rates.gpu.boost_mhz + combining_us + sizes["updates_cache"] * update_us,
    )
    knobs = {"batch": batch, "m": queries, "n": sizes["keys"], "k": depth * rates.item_bytes, "heads": heads}
    facts = {
        "shared_heads": heads / key_heads,
        "key_heads": key_heads,
        "sequences": batch * key_heads / units,
        "all_heads": batch * heads / units,
        # Some kernels give each head a block of its own, which loads the shared keys again.
        "unshared_us": key_bytes * heads / key_heads / rates.l2_bytes,
        "seen_keys": seen_keys,
        "window_share": window / sizes["keys"],
        "window": 1 + sizes["window"],
        "cache_item_bytes": cache_item_bytes,
        "alignment.k": alignment(depth * rates.item_bytes),
        "alignment.heads": alignment(heads / key_heads),
        "alignment.keys": alignment(sizes["keys"]),
    }
    loops = (
        Loop("rows", "waves", row_tiles, tile, rows / (row_tiles * tile)),
        Loop("steps", "rows", steps, split, np.minimum(1, seen_keys / (steps * split * KEY_TILE))),
    )
    return kernel_plan(work, rates, knobs, facts, loops)


def _update_us(new_bytes: Column, heads: Column, rates: Rates) -> Column:
    """The time to rotate the new queries and keys, and to store the keys and values."""
    cycles = (new_bytes / UPDATE_BYTES_PER_CYCLE + heads * UPDATE_HEAD_CYCLES) / rates.gpu.units
    memory_us = 2 * rates.first_pass_bytes(new_bytes) / rates.memory_bytes
    return UPDATE_US + np.maximum(cycles / rates.gpu.boost_mhz, memory_us)


def _mean_causal_keys(queries: Column, keys: Column, window: Column) -> Column:
    """The last query sees the last key, and each one before it sees one fewer, up to a window's worth."""
    first = np.clip(keys - queries + 1, 1, window)
    growing = np.minimum(window - first, queries)  # the queries that see less than a window
    return (growing * (first + (growing - 1) / 2) + (queries - growing) * window) / queries
