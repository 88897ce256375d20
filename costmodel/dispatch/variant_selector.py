"""Chooses a variant from features of the input and of the device, in the style of Nitro. It answers in microseconds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

TREES, DEPTH, CUTS = 8, 7, 24
GOOD_ENOUGH = 0.98
MOST_DEVICE_FEATURES = 3
LEAST_GAIN = 0.01  # that a device feature must bring, in mean speed

Node = Any  # (feature, threshold, below, above), or a leaf's row in the table of scores


@dataclass(frozen=True)
class Observations:
    """On one device."""

    device: Mapping[str, float]
    inputs: np.ndarray  # a row of features for each
    speeds: np.ndarray  # for each input and variant, the best time over the variant's; NaN where it could not run


class Forest:
    """Randomised trees whose leaves hold every variant's mean speed, so that a mistake counts by what it costs.

    LightGBM needs a tree for each variant, and more time to answer once than a dispatch may take.
    """

    def __init__(self, features: np.ndarray, speeds: np.ndarray, seed: int = 0) -> None:
        self._random, self._leaves = np.random.default_rng(seed), list[np.ndarray]()
        self._trees = [self._grow(features, speeds, np.zeros(speeds.shape[1]), DEPTH) for _ in range(TREES)]
        self._scores = np.array(self._leaves)

    def ranking(self, features: Sequence[float]) -> list[int]:
        """The variants, the fastest first."""
        leaves = []
        for node in self._trees:
            while type(node) is tuple:
                node = node[2] if features[node[0]] <= node[1] else node[3]
            leaves.append(node)
        return np.add.reduce(self._scores.take(leaves, 0)).argsort(kind="stable").tolist()

    def _grow(self, features: np.ndarray, speeds: np.ndarray, inherited: np.ndarray, depth: int) -> Node:
        known, filled = ~np.isnan(speeds), np.nan_to_num(speeds)
        means = np.where(known.any(0), filled.sum(0) / known.sum(0).clip(1), inherited)
        varying = np.flatnonzero(np.ptp(features, axis=0) > 0)
        # Where one variant is nearly the best throughout, there is nothing left to decide.
        if depth and len(varying) and filled.min(0).max() < GOOD_ENOUGH:
            columns = self._random.choice(varying, CUTS)
            thresholds = features[self._random.integers(len(features), size=CUTS), columns]
            thresholds = np.where(thresholds < features.max(0)[columns], thresholds, features.min(0)[columns])
            below = features[:, columns] <= thresholds
            explained = sum(((s.T @ filled) ** 2 / (s.T @ (1.0 * known)).clip(1)).sum(1) for s in (below, ~below))
            cut = int(np.argmax(explained))
            column, side = int(columns[cut]), below[:, cut]
            middle = float(thresholds[cut] + features[~side, column].min()) / 2
            return column, middle, *(self._grow(features[s], speeds[s], means, depth - 1) for s in (side, ~side))
        self._leaves.append(-means)
        return len(self._leaves) - 1


class Selector:
    """One model for all devices. It keeps a device feature only if that helps on devices left out in turn."""

    def __init__(self, observed: Sequence[Observations], offered: Sequence[str] | None = None) -> None:
        """`offered` names the features that are known of the device that it will be asked about."""
        names = sorted(set.intersection(*(set(seen.device) for seen in observed), set(offered or observed[0].device)))
        names = [name for name in names if len({seen.device[name] for seen in observed}) > 1]
        self.device_features: list[str] = []
        if len(observed) == 2:  # one device left out leaves nothing to compare, and any feature tells the two apart
            self.device_features = sorted(
                names, key=lambda n: -abs(np.log(observed[0].device[n] / observed[1].device[n]))
            )[:1]
        elif names:
            best = _left_out_score(observed, [])
            for _ in range(min(MOST_DEVICE_FEATURES, len(names))):
                score, name = max((_left_out_score(observed, [*self.device_features, name]), name) for name in names)
                if score <= best + LEAST_GAIN:
                    break
                best, self.device_features = score, [*self.device_features, name]
        self.forest = _forest(observed, self.device_features)

    def device_row(self, device: Mapping[str, float]) -> tuple[float, ...]:
        return _device_row(device, self.device_features)


def _device_row(device: Mapping[str, float], names: Sequence[str]) -> tuple[float, ...]:
    return tuple(float(np.log(device[name])) for name in names)


def _forest(observed: Sequence[Observations], names: Sequence[str]) -> Forest:
    rows = [[*row, *_device_row(seen.device, names)] for seen in observed for row in seen.inputs]
    return Forest(np.array(rows, float), np.concatenate([seen.speeds for seen in observed]))


def _left_out_score(observed: Sequence[Observations], names: Sequence[str]) -> float:
    speeds = []
    for left_out in observed:
        forest, device = (
            _forest([seen for seen in observed if seen is not left_out], names),
            _device_row(left_out.device, names),
        )
        for row, measured in zip(left_out.inputs, left_out.speeds, strict=True):
            speeds.append(next(measured[at] for at in forest.ranking([*row, *device]) if not np.isnan(measured[at])))
    return float(np.mean(speeds))
