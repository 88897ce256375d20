"""What the CUDA families share: the grid of tiles, splits of K, and the arguments that describe them."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass

from collectors.device import Device
from collectors.program import Argument, Pointer, Scratch, Value
from costmodel.kernels.family import image_fields
from costmodel.kernels.plan import Column, ceil_div
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.tasks.operators import Operator

SPLITS = (1, 2, 4, 8)
MOST_SPLIT_BLOCKS = 400  # with more, the device is full without splitting. The same on every device, like the space.
MOST_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class Grid:
    """For one schedule or an array of them. Plans and launches both read it."""

    tiles_m: Column
    tiles_n: Column
    k_steps: Column

    @classmethod
    def of(cls, task: Operator, knobs: Knobs) -> "Grid":
        (m, n, k), cluster = task.mnk, knobs.get("cluster", 1)
        return cls(ceil_div(m, knobs["bm"] * cluster) * cluster, ceil_div(n, knobs["bn"]), ceil_div(k, knobs["bk"]))

    @property
    def tiles(self) -> Column:
        return self.tiles_m * self.tiles_n


def with_splits(family: str, task: Operator, kernels: Iterable[dict[str, int]]) -> list[Schedule]:
    schedules = []
    for knobs in kernels:
        grid = Grid.of(task, knobs)
        schedules += [
            Schedule.of(family, **knobs, splits=splits)
            for splits in SPLITS
            if (splits == 1 and grid.tiles <= MOST_BLOCKS)
            or (grid.tiles * splits <= MOST_SPLIT_BLOCKS and 2 * splits <= grid.k_steps)
        ]
    return schedules


def architecture(device: Device) -> str:
    return "-arch=sm_90a" if device.capability == 90 else f"-arch={device.arch}"


def contiguous_values(task: Operator) -> int:
    """How many values of x lie together along K, which decides how wide a copy may be."""
    return task.input_shapes["x"][-1]


def trailing_arguments(task: Operator, schedule: Schedule) -> tuple[Argument, ...]:
    """The output, the split-K workspace and `Problem`: how every family's parameters end."""
    image = image_fields(task)
    splits = schedule["splits"]
    parked = Grid.of(task, schedule).tiles * splits if splits > 1 else 0
    return (
        Pointer(2),
        Scratch("partials", 4 * parked * schedule["bm"] * schedule["bn"]),
        Scratch("counters", 4 * MOST_SPLIT_BLOCKS * (splits > 1)),
        Value(struct.pack("12i", *task.mnk, splits, *image)),
    )
