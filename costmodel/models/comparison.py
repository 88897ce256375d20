"""Compares models that were scored on the same tasks: the spread of their seeds, and whether a difference is real."""

import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from costmodel.data.reading import Dataset
from costmodel.models.evaluation import Evaluation, evaluate
from costmodel.models.metrics import network_weights
from costmodel.models.registry import ModelLike
from costmodel.models.storage import DESCRIPTION_FILE, has_model, read_description, read_split

RESAMPLES = 1000
CONFIDENCE = 0.95
MIN_TASKS = 5  # resampling fewer says nothing


@dataclass(frozen=True)
class Comparison:
    """Models by name, each with an evaluation for each seed. All are compared with the first."""

    runs: Mapping[str, Sequence[Evaluation]]

    @property
    def first(self) -> Evaluation:
        return self.runs[self.first_name][0]

    @property
    def first_name(self) -> str:
        return next(iter(self.runs))

    @property
    def has_rivals(self) -> bool:
        return sum(map(len, self.runs.values())) > 1

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """For each model its metrics' means and deviations over seeds, and its gain in top-1 over the first model."""
        rows: list[dict[str, Any]] = []
        reference = self.runs[self.first_name]
        for name, runs in self.runs.items():
            metrics = pd.DataFrame([run.summary for run in runs], dtype=float)
            row: dict[str, Any] = {"model": name, "seeds": len(runs), "is_test": all(run.is_test for run in runs)}
            row |= {"mean": _known(metrics.mean()), "std": _known(metrics.std())}
            if rows:
                row["top_1_gain"] = row["mean"]["top_1"] - rows[0]["mean"]["top_1"]
                row["top_1_gain_interval"] = paired_interval(runs, reference)
            rows.append(row)
        return rows

    def predictions(self) -> pd.DataFrame:
        """Every run's predictions. The columns `model` and `run` say whose a row is."""
        tables = [
            run.predictions().assign(model=name, run=number)
            for name, runs in self.runs.items()
            for number, run in enumerate(runs)
        ]
        return pd.concat(tables, ignore_index=True)


def compare(models: Mapping[str, Sequence[ModelLike]], dataset: Dataset, **options: Any) -> Comparison:
    """Scores each seed of each named model on the same tasks. The options are those of `evaluate`."""
    evaluations = iter(evaluate([model for seeds in models.values() for model in seeds], dataset, **options))
    return Comparison({name: [next(evaluations) for _ in seeds] for name, seeds in models.items()})


def seeds_in(folder: Path) -> dict[str, list[Path]]:
    """The models below a folder that is itself no model. Those that differ only in their seed share a label."""
    if has_model(folder):
        return {}
    alike: dict[Hashable, dict[int, Path]] = {}
    for path in sorted(path.parent for path in folder.rglob(DESCRIPTION_FILE)):
        description = read_description(path)
        seen = description.provenance
        data = read_split(path) or (tuple(seen.tasks), tuple(seen.devices))
        key: Hashable = (description.kind, json.dumps(description.state.get("settings"), sort_keys=True), data)
        if seen.seed in alike.get(key, ()):  # so it differs in something that its description does not show
            key = path
        alike.setdefault(key, {})[seen.seed] = path
    groups = [list(seeds.values()) for seeds in alike.values()]
    kinds = [read_description(paths[0]).kind for paths in groups]
    return {
        kind if kinds.count(kind) == 1 else f"{kind} as in {paths[0].relative_to(folder)}": paths
        for kind, paths in zip(kinds, groups, strict=True)
    }


def paired_interval(runs: Sequence[Evaluation], reference: Sequence[Evaluation]) -> list[float] | None:
    """The ends of a bootstrap interval of one model's top-1 less another's, or None if there are too few tasks.

    Each resample weighs the tasks anew, alike for both models, and draws each model's seeds anew. The weights are
    continuous, as in the Bayesian bootstrap, so that no network is left without a task.
    """
    groups = [item.group for item in runs[0].scored]
    task_numbers, tasks = pd.factorize(pd.Series([group.task.name for group in groups]))
    if len(tasks) < MIN_TASKS:
        return None
    random = np.random.default_rng(0)
    task_weights = random.exponential(size=(len(tasks), RESAMPLES))[task_numbers]
    weights = network_weights(groups)
    members = weights.sign()
    # Within a network of one task that task's weight cancels, so the network itself must carry it.
    shares = (members @ task_weights) / members.sum(1)[:, None]
    shares /= shares.sum(0)
    best_us = weights @ (task_weights * np.array([[group.latency_us.min()] for group in groups]))

    def resampled_top_1(seeds: Sequence[Evaluation]) -> np.ndarray:
        scores = []
        for run in seeds:
            picked_us = weights @ (task_weights * np.array([[item.picked_us(1)] for item in run.scored]))
            scores.append((shares * best_us / picked_us).sum(0))
        drawn = random.integers(len(seeds), size=(len(seeds), RESAMPLES))
        return np.take_along_axis(np.array(scores), drawn, 0).mean(0)

    tail = (1 - CONFIDENCE) / 2
    return np.quantile(resampled_top_1(runs) - resampled_top_1(reference), [tail, 1 - tail]).tolist()


def _known(values: pd.Series) -> dict[str, float | None]:
    return {str(name): None if np.isnan(value) else float(value) for name, value in values.items()}
