"""What schedules lower to, as the cost models see it.

A plan covers many schedules of one family at once: every number in it is an array with an entry for each, or a scalar
that they share. That is what makes a whole space cheap to rank.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from costmodel.kernels.schedule import Knobs

Column = Any  # an array with a number for each schedule, or one number for them all


@dataclass(frozen=True)
class Loop:
    name: str
    inside: str | None  # the name of the enclosing loop
    trips: Column
    step: Column  # how far one trip advances along its axis
    fill: Column = 1.0  # the share of its work that is not padding


@dataclass(frozen=True)
class Storage:
    name: str
    size_bytes: Column
    capacity_bytes: Column  # of the memory level that it is meant to stay in
    reuse: Column = 1.0  # reads for each write


@dataclass(frozen=True)
class Operation:
    name: str
    inside: str | None
    reads: dict[str, Column]  # bytes from each storage, over the whole program
    writes: dict[str, Column]
    time_us: Column  # if nothing overlapped it


@dataclass(frozen=True, kw_only=True)
class Plan:
    knobs: Knobs
    time_us: Column  # the analytic estimate
    facts: dict[str, Column]  # positive, and relative to the device where they can be
    loops: tuple[Loop, ...] = ()
    storage: tuple[Storage, ...] = ()
    operations: tuple[Operation, ...] = ()
    kernels: tuple["Kernel", ...] = ()  # of a chain: those that are timed, in the order that they run


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One kernel of a chain."""

    family: str
    plan: Plan
    rough_cost: float = 0  # as its stage has
    received_bytes: dict[int, int] = field(default_factory=dict)  # from each earlier kernel, by its position
    received_share: float = 0  # of all the bytes that it reads
    passes_on: bool = False  # whether its output is a later kernel's input, and not the task's result


def ceil_div(a: Column, b: Column) -> Column:
    return -(-a // b)


def round_up(a: Column, multiple: Column) -> Column:
    return ceil_div(a, multiple) * multiple


def overlapped(*times: Column) -> Column:
    """The time of work that mostly overlaps: a little over its longest part."""
    return sum(np.asarray(time, float) ** 3 for time in times) ** (1 / 3)


def knob_plan(knobs: Knobs) -> Plan:
    """The plan of a program of which only the knobs are known. Its estimate is constant, so it ranks nothing."""
    return Plan(knobs=knobs, time_us=1.0, facts={})
