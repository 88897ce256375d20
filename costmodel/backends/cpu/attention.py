"""The source of fused attention on a CPU, and the scratch that it needs."""

from functools import cache

from collectors.program import Source
from costmodel.backends.cpu.isas import ISAS, LINE_VALUES
from costmodel.backends.cpu.sources import OPTIONS
from costmodel.kernels.family import defines, device_code

TILE_VECTORS = 3  # of query rows, in a micro-kernel
BLOCK_TILES = 8  # the most tiles that share one pass over the keys
KEY_BLOCK = 128  # the keys of one step of the online softmax. A tile's scores then stay in the L1 cache
MAX_SHARES = 4  # work is cut finer only until each thread has about so many jobs
MAX_PADDING = 2 * LINE_VALUES  # `pitch` in attention.h adds less than this to a row


@cache
def attention_source(isa: str, bfloat16: bool, mask_bytes: int) -> Source:
    """`mask_bytes` is the size of one of the mask's values, or 0 without a mask."""
    macros = {
        "lanes": ISAS[isa].lanes,
        "line_values": LINE_VALUES,
        "element": "bfloat16" if bfloat16 else "float",
        "mask_bytes": mask_bytes,
        "tile_vectors": TILE_VECTORS,
        "block_tiles": BLOCK_TILES,
        "key_block": KEY_BLOCK,
        "max_shares": MAX_SHARES,
    }
    text = defines(macros) + device_code("cpu/vectors.h", "cpu/bfloat16.h", "cpu/math.h", "cpu/attention.c")
    return Source("c", text, (*OPTIONS, *ISAS[isa].options))


def thread_values(isa: str, depth: int, value_depth: int) -> int:
    """A thread's own scratch: a block of keys and values, and a block of queries and results."""
    rows = KEY_BLOCK + BLOCK_TILES * TILE_VECTORS * ISAS[isa].lanes
    return rows * (depth + value_depth + 2 * MAX_PADDING)


def partial_values(isa: str, value_depth: int) -> int:
    """A thread's share of the scratch that follows: the results of rows whose keys are split among threads."""
    return MAX_SHARES * TILE_VECTORS * ISAS[isa].lanes * (value_depth + MAX_PADDING)
