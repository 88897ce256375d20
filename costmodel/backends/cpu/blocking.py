"""The cache blocks of a CPU GEMM. As in BLIS, `mc`, `nc` and `kc` are a block's rows, columns and depth."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from costmodel.backends.cpu.isas import LINE_VALUES
from costmodel.backends.cpu.threads import row_threads
from costmodel.kernels.lowering.contraction import Access
from costmodel.kernels.plan import Column, Loop, ceil_div, round_up
from costmodel.kernels.schedule import Knobs
from costmodel.tasks.symbols import is_symbolic

MIN_SPAN = 48  # below this, reading a filter row in place costs more in short loops than the copy that it saves


@dataclass(frozen=True, kw_only=True)
class Blocking:
    """The blocks that really run, for one schedule or an array of them. Plans and launches both read it.

    A kernel multiplies a[m, k] by b[n, k] in each batch. Its family decides what a and b are.
    """

    m: Column
    n: Column
    k: int
    batches: int
    thread_batches: Column  # the share of the busiest thread
    thread_rows: Column
    thread_columns: Column
    mc: Column
    nc: Column
    kc: Column
    span: Column  # no block of K crosses a multiple of this
    scratch_values: Column  # of each thread
    packed_values: Column = 0  # of b, if a first step packs it

    @property
    def k_blocks(self) -> Column:
        return self.k // self.span * ceil_div(self.span, self.kc)

    @property
    def row_blocks(self) -> Column:
        return ceil_div(self.thread_rows, self.mc)

    def thread_loops(self, knobs: Knobs) -> tuple[Loop, ...]:
        """The outermost loops of a plan."""
        return (
            Loop("batches", None, self.thread_batches, knobs["batch_threads"]),
            Loop("parallel_rows", "batches", row_threads(knobs), self.thread_rows),
            Loop("parallel_columns", "parallel_rows", knobs["column_threads"], self.thread_columns),
        )


def useful_sizes(sizes: Sequence[int], extent: int) -> list[int]:
    """The rising block sizes up to the first that covers the extent. Larger ones would give the same program."""
    useful = []
    for size in sizes:
        useful.append(size)
        if size >= extent:
            break
    return useful


def balanced(extent: Column, limit: Column, tile: Column) -> Column:
    """A block size in whole tiles that cuts the extent as often as `limit` would, but leaves no sliver at the end."""
    blocks = ceil_div(extent, limit)
    return round_up(ceil_div(extent, blocks), tile)


def depth_blocks(k: int, limit: Column, operands: Iterable[Access]) -> tuple[Column, Column]:
    """The (kc, span) that cut K into blocks of about `limit` values.

    A block that stays within a run of the operands, such as a filter's row, can be read in place. So blocks keep to
    the runs, unless these are short, or a block would hold two or more.
    """
    run = min((operand.run for operand in operands if operand.in_memory), default=0)
    span = k if is_symbolic(k) else np.where((run >= MIN_SPAN) & (limit < 2 * run), run, k)
    kc = np.minimum(balanced(span, limit, LINE_VALUES), span)
    return kc, span


def copy_stride(length: Column) -> Column:
    """How far apart copied rows lie, as in gemm.h: a line more than they need, so that they use other cache sets."""
    return round_up(length, LINE_VALUES) + LINE_VALUES
