"""Encoded programs with their labels, and the lists of them that a training step draws."""

import hashlib
import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from costmodel.models.structure import Arrays

LIST_LENGTH = 16  # programs of one group that are ranked against each other
FAST_POWER = 4  # half of each list is drawn in proportion to (best time / time) ** this, and half uniformly
FULL_GROUP_PROGRAMS = 200  # a group with fewer programs is drawn less often


@dataclass(frozen=True, kw_only=True)
class Examples:
    """The programs of several groups, one group after another. A group is one task on one device."""

    arrays: Arrays
    log_estimate: np.ndarray
    log_latency: np.ndarray
    fold: np.ndarray
    bounds: np.ndarray  # the row at which each group starts, and then the number of rows
    group_weights: np.ndarray | None = None  # how often each group is drawn, if not by its size
    ranked: bool = True  # as the groups are; if not, every program counts alike, and a list has any of them

    def __len__(self) -> int:
        return len(self.log_latency)

    def draw_lists(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Returns row numbers as `[list, position]`. The programs of a ranked list belong to one group."""
        if not self.ranked:
            return self._draw_unranked((count, LIST_LENGTH), random)
        weights = self.group_weights
        if weights is None:
            weights = np.minimum(np.diff(self.bounds), FULL_GROUP_PROGRAMS)
        groups = random.choice(len(weights), (count, 1), p=weights / weights.sum())
        rows = np.searchsorted(self._cumulative_chances, groups + random.random((count, LIST_LENGTH)))
        return rows.clip(self.bounds[groups], self.bounds[groups + 1] - 1)  # rounding may cross a group's edge

    def _draw_unranked(self, shape: tuple[int, int], random: np.random.Generator) -> np.ndarray:
        if self.group_weights is None:
            return random.integers(len(self), size=shape)
        groups = random.choice(len(self.group_weights), shape, p=self.group_weights / self.group_weights.sum())
        return random.integers(self.bounds[groups], self.bounds[groups + 1])

    def digest(self) -> str:
        """Identifies the data, so that a checkpoint is resumed only on the same."""
        digest = hashlib.sha256()
        for array in (*self.arrays.values(), self.log_latency, self.fold, self.bounds):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    @cached_property
    def _cumulative_chances(self) -> np.ndarray:
        """The running sum of each program's chance within its group, so group g owns the interval from g to g + 1."""
        chances = []
        for start, end in itertools.pairwise(self.bounds):
            log_latency = self.log_latency[start:end]
            speed = np.exp(FAST_POWER * (log_latency.min() - log_latency))
            chances.append((speed / speed.sum() + 1 / len(speed)) / 2)
        return np.cumsum(np.concatenate(chances))
