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
from costmodel.graphs.structure import structure
from costmodel.shipped import shipped

FORMAT = 1
FORMAT_KEY = b"costmodel.passes_version"
SECOND_IS_WORTH = 0.01  # a second of compiling must take this share off the latency
LEAST_GAIN, LEAST_GAIN_OF_A_MOVE = 0.001, 0.02  # the many pairs' weights add up to more noise
RIDGE, ORDER_RIDGE = 0.003, 1.0  # chosen by leaving out one training network at a time
REWRITES = [name for name in PASSES if name not in ("reuse_buffers", "tune")]  # the two others only set a switch
PAIRS = list(itertools.combinations(REWRITES, 2))

Structure = Mapping[str, float]


@dataclass(frozen=True)
class Selector:
    """Two ridge regressions within each network: of log latency, and of compile time."""

    latency: np.ndarray
    seconds: np.ndarray

    @classmethod
    def fit(cls, records: pd.DataFrame) -> "Selector":
        rows = np.array([_features(json.loads(r.structure), list(r.passes)) for r in records.itertuples()])
        forms = np.array([_size(json.loads(text)) for text in records["structure"]])
        table = pd.DataFrame(np.column_stack([rows, np.log(records["latency_us"]), records["compile_s"] / forms]))
        centred = (
            table - table.groupby((records["network"] + "@" + records["device"]).to_numpy()).transform("mean")
        ).to_numpy()
        x, of_pass = centred[:, :-2], np.arange(rows.shape[1]) < 2 * len(PASSES)
        gram, moments = x.T @ x + np.diag(np.where(of_pass, RIDGE, ORDER_RIDGE)), x.T @ centred[:, -2:]
        # Weights by which a pass would slow a network only cancel others, and mislead on a new architecture.
        latency, used = np.zeros(len(gram)), np.ones(len(gram), bool)
        while True:
            latency[used] = np.linalg.solve(gram[used][:, used], moments[used, 0])
            if latency[worst := np.argmax(latency[of_pass])] <= 0:
                return cls(latency, np.linalg.solve(gram, moments[:, 1]))
            latency[worst], used[worst] = 0, False

    def choose(self, found: Structure) -> tuple[str, ...]:
        """From the fixed order of the passes that have something to do, drops or moves one while that pays."""

        def cost(names: Sequence[str]) -> float:
            return float(_features(found, names) @ (self.latency + SECOND_IS_WORTH * _size(found) * self.seconds))

        def hurdle(names: Sequence[str]) -> float:
            return cost(names) + (LEAST_GAIN if len(names) < len(best) else LEAST_GAIN_OF_A_MOVE)

        best = tuple(name for name in PASSES if found[name] > 0)
        while hurdle(rival := min(_neighbours(best), key=hurdle, default=best)) < cost(best):
            best = rival
        return best


def selected_passes(graph: Graph, records: Path | None = None) -> tuple[str, ...]:
    return _selector(records or shipped("datasets") / "_passes").choose(structure(graph))


def read_sequences(folder: Path) -> pd.DataFrame:
    tables = [(path, pq.read_table(path)) for path in sorted(folder.glob("*.parquet"))]
    if not tables:
        raise DatasetError(f"{folder} has no pass sequences; collect some with `costmodel passes`")
    for path, table in tables:
        if (table.schema.metadata or {}).get(FORMAT_KEY) != str(FORMAT).encode():
            raise DatasetError(f"{path} does not hold pass sequences of format {FORMAT}")
    return pd.concat([table.to_pandas() for _, table in tables], ignore_index=True)


@cache
def _selector(folder: Path) -> Selector:
    return Selector.fit(read_sequences(folder))


def _size(found: Structure) -> float:
    """Compile time grows with the distinct layers, but they share binaries."""
    return float(np.sqrt(1 + found["forms"]))


def _features(found: Structure, names: Sequence[str]) -> np.ndarray:
    """What each pass that runs could touch, and the same for each pair that runs against the fixed order."""
    position = {name: at for at, name in enumerate(names)}
    touched = np.array([found[name] * (name in position) for name in PASSES])
    swapped = [np.sqrt(found[a] * found[b]) * (position.get(a, -1) > position.get(b, len(names))) for a, b in PAIRS]
    return np.concatenate([touched, np.sqrt(touched) / 4, swapped])


def _neighbours(names: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for at, name in enumerate(names):
        yield (rest := names[:at] + names[at + 1 :])
        yield from ((*rest[:to], name, *rest[to:]) for to in range(len(names)) if to != at and name in REWRITES)
