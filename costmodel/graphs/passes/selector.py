"""Learns from measured pass sequences which passes pay for a graph, and in which order."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from collectors.errors import DatasetError
from costmodel.graphs.graph import Graph
from costmodel.graphs.passes import PASSES
from costmodel.graphs.passes.structure import structure
from costmodel.shipped import shipped

FORMAT = 1
FORMAT_KEY = b"costmodel.passes_version"

# Costs and gains are shares of the latency.
COST_PER_COMPILE_SECOND = 0.01
SERVING_COST_PER_COMPILE_SECOND = 0.0005  # a network whose weights are promised not to change will run for long
MIN_GAIN_OF_A_DROP = 0.001
MIN_GAIN_OF_A_MOVE = 0.02  # higher, since the weights of the many pairs add up to more noise
# The ridge penalties, chosen by leaving out one training network at a time.
PASS_PENALTY = 0.003
ORDER_PENALTY = 1.0
SQUARE_ROOT_WEIGHT = 0.25  # of the feature that lets a pass with little to touch still matter

REWRITES = [name for name in PASSES if name not in ("reuse_buffers", "tune")]  # the two others only set a switch
PAIRS = list(itertools.combinations(REWRITES, 2))
PASS_FEATURES = 2 * len(PASSES)  # they come before those of the pairs

Structure = Mapping[str, float]


@dataclass(frozen=True)
class PassSelector:
    """Two ridge regressions on a sequence's features: of log latency, and of compile time."""

    latency_weights: np.ndarray
    compile_weights: np.ndarray

    @classmethod
    def fit(cls, records: pd.DataFrame) -> "PassSelector":
        structures = [json.loads(text) for text in records["structure"]]
        networks = (records["network"] + "@" + records["device"]).to_numpy()
        features = _centred(np.array(list(map(_features, structures, records["passes"]))), networks)
        log_latency = _centred(np.log(records["latency_us"].to_numpy()), networks)
        compile_time = _centred(records["compile_s"].to_numpy() / list(map(_compile_scale, structures)), networks)

        is_pass = np.arange(features.shape[1]) < PASS_FEATURES
        gram = features.T @ features + np.diag(np.where(is_pass, PASS_PENALTY, ORDER_PENALTY))
        return cls(_bounded_solve(gram, features.T @ log_latency), np.linalg.solve(gram, features.T @ compile_time))

    def choose(self, shares: Structure, cost_per_second: float = COST_PER_COMPILE_SECOND) -> tuple[str, ...]:
        """From the fixed order of the passes that have something to do, drops or moves one while that pays."""
        weights = self.latency_weights + cost_per_second * _compile_scale(shares) * self.compile_weights

        def cost(names: Sequence[str]) -> float:
            return float(_features(shares, names) @ weights)

        best = tuple(name for name in PASSES if shares[name] > 0)
        while True:
            rivals = {names: cost(names) + min_gain for names, min_gain in _neighbours(best)}
            if not rivals or min(rivals.values()) >= cost(best):
                return best
            best = min(rivals, key=rivals.__getitem__)


def selected_passes(graph: Graph, records: Path | None = None) -> tuple[str, ...]:
    """The passes for a graph, as learned from a folder of records. The default is the shipped one."""
    serves = graph.weights.promised and graph.weights.frozen
    cost_per_second = SERVING_COST_PER_COMPILE_SECOND if serves else COST_PER_COMPILE_SECOND
    return _selector(records or shipped("datasets") / "_passes").choose(structure(graph), cost_per_second)


def read_sequences(folder: Path) -> pd.DataFrame:
    frames = []
    for path in sorted(folder.glob("*.parquet")):
        table = pq.read_table(path)
        if (table.schema.metadata or {}).get(FORMAT_KEY) != str(FORMAT).encode():
            raise DatasetError(f"{path} does not hold pass sequences of format {FORMAT}")
        frames.append(table.to_pandas())
    if not frames:
        raise DatasetError(f"{folder} has no pass sequences; collect some with `costmodel passes`")
    return pd.concat(frames, ignore_index=True)


@cache
def _selector(folder: Path) -> PassSelector:
    return PassSelector.fit(read_sequences(folder))


def _centred(values: np.ndarray, networks: np.ndarray) -> np.ndarray:
    """Subtracts each network's mean, since only differences within one network say anything about the passes."""
    table = pd.DataFrame(values)
    return (table - table.groupby(networks).transform("mean")).to_numpy().reshape(values.shape)


def _bounded_solve(gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Solves the normal equations, setting to zero one at a time the weights by which a pass would slow a network.

    Such weights only cancel others, and mislead on a new architecture. `scipy.optimize.lsq_linear` leads to the same
    choices, but importing it would add 0.4 s to a process's first compilation.
    """
    free = np.ones(len(gram), bool)
    while True:
        weights = np.zeros(len(gram))
        weights[free] = np.linalg.solve(gram[np.ix_(free, free)], moments[free])
        worst = np.argmax(weights[:PASS_FEATURES])
        if weights[worst] <= 0:
            return weights
        free[worst] = False


def _compile_scale(shares: Structure) -> float:
    """Compile time grows with the distinct layers, but more slowly, since they share binaries."""
    return float(np.sqrt(1 + shares["forms"]))


def _features(shares: Structure, names: Sequence[str]) -> np.ndarray:
    """What each pass that runs could touch, and the same for each pair that runs against the fixed order."""
    positions = {name: position for position, name in enumerate(names)}
    touched = np.array([shares[name] if name in positions else 0.0 for name in PASSES])
    swapped = np.zeros(len(PAIRS))
    for index, (early, late) in enumerate(PAIRS):
        if early in positions and late in positions and positions[early] > positions[late]:
            swapped[index] = np.sqrt(shares[early] * shares[late])
    return np.concatenate([touched, SQUARE_ROOT_WEIGHT * np.sqrt(touched), swapped])


def _neighbours(names: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], float]]:
    """The sequences with one pass dropped or moved, each with the gain that it must bring."""
    for position, name in enumerate(names):
        rest = names[:position] + names[position + 1 :]
        yield rest, MIN_GAIN_OF_A_DROP
        if name in REWRITES:
            for destination in range(len(names)):
                if destination != position:
                    yield (*rest[:destination], name, *rest[destination:]), MIN_GAIN_OF_A_MOVE
