"""The loop nest that TVM's steps build.

A log does not hold the computation, so a stage or a loop is known only once a step names it. Extents are arrays, with
an entry for each program that is replayed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from costmodel.kernels.plan import Column, ceil_div

MAX_POSITIONS = 1000  # of stages in a program, or of loops in a stage
VALUE_BYTES = 4  # logs state no dtype, so every value counts as a float32
MAX_UNROLL_RATIO = 2  # the model is told of none larger


@dataclass(eq=False)
class TvmLoop:
    extent: Column = None  # None if the log does not say
    annotation: str = ""  # block, vthread, thread, parallel, vector or unroll. Empty for a serial loop


@dataclass(eq=False)
class TvmStage:
    """The computation of one tensor: a stage to Ansor, and a block to MetaSchedule."""

    loops: list[TvmLoop] = field(default_factory=list)
    tilings: list[list[Column]] = field(default_factory=list)  # the factors of each split that the tuner chose
    host: "TvmStage | None" = None  # the stage in whose loops it is computed
    depth: Column = 0  # how many of the host's loops lie around it
    scope: str = "global"
    inlined: bool = False
    unroll: Column = None  # up to how many steps its loops are unrolled, if the log says
    fill: Column = 1.0  # the share of its iterations that are not padding
    pipeline_stages: Column = 1

    def loop(self, position: int) -> TvmLoop:
        """The loop at this position. Those that no step has named yet are added."""
        check_position(position)
        while len(self.loops) <= position:
            self.loops.append(TvmLoop())
        return self.loops[position]

    def split(self, loop: TvmLoop, factors: Sequence[Column]) -> list[TvmLoop]:
        """Replaces a loop by one for each factor. A factor of None is what the others leave of the extent."""
        given = math.prod(factor for factor in factors if factor is not None)
        rest = None
        if loop.extent is not None and any(factor is None for factor in factors):
            rest = ceil_div(loop.extent, given)
            self.fill = self.fill * loop.extent / (rest * given)
        parts = [TvmLoop(rest if factor is None else factor) for factor in factors]
        position = self.loops.index(loop)
        self.loops[position : position + 1] = parts
        return parts

    def fuse(self, loops: Sequence[TvmLoop]) -> TvmLoop:
        """Replaces neighbouring loops by one."""
        fused = TvmLoop()
        if all(loop.extent is not None for loop in loops):
            fused.extent = math.prod(loop.extent for loop in loops)
        position = self.loops.index(loops[0])
        self.loops[position : position + len(loops)] = [fused]
        return fused

    def reorder(self, loops: Sequence[TvmLoop]) -> None:
        """Puts these loops in this order, into the positions that they hold now."""
        positions = sorted(self.loops.index(loop) for loop in loops)
        for position, loop in zip(positions, loops, strict=True):
            self.loops[position] = loop

    def extent(self, *annotations: str) -> Column:
        """The product of the extents of its loops with these annotations. An unknown extent counts as 1."""
        known = [loop.extent for loop in self.loops if loop.annotation in annotations and loop.extent is not None]
        return math.prod(known, start=1.0)

    def root(self) -> "TvmStage":
        """The stage whose kernel it runs in."""
        return self if self.host is None else self.host.root()

    @property
    def unroll_steps(self) -> Column:
        return 0 if self.unroll is None else self.unroll

    def unroll_ratio(self, steps: Column) -> Column:
        """The unrolling limit over the steps of some loops. From about 1 on, they are unrolled whole."""
        return np.minimum(MAX_UNROLL_RATIO, (1 + self.unroll_steps) / steps)


def check_position(position: int) -> None:
    """Refuses a position for which a damaged log would have us build a huge list."""
    if not 0 <= position < MAX_POSITIONS:
        raise IndexError(f"a step names position {position}, and the limit is {MAX_POSITIONS}")


def as_extent(decision: Column) -> Column:
    return np.maximum(1.0, decision)
