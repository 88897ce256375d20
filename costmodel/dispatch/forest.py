"""A small random forest that ranks variants in microseconds.

LightGBM needs a tree for each variant, and more time to answer once than a dispatch may take.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

TREES = 8
MAX_DEPTH = 7
SPLITS_TRIED = 24  # at each node
SETTLED_SPEED = 0.98  # where one variant is at least this fast on every input, there is nothing left to decide

# A split is (feature, threshold, node below, node above), and a leaf is its row in the table of speeds. Plain tuples
# are the quickest to walk.
TreeNode = Any


class Forest:
    """Its leaves hold every variant's mean speed, so that a mistake counts by what it costs.

    `features` and `speeds` have a row for each input. A speed is NaN where that variant could not run.
    """

    def __init__(self, features: np.ndarray, speeds: np.ndarray, seed: int = 0) -> None:
        self._random = np.random.default_rng(seed)
        self._leaves: list[np.ndarray] = []
        self._trees = [self._grow(features, speeds, np.zeros(speeds.shape[1]), MAX_DEPTH) for _ in range(TREES)]
        self._negated_speeds = -np.array(self._leaves)

    def ranking(self, features: Sequence[float]) -> list[int]:
        """The variants' columns, the fastest first."""
        leaves = []
        for node in self._trees:
            while type(node) is tuple:
                feature, threshold, below, above = node
                node = below if features[feature] <= threshold else above
            leaves.append(node)
        return np.add.reduce(self._negated_speeds.take(leaves, 0)).argsort(kind="stable").tolist()

    def _grow(self, features: np.ndarray, speeds: np.ndarray, parent_means: np.ndarray, depth: int) -> TreeNode:
        ran = ~np.isnan(speeds)
        filled = np.nan_to_num(speeds)
        means = np.where(ran.any(0), filled.sum(0) / ran.sum(0).clip(1), parent_means)
        varying = np.flatnonzero(np.ptp(features, axis=0) > 0)
        if depth == 0 or not len(varying) or filled.min(0).max() >= SETTLED_SPEED:
            self._leaves.append(means)
            return len(self._leaves) - 1
        feature, below = self._best_split(features, varying, filled, ran)
        threshold = float(features[below, feature].max() + features[~below, feature].min()) / 2
        node_below = self._grow(features[below], speeds[below], means, depth - 1)
        node_above = self._grow(features[~below], speeds[~below], means, depth - 1)
        return feature, threshold, node_below, node_above

    def _best_split(
        self, features: np.ndarray, varying: np.ndarray, speeds: np.ndarray, ran: np.ndarray
    ) -> tuple[int, np.ndarray]:
        """Of some random splits, the one that explains most of the speeds: its feature, and the rows below it."""
        columns = self._random.choice(varying, SPLITS_TRIED)
        thresholds = features[self._random.integers(len(features), size=SPLITS_TRIED), columns]
        # A split at the largest value would leave nothing above it.
        thresholds = np.where(thresholds < features.max(0)[columns], thresholds, features.min(0)[columns])
        below = features[:, columns] <= thresholds
        explained = np.zeros(SPLITS_TRIED)
        for side in (below, ~below):
            sums = side.T @ speeds
            counts = side.T @ ran.astype(float)
            explained += (sums**2 / counts.clip(1)).sum(1)
        best = int(np.argmax(explained))
        return int(columns[best]), below[:, best]
