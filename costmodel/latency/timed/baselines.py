"""What the predictions of whole networks are compared with."""

from collections.abc import Sequence

import lightgbm
import numpy as np
import pandas as pd

from costmodel.latency.folded_graph import SHAPE_FEATURES
from costmodel.latency.timed.networks import TimedNetwork
from costmodel.models.library.boards import roofline_baseline_us

TREES = 300
TREE_SETTINGS = {
    "objective": "l1",
    "learning_rate": 0.05,
    "num_leaves": 15,
    "min_data_in_leaf": 10,
    "feature_fraction": 0.5,
    "verbosity": -1,
}


def roofline_us(network: TimedNetwork) -> float:
    """The sum of its launches' roofline baselines."""
    return float(_roofline_parts_us(network).sum())


def trees_us(training: Sequence[TimedNetwork], test: Sequence[TimedNetwork], seed: int) -> np.ndarray:
    """LightGBM on the roofline's residual, from each kind of launch's share of the time and their mean shapes."""
    networks = [*training, *test]
    features = pd.DataFrame(map(_features, networks)).fillna(0).to_numpy()
    rooflines_us = np.array([roofline_us(network) for network in networks])
    known = len(training)
    residuals = np.log([network.timing.measured_us for network in training] / rooflines_us[:known])
    trees = lightgbm.train({**TREE_SETTINGS, "seed": seed}, lightgbm.Dataset(features[:known], residuals), TREES)
    return rooflines_us[known:] * np.exp(np.asarray(trees.predict(features[known:])))


def _roofline_parts_us(network: TimedNetwork) -> np.ndarray:
    return network.timing.graph.counts * roofline_baseline_us(network.planned.times.roofline_us)


def _features(network: TimedNetwork) -> dict[str, float]:
    graph = network.timing.graph
    parts_us = _roofline_parts_us(network)
    shares = parts_us / parts_us.sum()
    features = dict(zip(SHAPE_FEATURES, shares @ np.nan_to_num(graph.shapes), strict=True))
    for words, share in zip(graph.words, shares, strict=True):
        for word in words:
            features[word] = features.get(word, 0) + share
    return features | {"memory_gb_s": network.timing.gpu.memory_gb_s}
