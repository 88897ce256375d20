"""What the CPU families share: instruction sets, threads, cache blocks and the launch."""

import struct
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from collectors.device import Device
from collectors.program import Launch, Pointer, Scratch, Source, Value
from costmodel.kernels.family import defines, device_code, image_fields
from costmodel.kernels.plan import Column, Loop, ceil_div, round_up
from costmodel.tasks.operators import Conv2d, Operator


class Isa(NamedTuple):
    lanes: int
    registers: int
    options: tuple[str, ...]


ISAS = {
    "avx512": Isa(16, 32, ("-mavx512f", "-mavx2", "-mfma")),
    "avx2": Isa(8, 16, ("-mavx2", "-mfma")),
    "portable": Isa(4, 16, ()),
}
SHORTEST_SPAN = 48  # below this, reading a filter row in place costs more in short loops than the copy that it saves


def isa_column(isa: Column, field: str) -> Column:
    if isinstance(isa, str):
        return getattr(ISAS[isa], field)
    return sum(np.where(isa == name, getattr(facts, field), 0) for name, facts in ISAS.items())


def is_image(task: Operator) -> bool:
    """Whether x needs the im2col view. A dense 1x1 convolution is a plain product."""
    return isinstance(task, Conv2d) and (task.filter, task.stride, task.padding) != (1, 1, 0)


def thread_grids(device: Device, row_tiles: int, column_tiles: int) -> list[tuple[int, int]]:
    """Each (threads, how many of them lie side by side) that leaves no thread without work."""
    grids = [(1, 1)]
    for threads in sorted({device.units, device.units // 2, device.units // 8} - {0, 1}):
        fitting = [
            (threads, across)
            for across in range(1, threads + 1)
            if threads % across == 0 and across <= column_tiles and threads // across <= row_tiles
        ]
        # Threads read least when their rectangles are near square; the extremes avoid repeating the packing.
        squarest = sorted(fitting, key=lambda grid: row_tiles * grid[1] / threads + 3 * column_tiles / grid[1])
        grids += sorted({*squarest[:2], *(fitting[:1] + fitting[-1:] if threads == device.units else [])})
    return grids


def useful_sizes(sizes: tuple[int, ...], extent: int) -> list[int]:
    """Block sizes up to the first that covers the extent; larger ones would give the same program."""
    return [size for size, smaller in zip(sizes, (0, *sizes), strict=False) if smaller < extent]


def share(extent: Column, tile: Column, parts: Column) -> Column:
    """The most that any thread gets of an extent."""
    return np.minimum(extent, ceil_div(ceil_div(extent, tile), parts) * tile)


def balanced(extent: Column, limit: Column, tile: Column) -> Column:
    """A block size that cuts the extent as often as `limit` would, but leaves no sliver at the end."""
    return round_up(ceil_div(extent, ceil_div(extent, limit)), tile)


@dataclass(frozen=True, kw_only=True)
class Blocking:
    """The blocks that really run, for one schedule or an array of them. Plans and launches both read it."""

    row_parts: Column
    column_parts: Column
    rows: Column  # of the busiest thread
    columns: Column
    mc: Column
    nc: Column
    kc: Column
    span: Column
    scratch_values: Column  # per thread

    def thread_loops(self) -> tuple[Loop, Loop]:
        return Loop("parallel_rows", None, self.row_parts, self.rows), Loop(
            "parallel_columns", "parallel_rows", self.column_parts, self.columns
        )

    def k_blocks(self, task: Operator) -> Column:
        return task.mnk[2] // self.span * ceil_div(self.span, self.kc)


def depth_blocks(task: Operator, limit: Column) -> tuple[Column, Column]:
    """(kc, span). Blocks that stay within a filter row can be read from the image in place."""
    span: Column = task.mnk[2]
    if isinstance(task, Conv2d) and (run := task.filter * task.channels) >= SHORTEST_SPAN:
        span = np.where(limit < 2 * run, run, span)
    return np.minimum(balanced(span, limit, 16), span), span


def copy_stride(kc: Column) -> Column:
    return round_up(kc, 16) + 16


@cache
def source(file: str, isa: str, **knobs: int) -> Source:
    text = defines({"lanes": ISAS[isa].lanes, **knobs}) + device_code("cpu/common.h", f"cpu/{file}")
    return Source("c", text, ("-ffp-contract=fast", *ISAS[isa].options))


def launch(task: Operator, blocks: Blocking, pack: int) -> Launch:
    image = image_fields(task if is_image(task) else None)
    scratch_values = int(round_up(blocks.scratch_values, 16))
    sizes = [blocks.mc, blocks.nc, blocks.kc, blocks.span, pack, blocks.row_parts, blocks.column_parts, scratch_values]
    problem = struct.pack("19q", *task.mnk, *image, *map(int, sizes))
    scratch = Scratch("blocks", 4 * scratch_values * int(blocks.row_parts * blocks.column_parts))
    return Launch((Pointer(0), Pointer(1), Pointer(2), scratch, Value(problem)))
