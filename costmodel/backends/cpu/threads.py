"""How the threads of a CPU GEMM are laid out: over its batches, and over a grid of rectangles of its output."""

import numpy as np

from collectors.device import Device
from costmodel.kernels.plan import Column, ceil_div
from costmodel.kernels.schedule import Knobs

THREAD_DIVISORS = (1, 2, 8)  # a GEMM is offered the device's threads over each of these, and one thread
COLUMN_TILE_WEIGHT = 3  # what reading a tile of columns costs, in tiles of rows
SQUAREST_GRIDS = 2  # how many are offered


def thread_grids(device: Device, batches: int, row_tiles: int, column_tiles: int) -> list[dict[str, int]]:
    """The knobs `threads`, `batch_threads` and `column_threads` of some layouts that leave no thread without work."""
    grids = [{"threads": 1, "batch_threads": 1, "column_threads": 1}]
    for threads in sorted({device.units // divisor for divisor in THREAD_DIVISORS} - {0, 1}):
        max_batch_threads = max(count for count in _divisors(threads) if count <= batches)
        for batch_threads in sorted({1, max_batch_threads}):
            counts = _column_threads(
                threads // batch_threads, row_tiles, column_tiles, with_extremes=threads == device.units
            )
            for count in counts:
                grids.append({"threads": threads, "batch_threads": batch_threads, "column_threads": count})
    return grids


def row_threads(knobs: Knobs) -> Column:
    return knobs["threads"] // (knobs["batch_threads"] * knobs["column_threads"])


def largest_share(extent: Column, tile: Column, threads: Column) -> Column:
    """The most that any thread gets of an extent that is shared out in whole tiles."""
    return np.minimum(extent, ceil_div(ceil_div(extent, tile), threads) * tile)


def _column_threads(threads: int, row_tiles: int, column_tiles: int, with_extremes: bool) -> list[int]:
    """How many of one batch's threads may lie along the columns.

    Threads read least when their rectangles are near square. The extremes, with as many threads as possible along
    one axis, avoid repeating the packing.
    """

    def tiles_read(across: int) -> float:
        return row_tiles * across / threads + COLUMN_TILE_WEIGHT * column_tiles / across

    fitting = [across for across in _divisors(threads) if across <= column_tiles and threads // across <= row_tiles]
    chosen = set(sorted(fitting, key=tiles_read)[:SQUAREST_GRIDS])
    if with_extremes and fitting:
        chosen |= {fitting[0], fitting[-1]}
    return sorted(chosen)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
