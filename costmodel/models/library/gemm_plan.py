"""The plan of a library's GEMM. A library has many tiles, so the plan takes the one that it estimates to be fastest."""

from dataclasses import dataclass, replace

import numpy as np

from costmodel.kernels.plan import Column, Loop, ceil_div, round_up
from costmodel.models.library.rates import LAUNCH_US, Rates
from costmodel.models.library.work import KernelPlan, KernelWork, kernel_plan

# Rows and columns of the output. A library also has each one transposed.
TILE_SHAPES = ((256, 128), (128, 128), (128, 64), (64, 64), (128, 32), (64, 32), (32, 32), (64, 8), (16, 16))
TILES = sorted({*TILE_SHAPES, *(tile[::-1] for tile in TILE_SHAPES)})
SPLITS = (1, 2, 4, 8, 16)  # of the reduced axis, among blocks
CHOICES = np.array([(*tile, split) for tile in TILES for split in SPLITS], float)
STEP_BYTES = 64  # of a row of each operand, in one step along the reduced axis
STEP_CYCLES = 80  # the least that a step takes, however small its tile
SMALL_TILE_SIDE = 60  # such a tile reuses so little of what it loads that it reaches only 70% of the rate
BLOCK_CYCLES = 1200  # to fill a block's pipeline and store its tile
HIDDEN_BLOCK_SHARE = 0.6  # of those cycles, once other blocks run beside it
PARTIAL_SUM_BYTES = 4
LOADED_SHARE = 0.6  # of a block's loads that reach the L2 cache, since blocks on one unit share some
FIRST_MISS_US = 1.0  # that a kernel waits for memory before its loads stream
WEIGHT_COPIES = 5  # that take turns in a benchmark of cold products; a cache that holds them all still serves them
VECTOR_BYTES = 16  # tensor cores' fast kernels load rows of a multiple of this
MISALIGNED_SLOWDOWN = 2.0  # of the kernels that they fall back on
WIDEST_ALIGNMENT = 256  # in bytes; more makes no difference
# Quantising the activations. The figures are rounded from a least-squares fit to aiconfigurator's tables.
WHOLE_SCALE_DTYPES = ("float8", "int8")  # one scale serves a whole tensor or row, so its largest value is found first
WHOLE_SCALE_US = 10
WHOLE_SCALE_READS = 3
ROW_VALUES_PER_US = 1200  # that a block gets through, where each few values have a scale of their own
COMMON_TILES = ((64, 64), (128, 128), (128, 256), (256, 128))  # whose last waves the models are told of


@dataclass(frozen=True, kw_only=True)
class Product:
    """`batch` products of [m,k] by [k,n], with an entry for each kernel."""

    batch: Column
    m: Column
    n: Column
    k: Column
    input_bytes: Column  # of the first operand, which for a convolution is less than m by k
    aligned: Column  # whether every operand's rows are whole vectors
    multiplies_share: Column = 1.0  # under 1 for an algorithm that saves multiplications


def gemm_plan(sizes: dict[str, np.ndarray], rates: Rates) -> KernelPlan:
    batch, m, n, k = (sizes[axis] for axis in ("batch", "m", "n", "k"))
    vector = VECTOR_BYTES / rates.item_bytes
    product = Product(
        batch=batch,
        m=m,
        n=n,
        k=k,
        input_bytes=batch * m * k * rates.item_bytes,
        aligned=(k % vector == 0) & (n % vector == 0),
    )
    work, loops = tiled_work(product, rates)
    if rates.is_quantised:
        work = replace(work, serial_us=work.serial_us + _quantising_us(batch * m, k, rates))
    # Depth is in bytes, so that what is learned of one dtype carries over to another.
    knobs = {"batch": batch, "m": m, "n": n, "k": k * rates.item_bytes}
    return kernel_plan(work, rates, knobs, product_facts(product, rates), loops)


def tiled_work(product: Product, rates: Rates) -> tuple[KernelWork, tuple[Loop, ...]]:
    """The work of the fastest tile and split, and the loops of one of its blocks."""
    every_choice = _work(product, rates, *CHOICES.T[:, :, None])
    tile_m, tile_n, split = CHOICES[every_choice.time_us(rates).argmin(0)].T
    m, n, k = product.m, product.n, product.k
    step = STEP_BYTES / rates.item_bytes
    loops = (
        Loop("rows", "waves", ceil_div(m, tile_m), tile_m, m / round_up(m, tile_m)),
        Loop("columns", "rows", ceil_div(n, tile_n), tile_n, n / round_up(n, tile_n)),
        Loop("steps", "columns", ceil_div(k, split * step), split, k / round_up(k, split * step)),
    )
    return _work(product, rates, tile_m, tile_n, split), loops


def product_facts(product: Product, rates: Rates) -> dict[str, Column]:
    """What decides which kernel a library really takes, and how well that fills the GPU."""
    facts = {
        "alignment.m": alignment(product.m * rates.item_bytes),
        # In the tables only the narrowest layers have less than the widest alignment, which a model would confuse.
        "alignment.n": np.minimum(alignment(product.n * rates.item_bytes), VECTOR_BYTES),
        "alignment.k": np.minimum(alignment(product.k * rates.item_bytes), VECTOR_BYTES),
    }
    for name, values in (("input", product.m * product.k), ("weights", product.k * product.n)):
        facts[f"cached.{name}"] = product.batch * values * rates.item_bytes / rates.cache_capacity_bytes
    facts["cached.output"] = product.batch * product.m * product.n * rates.output_bytes / rates.cache_capacity_bytes
    for side in (16, 64, 256):
        facts[f"fill.m{side}"] = product.m / round_up(product.m, side)
    for tile_m, tile_n in COMMON_TILES:
        blocks = product.batch * ceil_div(product.m, tile_m) * ceil_div(product.n, tile_n)
        facts[f"last_wave.{tile_m}x{tile_n}"] = blocks / round_up(blocks, rates.gpu.units)
    return facts


def alignment(size_bytes: np.ndarray) -> np.ndarray:
    """The largest power of two that divides each size."""
    return np.gcd((size_bytes % WIDEST_ALIGNMENT).astype(int), WIDEST_ALIGNMENT)


def _quantising_us(rows: Column, columns: Column, rates: Rates) -> Column:
    if rates.dtype in WHOLE_SCALE_DTYPES:
        waiting_us: Column = WHOLE_SCALE_US
        reads = WHOLE_SCALE_READS
    else:
        waiting_us = LAUNCH_US + columns / ROW_VALUES_PER_US
        reads = 1
    return waiting_us + rows * columns * (reads * rates.output_bytes + rates.item_bytes) / rates.memory_bytes


def _work(product: Product, rates: Rates, tile_m: Column, tile_n: Column, split: Column) -> KernelWork:
    batch, m, n, k = product.batch, product.m, product.n, product.k
    units = rates.gpu.units
    row_tiles = ceil_div(m, tile_m)
    column_tiles = ceil_div(n, tile_n)
    blocks = batch * row_tiles * column_tiles * split
    waves = np.ceil(blocks / units)

    step = STEP_BYTES / rates.item_bytes
    steps = np.ceil(k * product.multiplies_share / (split * step))
    side = 2 * tile_m * tile_n / (tile_m + tile_n)
    unit_flops = rates.matrix_flops / units / np.hypot(1, (SMALL_TILE_SIDE / side) ** 1.5)
    compute_us = np.maximum(waves * 2 * tile_m * tile_n * step / unit_flops, STEP_CYCLES / rates.gpu.boost_mhz) * steps
    if rates.uses_tensor_cores:
        compute_us = compute_us * np.where(product.aligned, 1, MISALIGNED_SLOWDOWN)
    large_tiles = np.minimum(1, tile_m * tile_n / 128**2)
    block_cycles = BLOCK_CYCLES * (1 + (waves - 1) * (1 - HIDDEN_BLOCK_SHARE) * large_tiles)

    weight_bytes = batch * k * n * rates.weight_bytes
    output_bytes = batch * m * n * rates.output_bytes
    footprint_bytes = product.input_bytes + weight_bytes + output_bytes
    loaded_bytes = batch * m * k * rates.item_bytes * column_tiles + weight_bytes * row_tiles
    # The blocks of a wave share their loads. Later waves load again what the cache cannot keep.
    smaller_operand_bytes = np.minimum(product.input_bytes, weight_bytes) / batch
    wave_side = np.sqrt(units)
    again_bytes = np.maximum(loaded_bytes / wave_side - product.input_bytes - weight_bytes, 0)
    partial_sum_bytes = np.where(split > 1, 2 * split * batch * m * n * PARTIAL_SUM_BYTES, 0)
    multicast = np.clip(row_tiles * column_tiles / units, 1, rates.traits.multicast)
    reused_bytes = footprint_bytes if rates.warm else footprint_bytes + (WEIGHT_COPIES - 1) * weight_bytes
    missed_share = rates.miss_share(reused_bytes)
    work = KernelWork(
        blocks=blocks,
        compute_us=compute_us + (block_cycles - BLOCK_CYCLES) / rates.gpu.boost_mhz,
        l2_bytes=LOADED_SHARE * loaded_bytes / multicast + output_bytes,
        memory_bytes=footprint_bytes * missed_share + again_bytes * rates.miss_share(smaller_operand_bytes),
        first_miss_us=FIRST_MISS_US * missed_share,
        footprint_bytes=footprint_bytes,
        flops=2 * batch * m * n * k * product.multiplies_share,
    )
    reduction_us = np.where(split > 1, LAUNCH_US, 0) + partial_sum_bytes / rates.l2_bytes
    return replace(work, serial_us=BLOCK_CYCLES / rates.gpu.boost_mhz + reduction_us)
