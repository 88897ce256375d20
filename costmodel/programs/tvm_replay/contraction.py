"""What a stage that is tiled on several levels reads, and how a warp's addresses fall.

Logs do not say which axes index which operand, so that follows from the number of axes, as in TVM's own operators.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from costmodel.kernels.plan import Column, ceil_div

WARP = BANKS = 32
SECTOR_VALUES = 8
LARGEST_STRIDE = 4
BLOCK, VTHREAD, THREAD, OUTER, INNER = range(5)  # the levels of a spatial axis

Dimension = tuple[int | None, int | None]  # the spatial axis and the reduced one in its subscript


@dataclass(frozen=True)
class Contraction:
    spatial: list[list[Column]]  # five factors each
    reduced: list[list[Column]]  # three each
    operands: dict[str, list[Dimension]]
    stride: int

    @classmethod
    def of(cls, tilings: list[list[Column]], sizes: Sequence[int]) -> "Contraction":
        levels = max(map(len, tilings))
        # A CPU's tiling lacks the level of threads, and the middle one of a reduction.
        spatial = [_spread(factors, 5, THREAD) for factors in tilings if len(factors) == levels]
        reduced = [_spread(factors, 3, 1) for factors in tilings if len(factors) < levels]
        extents, windows = ([int(np.max(math.prod(axis))) for axis in axes] for axes in (spatial, reduced))
        operands = _operands(extents, len(reduced))
        sliding = [(extents[s], windows[r]) for s, r in operands["x"] if s is not None and r is not None]
        return cls(spatial, reduced, operands, _stride(sliding, sizes))

    def factors(self) -> dict[str, Column]:
        """Axes are counted from the innermost, which plays the same part in every operator."""
        return {
            f"{kind}{number}.{level}": factor
            for kind, axes in (("spatial", self.spatial), ("reduced", self.reduced))
            for number, axis in enumerate(axes[::-1])
            for level, factor in enumerate(axis)
        }

    def level(self, *levels: int) -> Column:
        return math.prod(axis[level] for axis in self.spatial for level in levels)

    def reduction(self, *levels: int) -> Column:
        return math.prod((axis[level] for axis in self.reduced for level in levels), start=1.0)

    def tile(self, operand: str, spatial: Sequence[int], reduced: Sequence[int]) -> list[Column]:
        """The shape of the box that these levels span."""
        shape = []
        for s, r in self.operands[operand]:
            across = 1 if s is None else math.prod(self.spatial[s][level] for level in spatial)
            along = 1 if r is None else math.prod(self.reduced[r][level] for level in reduced)
            shape.append((across - 1) * (1 if r is None else self.stride) + along)
        return shape

    def thread_values(self, operand: str, reduced: Sequence[int]) -> Column:
        """How many distinct values a thread reads over these levels of the reduction."""
        count = 1.0
        for (s, r), span in zip(self.operands[operand], self.tile(operand, (OUTER, INNER), reduced), strict=True):
            if s is not None and r is not None:
                taps = math.prod(self.reduced[r][level] for level in reduced)
                span = np.minimum(span, self.spatial[s][OUTER] * self.spatial[s][INNER] * taps)
            count = count * span * (1 if s is None else self.spatial[s][VTHREAD])
        return count

    def shared_access(self, operand: str) -> tuple[Column, Column]:
        """For the first warp: the distinct words that one read of the tile touches, and the most of them in a bank."""
        shape = self.tile(operand, (VTHREAD, THREAD, OUTER, INNER), (1, 2))
        words, first = _distinct(self._addresses(self.operands[operand], shape))
        rows = np.arange(len(words))[:, None] * BANKS
        by_bank = np.bincount((rows + words % BANKS)[first], minlength=len(words) * BANKS).reshape(-1, BANKS)
        return first.sum(1), by_bank.max(1)

    def store_sectors(self) -> Column:
        """How many sectors of the output one store of the first warp touches."""
        dimensions: list[Dimension] = [(s, None) for s in range(len(self.spatial))]
        addresses = self._addresses(dimensions, [math.prod(axis) for axis in self.spatial])
        return _distinct(addresses // SECTOR_VALUES)[1].sum(1)

    def _addresses(self, dimensions: list[Dimension], shape: list[Column]) -> np.ndarray:
        lane, starts = np.arange(WARP)[None], {}
        for s in reversed(range(len(self.spatial))):
            lane, place = np.divmod(lane, _whole(self.spatial[s][THREAD]))
            starts[s] = place * _whole(self.spatial[s][OUTER] * self.spatial[s][INNER])
        address = 0 * lane
        for (spatial, reduced), extent in zip(dimensions, shape, strict=True):
            start = 0 if spatial is None else starts[spatial] * (1 if reduced is None else self.stride)
            address = address * _whole(extent) + start
        return address


def contiguous(box: list[Column], whole: list[Column]) -> Column:
    """How many values of a box lie together in its row-major array."""
    run: Column = 1.0
    spans = True
    for extent, full in zip(box[::-1], whole[::-1], strict=True):
        run, spans = run * np.where(spans, extent, 1), spans & (extent >= full)
    return run


def _spread(factors: list[Column], count: int, missing: int) -> list[Column]:
    padded = [*factors[:missing], *[1.0] * (count - len(factors)), *factors[missing:]]
    return [*padded[: count - 1], math.prod(padded[count - 1 :])]


def _operands(extents: list[int], reductions: int) -> dict[str, list[Dimension]]:
    plain: list[Dimension] = [(s, None) for s in range(len(extents))]
    summed: list[Dimension] = [(None, r) for r in range(reductions)]
    if len(extents) not in (4, 5) or reductions not in (2, 3):
        return {"x": plain[:-1] + summed or plain, "w": plain[:-2] + summed + plain[-1:]}
    depthwise = reductions == 2
    if len(extents) == 4 and extents[1] == extents[2] != extents[3]:  # channels last
        return {"x": [plain[0], (1, 0), (2, 1), plain[3] if depthwise else summed[2]], "w": [*summed, plain[3]]}
    image: list[Dimension] = [(2, reductions - 2), (3, reductions - 1), *(plain[4:] if depthwise else [])]
    return {"x": [plain[0], plain[1] if depthwise else summed[0], *image], "w": [plain[1], *summed, *plain[4:]]}


def _stride(sliding: list[tuple[int, int]], sizes: Sequence[int]) -> int:
    """The largest at which two neighbouring numbers of the task, as an image's sides, give the output's."""
    for stride in range(LARGEST_STRIDE, 1, -1):
        for sides in itertools.pairwise(sizes):
            if len(sliding) == 2 and all(
                out > 1 and out in (ceil_div(side, stride), (side - window) // stride + 1)
                for side, (out, window) in zip(sides, sliding, strict=True)
            ):
                return stride
    return 1


def _whole(column: Column) -> np.ndarray:
    return np.asarray(column, np.int64).reshape(-1, 1)


def _distinct(addresses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ordered = np.sort(addresses, 1)
    return ordered, np.diff(ordered, prepend=-1) != 0
