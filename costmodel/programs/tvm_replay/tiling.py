"""TVM's multi-level tiling of a stage: the tiles of its operands, and how a warp's addresses fall.

Logs do not say which axes index which operand, so that follows from the number of axes, as in TVM's own operators.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from costmodel.backends.cuda.costs import SECTOR_BYTES, WARP_THREADS
from costmodel.kernels.plan import Column, ceil_div
from costmodel.programs.tvm_replay.nest import VALUE_BYTES

SHARED_BANKS = 32
SECTOR_VALUES = SECTOR_BYTES // VALUE_BYTES
MAX_STRIDE = 4  # of a convolution, where it has to be guessed
OPERANDS = ("x", "w")

# The levels of a spatial axis, outermost first, and those that a block's tile and a thread's contiguous tile span.
ALL_SPATIAL = range(5)
BLOCK, VTHREAD, THREAD, OUTER, INNER = ALL_SPATIAL
BLOCK_TILE = (VTHREAD, THREAD, OUTER, INNER)
THREAD_TILE = (OUTER, INNER)
# The levels of a reduced axis, and those that lie inside one step of the main loop.
ALL_REDUCED = range(3)
K_STEP, K_OUTER, K_INNER = ALL_REDUCED
ONE_STEP = (K_OUTER, K_INNER)


class Dimension(NamedTuple):
    """The axes that index one dimension of an operand. A sliding window has both."""

    spatial: int | None = None
    reduced: int | None = None


@dataclass(frozen=True)
class Tiling:
    spatial: list[list[Column]]  # for each axis, a factor on each of its levels
    reduced: list[list[Column]]
    operands: dict[str, list[Dimension]]
    stride: int  # of the sliding windows

    @classmethod
    def of(cls, splits: list[list[Column]], task_sizes: Sequence[int]) -> "Tiling":
        """From the factors of a stage's splits. The axes that are split on the most levels are the spatial ones."""
        levels = max(map(len, splits))
        # A CPU's tiling lacks the level of threads, and the middle one of a reduction.
        spatial = [_on_levels(factors, len(ALL_SPATIAL), THREAD) for factors in splits if len(factors) == levels]
        reduced = [_on_levels(factors, len(ALL_REDUCED), K_OUTER) for factors in splits if len(factors) < levels]
        spatial_extents = [_extent(axis) for axis in spatial]
        reduced_extents = [_extent(axis) for axis in reduced]
        operands = _guess_operands(spatial_extents, len(reduced))
        windows = [
            (spatial_extents[dimension.spatial], reduced_extents[dimension.reduced])
            for dimension in operands["x"]
            if dimension.spatial is not None and dimension.reduced is not None
        ]
        return cls(spatial, reduced, operands, _guess_stride(windows, task_sizes))

    def knobs(self) -> dict[str, Column]:
        """Every factor. Axes are counted from the innermost, which plays the same part in every operator."""
        knobs = {}
        for kind, axes in (("spatial", self.spatial), ("reduced", self.reduced)):
            for number, axis in enumerate(reversed(axes)):
                for level, factor in enumerate(axis):
                    knobs[f"{kind}{number}.{level}"] = factor
        return knobs

    def outputs(self, *levels: int) -> Column:
        """The product of all spatial axes' factors on these levels."""
        return math.prod(axis[level] for axis in self.spatial for level in levels)

    def terms(self, *levels: int) -> Column:
        """The product of all reduced axes' factors on these levels."""
        return math.prod((axis[level] for axis in self.reduced for level in levels), start=1.0)

    def tile(self, operand: str, spatial_levels: Sequence[int], reduced_levels: Sequence[int]) -> list[Column]:
        """The shape of the box of an operand that these levels span."""
        shape = []
        for dimension in self.operands[operand]:
            outputs = _span(self.spatial, dimension.spatial, spatial_levels)
            taps = _span(self.reduced, dimension.reduced, reduced_levels)
            shape.append((outputs - 1) * self._step(dimension) + taps)
        return shape

    def tile_bytes(self, operand: str, spatial_levels: Sequence[int], reduced_levels: Sequence[int]) -> Column:
        return float(VALUE_BYTES) * math.prod(self.tile(operand, spatial_levels, reduced_levels))

    def shape(self, operand: str) -> list[Column]:
        """The shape of the whole operand."""
        return self.tile(operand, ALL_SPATIAL, ALL_REDUCED)

    def thread_values(self, operand: str, reduced_levels: Sequence[int]) -> Column:
        """How many distinct values of an operand a thread reads over these levels of the reduction."""
        count = 1.0
        for dimension, side in zip(
            self.operands[operand], self.tile(operand, THREAD_TILE, reduced_levels), strict=True
        ):
            outputs = _span(self.spatial, dimension.spatial, THREAD_TILE)
            taps = _span(self.reduced, dimension.reduced, reduced_levels)
            read = np.minimum(side, outputs * taps)  # windows that are narrower than their stride skip values
            count = count * read * _span(self.spatial, dimension.spatial, [VTHREAD])
        return count

    def shared_access(self, operand: str) -> tuple[Column, Column]:
        """For the first warp: the distinct words that one read of the tile touches, and the most of them in a bank."""
        addresses = self._warp_addresses(self.operands[operand], self.tile(operand, BLOCK_TILE, ONE_STEP))
        words, is_new = _sorted_with_firsts(addresses)
        # Each program gets its own run of banks, so that one count serves them all.
        programs = len(words)
        banks = np.arange(programs)[:, None] * SHARED_BANKS + words % SHARED_BANKS
        words_by_bank = np.bincount(banks[is_new], minlength=programs * SHARED_BANKS).reshape(-1, SHARED_BANKS)
        return is_new.sum(1), words_by_bank.max(1)

    def store_sectors(self) -> Column:
        """How many sectors of the output one store of the first warp touches."""
        dimensions = [Dimension(spatial=axis) for axis in range(len(self.spatial))]
        addresses = self._warp_addresses(dimensions, [math.prod(axis) for axis in self.spatial])
        _, is_new = _sorted_with_firsts(addresses // SECTOR_VALUES)
        return is_new.sum(1)

    def _step(self, dimension: Dimension) -> int:
        """How far the next output moves along this dimension."""
        return 1 if dimension.reduced is None else self.stride

    def _warp_addresses(self, dimensions: list[Dimension], shape: list[Column]) -> np.ndarray:
        """Where each lane of the first warp starts in a row-major array, with a row for each program."""
        lane = np.arange(WARP_THREADS)[None]
        first_outputs = {}
        for axis in reversed(range(len(self.spatial))):
            lane, thread = np.divmod(lane, _as_rows(self.spatial[axis][THREAD]))
            first_outputs[axis] = thread * _as_rows(_span(self.spatial, axis, THREAD_TILE))
        address = np.zeros_like(lane)
        for dimension, extent in zip(dimensions, shape, strict=True):
            address = address * _as_rows(extent)
            if dimension.spatial is not None:
                address = address + first_outputs[dimension.spatial] * self._step(dimension)
        return address


def contiguous_values(box: list[Column], array_shape: list[Column]) -> Column:
    """How many values of a box lie together in its row-major array."""
    run: Column = 1.0
    inner_sides_are_whole = True
    for side, whole_side in zip(reversed(box), reversed(array_shape), strict=True):
        run = run * np.where(inner_sides_are_whole, side, 1)
        inner_sides_are_whole = inner_sides_are_whole & (side >= whole_side)
    return run


def _span(axes: list[list[Column]], axis: int | None, levels: Sequence[int]) -> Column:
    """The product of one axis's factors on these levels, or 1 for no axis."""
    if axis is None:
        return 1
    return math.prod(axes[axis][level] for level in levels)


def _extent(factors: list[Column]) -> int:
    """The extent of an axis. Padding may make the programs differ, and then the largest counts."""
    return int(np.max(math.prod(factors)))


def _on_levels(factors: list[Column], levels: int, missing_level: int) -> list[Column]:
    """Exactly so many factors: ones stand for those that are missing, and any extra ones join the innermost."""
    ones = [1.0] * (levels - len(factors))
    padded = [*factors[:missing_level], *ones, *factors[missing_level:]]
    return [*padded[: levels - 1], math.prod(padded[levels - 1 :])]


def _guess_operands(spatial_extents: list[int], reduced_axes: int) -> dict[str, list[Dimension]]:
    """Takes four or five spatial axes with two or three reduced ones for a convolution, and all else for a GEMM."""
    spatial = [Dimension(spatial=axis) for axis in range(len(spatial_extents))]
    reduced = [Dimension(reduced=axis) for axis in range(reduced_axes)]
    if len(spatial) not in (4, 5) or reduced_axes not in (2, 3):
        x = spatial[:-1] + reduced  # [..., m, k]
        w = spatial[:-2] + reduced + spatial[-1:]  # [..., k, n]
        return {"x": x or spatial, "w": w}

    depthwise = reduced_axes == 2
    channels_last = len(spatial) == 4 and spatial_extents[1] == spatial_extents[2] != spatial_extents[3]
    if channels_last:  # the output is NHWC, and the reduction runs over the taps and then the channels
        channels = spatial[3] if depthwise else reduced[2]
        return {"x": [spatial[0], Dimension(1, 0), Dimension(2, 1), channels], "w": [*reduced, spatial[3]]}

    # The output is NCHW, or NCHWc with a block of channels last. The reduction ends with the taps.
    windows = [Dimension(2, reduced_axes - 2), Dimension(3, reduced_axes - 1)]
    channel_block = spatial[4:]
    w = [spatial[1], *reduced, *channel_block]
    if depthwise:
        return {"x": [spatial[0], spatial[1], *windows, *channel_block], "w": w}
    return {"x": [spatial[0], reduced[0], *windows], "w": w}


def _guess_stride(windows: list[tuple[int, int]], task_sizes: Sequence[int]) -> int:
    """The largest stride at which two neighbouring numbers of the task, taken as an image's sides, give the output's.

    Args:
        windows: For the rows and for the columns, the number of outputs and of taps.
    """
    if len(windows) != 2:
        return 1
    for stride in range(MAX_STRIDE, 1, -1):
        for sides in itertools.pairwise(task_sizes):
            if all(_gives(side, stride, *window) for side, window in zip(sides, windows, strict=True)):
                return stride
    return 1


def _gives(side: int, stride: int, outputs: int, taps: int) -> bool:
    with_padding = ceil_div(side, stride)
    without_padding = (side - taps) // stride + 1
    return outputs > 1 and outputs in (with_padding, without_padding)


def _as_rows(column: Column) -> np.ndarray:
    """Whole numbers with a row for each program, to broadcast against a warp's lanes."""
    return np.asarray(column, np.int64).reshape(-1, 1)


def _sorted_with_firsts(addresses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row sorted, and whether each address is the first of its value there."""
    ordered = np.sort(addresses, 1)
    return ordered, np.diff(ordered, prepend=-1) != 0
