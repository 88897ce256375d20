"""What the CPU's product families share: threads, cache blocks and the launch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from collectors.device import Device
from collectors.program import Launch, Pointer, Program, Scratch, Step, Value
from costmodel.backends.cpu import sources
from costmodel.kernels.codegen.frame import Frame
from costmodel.kernels.lowering.contraction import Access
from costmodel.kernels.plan import Column, Loop, ceil_div, round_up
from costmodel.kernels.schedule import Knobs, Schedule

SHORTEST_SPAN = 48  # below this, reading a filter row in place costs more in short loops than the copy that it saves


def thread_grids(device: Device, batches: int, row_tiles: int, column_tiles: int) -> list[dict[str, int]]:
    """Each way to lay out threads that leaves none without work."""
    grids = [(1, 1, 1)]
    for threads in sorted({device.units, device.units // 2, device.units // 8} - {0, 1}):
        divisors = [count for count in range(1, threads + 1) if threads % count == 0]
        for deep in sorted({1, max(count for count in divisors if count <= batches)}):
            each = threads // deep
            fitting = [
                across
                for across in divisors
                if each % across == 0 and across <= column_tiles and each // across <= row_tiles
            ]
            # Threads read least when their rectangles are near square; the extremes avoid repeating the packing.
            squarest = sorted(fitting, key=lambda across: row_tiles * across / each + 3 * column_tiles / across)
            chosen = {*squarest[:2], *(fitting[:1] + fitting[-1:] if threads == device.units else [])}
            grids += [(threads, deep, across) for across in sorted(chosen)]
    return [dict(zip(("threads", "batch_threads", "column_threads"), grid, strict=True)) for grid in grids]


def row_threads(knobs: Knobs) -> Column:
    return knobs["threads"] // (knobs["batch_threads"] * knobs["column_threads"])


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

    sizes: tuple[Column, Column, Column, int]  # the rows of a and of b, K, and the batches
    batches: Column  # of the busiest thread
    rows: Column
    columns: Column
    mc: Column
    nc: Column
    kc: Column
    span: Column
    scratch_values: Column  # per thread
    packed_values: Column = 0

    def thread_loops(self, knobs: Knobs) -> tuple[Loop, ...]:
        return (
            Loop("batches", None, self.batches, knobs["batch_threads"]),
            Loop("parallel_rows", "batches", row_threads(knobs), self.rows),
            Loop("parallel_columns", "parallel_rows", knobs["column_threads"], self.columns),
        )

    @property
    def k_blocks(self) -> Column:
        return self.sizes[2] // self.span * ceil_div(self.span, self.kc)


def depth_blocks(k: int, run: Column, limit: Column) -> tuple[Column, Column]:
    """(kc, span). Blocks that stay within a run, such as a filter's row, can be read in place."""
    span = np.where((run >= SHORTEST_SPAN) & (limit < 2 * run), run, k)
    return np.minimum(balanced(span, limit, 16), span), span


def run_in_place(access: Access) -> int:
    return access.run if access.in_memory else 0


def copy_stride(length: Column) -> Column:
    return round_up(length, 16) + 16


def program(
    frame: Frame,
    generated: str,
    files: Sequence[str],
    knobs: Mapping[str, object],
    schedule: Schedule,
    blocks: Blocking,
    packs: set[str],
) -> Program:
    """`packs` names the tensors that a first step packs, if there is one. It runs once if they are all frozen."""
    scratch_values = int(round_up(blocks.scratch_values, 16))
    parts = schedule["batch_threads"], row_threads(schedule), schedule["column_threads"]
    sizes = [
        *blocks.sizes,
        blocks.mc,
        blocks.nc,
        blocks.kc,
        blocks.span,
        schedule.get("pack", 0),
        *parts,
        scratch_values,
    ]
    problem, fixed = sources.problem(sizes, schedule.fixed)
    source, tensors = sources.source(frame, generated, files, schedule["isa"], {**knobs, **fixed}), frame.stage.tensors
    scratch = Scratch("blocks", 4 * scratch_values * schedule["threads"])
    packed = Scratch("packed", 4 * int(blocks.packed_values), zeroed=False)
    steps = [Step(source, Launch((problem, Value(b"\0"), scratch, packed, *frame.arguments())))]
    if packs:
        read = (
            Value(b"") if isinstance(a, Pointer) and tensors[a.buffer].name not in packs else a
            for a in frame.arguments()
        )
        once = all(tensor.frozen for tensor in tensors if tensor.name in packs)
        steps.insert(
            0, Step(source, Launch((problem, Value(b"\1"), replace(scratch, name="packing"), packed, *read), once=once))
        )
    return Program(tuple(steps))
