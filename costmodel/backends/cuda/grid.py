"""The grid of output tiles of a CUDA GEMM, and the splits of K that are offered for it."""

from collections.abc import Iterable
from dataclasses import dataclass

from costmodel.kernels.lowering.contraction import Contraction
from costmodel.kernels.plan import Column, ceil_div
from costmodel.kernels.schedule import Knobs, Schedule

SPLITS = (1, 2, 4, 8)
BAND = 8  # the rows of tiles that are walked together to share operands in L2, unless a knob says otherwise
MAX_BLOCKS = 2**31 - 1  # CUDA's limit on a grid
# With more blocks, a device is full without splitting. The limit is the same on every device, as the space is.
MAX_SPLIT_BLOCKS = 400
MIN_STEPS_PER_SPLIT = 2


@dataclass(frozen=True)
class Grid:
    """Counts of tiles and of steps along K, for one schedule or an array of them. Plans and launches both read it."""

    batches: int
    tiles_m: Column
    tiles_n: Column
    k_steps: Column

    @classmethod
    def of(cls, gemm: Contraction, knobs: Knobs) -> "Grid":
        """Rounds the tiles up to whole clusters."""
        m, n, k = gemm.mnk
        cluster_m = knobs.get("cluster", 1)
        cluster_n = knobs.get("cluster_n", 1)
        return cls(
            batches=gemm.batches,
            tiles_m=ceil_div(m, knobs["bm"] * cluster_m) * cluster_m,
            tiles_n=ceil_div(n, knobs["bn"] * cluster_n) * cluster_n,
            k_steps=ceil_div(k, knobs["bk"]),
        )

    @property
    def tiles(self) -> Column:
        return self.batches * self.tiles_m * self.tiles_n


def with_splits(family: str, gemm: Contraction, kernels: Iterable[dict[str, int]]) -> list[Schedule]:
    """A schedule for each kernel and each number of splits of K that is offered for it."""
    schedules = []
    for knobs in kernels:
        for splits in _offered_splits(Grid.of(gemm, knobs)):
            schedules.append(Schedule.of(family, **knobs, splits=splits))
    return schedules


def _offered_splits(grid: Grid) -> list[int]:
    if grid.tiles > MAX_BLOCKS:
        return []
    max_splits = min(MAX_SPLIT_BLOCKS // grid.tiles, grid.k_steps // MIN_STEPS_PER_SPLIT)
    return [splits for splits in SPLITS if splits == 1 or splits <= max_splits]
