"""What the CUDA product families share: the grid of tiles, and splits of K."""

from collections.abc import Iterable
from dataclasses import dataclass

from collectors.device import Device
from costmodel.kernels.lowering.contraction import Contraction
from costmodel.kernels.plan import Column, ceil_div
from costmodel.kernels.schedule import Knobs, Schedule

SPLITS = (1, 2, 4, 8)
BAND = 8  # the rows of tiles that are walked together, unless a knob says otherwise
MOST_SPLIT_BLOCKS = 400  # with more, the device is full without splitting. The same on every device, like the space.
MOST_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class Grid:
    """For one schedule or an array of them. Plans and launches both read it."""

    batches: int
    tiles_m: Column
    tiles_n: Column
    k_steps: Column

    @classmethod
    def of(cls, product: Contraction, knobs: Knobs) -> "Grid":
        (m, n, k), down, across = product.mnk, knobs.get("cluster", 1), knobs.get("cluster_n", 1)
        tiles_m, tiles_n = ceil_div(m, knobs["bm"] * down) * down, ceil_div(n, knobs["bn"] * across) * across
        return cls(product.batches, tiles_m, tiles_n, ceil_div(k, knobs["bk"]))

    @property
    def tiles(self) -> Column:
        return self.batches * self.tiles_m * self.tiles_n


def with_splits(family: str, product: Contraction, kernels: Iterable[dict[str, int]]) -> list[Schedule]:
    schedules = []
    for knobs in kernels:
        grid = Grid.of(product, knobs)
        schedules += [
            Schedule.of(family, **knobs, splits=splits)
            for splits in SPLITS
            if (splits == 1 and grid.tiles <= MOST_BLOCKS)
            or (grid.tiles * splits <= MOST_SPLIT_BLOCKS and 2 * splits <= grid.k_steps)
        ]
    return schedules


def architecture(device: Device) -> str:
    return "-arch=sm_90a" if device.capability == 90 else f"-arch={device.arch}"


def contiguous_values(product: Contraction) -> int:
    """How many values of x lie together along K, which decides how wide a copy may be."""
    return product.x.image.channels if product.x.image else product.x.along_k.run
