"""The loop nest that steps build. A log does not hold the computation, so a loop is known only once a step names it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from costmodel.kernels.plan import Column, ceil_div

MOST_POSITIONS = 1000  # of stages in a program, or of loops in a stage


@dataclass(eq=False)
class NestLoop:
    extent: Column = None  # None if the log does not say
    mark: str = ""  # block, vthread, thread, parallel, vector or unroll


@dataclass(eq=False)
class Stage:
    """One tensor's computation."""

    loops: list[NestLoop] = field(default_factory=list)
    tilings: list[list[Column]] = field(default_factory=list)  # for each axis cut in three or more, or beside such
    host: "Stage | None" = None  # in whose loops it runs
    depth: Column = 0  # of its place there
    scope: str = "global"
    inlined: bool = False
    unroll: Column = None
    fill: Column = 1.0  # the share of its iterations that are not padding
    pipeline: Column = 1

    def loop(self, position: int) -> NestLoop:
        self.loops += [NestLoop() for _ in range(len(self.loops), checked(position) + 1)]
        return self.loops[position]

    def split(self, loop: NestLoop, factors: Sequence[Column]) -> list[NestLoop]:
        """A factor of None is what the others leave of the loop's extent."""
        given = math.prod(factor for factor in factors if factor is not None)
        rest = None if loop.extent is None else ceil_div(loop.extent, given)
        if rest is not None and any(factor is None for factor in factors):
            self.fill = self.fill * loop.extent / (rest * given)
        parts = [NestLoop(rest if factor is None else factor) for factor in factors]
        at = self.loops.index(loop)
        self.loops[at : at + 1] = parts
        return parts

    def fuse(self, loops: Sequence[NestLoop]) -> NestLoop:
        extents = [loop.extent for loop in loops]
        fused = NestLoop(None if any(extent is None for extent in extents) else math.prod(extents))
        at = self.loops.index(loops[0])
        self.loops[at : at + len(loops)] = [fused]
        return fused

    def reorder(self, loops: Sequence[NestLoop]) -> None:
        for at, loop in zip(sorted(map(self.loops.index, loops)), loops, strict=True):
            self.loops[at] = loop

    def extent(self, *marks: str) -> Column:
        """Of its loops with these marks, together. An unknown extent counts as 1."""
        known = [loop.extent for loop in self.loops if loop.mark in marks and loop.extent is not None]
        return math.prod(known, start=1.0)

    def root(self) -> "Stage":
        return self if self.host is None else self.host.root()


def checked(position: int) -> int:
    if not 0 <= position < MOST_POSITIONS:
        raise IndexError(f"a step names position {position}, and the limit is {MOST_POSITIONS}")
    return position


def as_extent(decision: Column) -> Column:
    return np.maximum(1.0, decision)
