"""Trains and scores models alike. Scores are cached in files, so that a run can be resumed, shared or extended."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from collectors.errors import DatasetError
from collectors.files import digest, locked, write_text
from collectors.progress import Progress, silent
from costmodel.data.groups import Group, groups_digest, load_groups, task_index
from costmodel.data.identity import twins
from costmodel.data.reading import Dataset
from costmodel.data.splits import HeldOut, fold_of, held_out
from costmodel.models.blend import Blend
from costmodel.models.evaluation import load_scored_groups
from costmodel.models.features import planned
from costmodel.models.interface import CostModel, Run, fit_model
from costmodel.models.metrics import Scored, summarise
from costmodel.models.module_model import ModuleModel
from costmodel.models.neural import NeuralModel
from costmodel.models.registry import load_model
from costmodel.models.storage import has_model
from costmodel.models.trees import Trees

Metrics = dict[str, Any]  # as `summarise` gives them


@dataclass(frozen=True, kw_only=True)
class Board:
    """A dataset, and the tasks of it that every model is tested on."""

    dataset: Dataset
    test: Sequence[str] | None = None  # networks, tasks or devices; by default the usual test split
    folds: int = 0  # if set, each fold of the tasks is tested once, in place of `test`
    min_programs: int = 1  # of a task that is scored
    scored_on: str | None = None  # if set, the dataset's other devices are only learned from
    store: Path | None = None  # where trained models are kept, so that a blend need not train its members again

    @cached_property
    def groups(self) -> list[Group]:
        return planned(load_groups(self.dataset))

    @cached_property
    def splits(self) -> list[tuple[list[Group], list[Group]]]:
        """For each fold, the groups to train on and the groups to score."""
        splits = []
        tasks = {group.task.name for group in self.groups}
        for tested in self._test_sets(tasks):
            unseen = set(twins(tested.tasks, tasks))
            training = [
                group
                for group in self.groups
                if group.task.name not in unseen and group.device.name not in tested.devices
            ]
            test = load_scored_groups(self.dataset, tested) if tested else []
            test = [group for group in test if self.scored_on in (None, group.device.name)]
            test = [group for group in test if len(group.schedules) >= self.min_programs]
            splits.append((training, planned(test)))
        return splits

    def score(self, new_model: Callable[[], CostModel], seed: int, progress: Progress = silent) -> Metrics:
        """Trains a new model for each split, and returns the metrics over all test tasks."""
        scored = []
        for training, test in self.splits:
            if test:
                model = cached_fit(new_model(), training, Run(seed, progress), self.store)
                scored += [Scored.of(model, group) for group in test]
        if not scored:
            raise DatasetError(f"{self.dataset} has no test task; name some with the board's test=")
        return summarise(scored)

    def identity(self) -> list[Any]:
        """A JSON value that changes with the labels, the networks and the splits. It reads the dataset."""
        labels = hashlib.sha256(b"".join(group.latency_us.tobytes() for group in self.groups))
        weights = [sorted(group.weights.items()) for group in self.groups]
        return [labels.hexdigest(), digest(weights), self.test, self.folds, self.min_programs, self.scored_on]

    def _test_sets(self, tasks: set[str]) -> list[HeldOut]:
        if not self.folds:
            return [held_out(task_index(self.dataset), self.test)]
        folds = [sorted(task for task in tasks if fold_of(task, self.folds) == fold) for fold in range(self.folds)]
        return [HeldOut(tuple(fold)) for fold in folds]


def cached_fit(model: CostModel, groups: Sequence[Group], run: Run, store: Path | None) -> CostModel:
    """Trains the model, unless `store` has one of its settings, groups and seed. It keeps only our own kinds."""
    if store is None or not isinstance(model, Blend | Trees | NeuralModel) or isinstance(model, ModuleModel):
        return fit_model(model, groups, run)
    if isinstance(model, Blend):
        neural, trees = (cached_fit(member, groups, run, store) for member in (model.neural, model.trees))
        assert isinstance(neural, NeuralModel) and isinstance(trees, Trees)
        return Blend.of(neural, trees)
    folder = store / digest([model.kind, model.settings, groups_digest(groups), run.seed])
    with locked(store / ".locks" / folder.name):
        if not has_model(folder):
            fit_model(model, groups, run).save(folder)
    return load_model(folder)


def cached_score(folder: Path, key: Any, score: Callable[[], Metrics], *, wait: bool) -> Metrics | None:
    """Returns the score that the folder has for a key, after computing it if it has none.

    If another process is computing it, this waits, or without `wait` returns None.
    """
    path = folder / f"{digest(key)}.json"
    with locked(folder / ".locks" / path.stem, wait=wait) as held:
        if not held:
            return None
        if not path.exists():
            write_text(path, json.dumps({"key": key, "score": score()}, indent=1))
    return json.loads(path.read_bytes())["score"]
