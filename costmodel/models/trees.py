"""Gradient-boosted trees on plan features: a baseline."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np

from collectors.files import write_text
from costmodel.data.groups import Group
from costmodel.models.analytic import Analytic
from costmodel.models.features import Lowered, feature_vocabulary
from costmodel.models.interface import ModelError, Provenance, Run, require_positive
from costmodel.models.validation import calibrate, folds, validation_split

SLOW_WEIGHT = 0.1  # of the slowest programs, against 1.1 for a task's best


@dataclass(eq=False)
class Trees(Analytic):
    kind = "trees"
    provenance = Provenance()
    trees: int = 400
    leaves: int = 63
    learning_rate: float = 0.08

    def __post_init__(self) -> None:
        require_positive(**asdict(self))

    def _train(self, groups: Sequence[Group], run: Run) -> Provenance:
        self._names = feature_vocabulary(Lowered.of(group.task, group.device, group.schedules) for group in groups)
        plan, count, intervals = folds(groups), self.trees, {}
        length = f"Grew a fixed {count} trees, with no validation tasks."
        if plan.by:
            train, held_out = validation_split(groups, plan)
            self._grow(train, held_out if plan.by == "task" else [], count, run)
            intervals = calibrate(held_out, [self.predict(g.task, g.device, g.schedules) for g in held_out])
        if plan.by == "task":
            count = self._booster.num_trees()
            length = f"Grew {count} of at most {self.trees} trees, chosen on the validation tasks."
        self._grow(groups, [], count, run)
        return Provenance().after(groups, run.seed, f"{length} {plan.note}", intervals)

    def _grow(self, train: Sequence[Group], validation: Sequence[Group], count: int, run: Run) -> None:
        settings = {
            "objective": "regression",
            "num_leaves": max(2, self.leaves),
            "learning_rate": self.learning_rate,
            "feature_fraction": 0.5,
            "min_data_in_leaf": max(1, min(20, sum(len(group.schedules) for group in train) // 50)),
            "seed": run.seed,
            "deterministic": True,
            "force_col_wise": True,
            "verbosity": -1,
        }
        callbacks: list[Any] = [lambda state: run.progress("Training trees", state.iteration + 1, count)]
        if validation:
            callbacks.append(lightgbm.early_stopping(100, verbose=False))
        held_out = [self._dataset(validation)] if validation else []
        self._booster = lightgbm.train(settings, self._dataset(train), count, held_out, callbacks=callbacks)

    def _dataset(self, groups: Sequence[Group]) -> lightgbm.Dataset:
        features, labels, weights = [], [], []
        for group in groups:
            lowered = Lowered.of(group.task, group.device, group.schedules)
            features.append(lowered.features(self._names))
            labels.append(np.log(group.latency_us / lowered.estimate_us()))
            weights.append(SLOW_WEIGHT + (group.latency_us.min() / group.latency_us) ** 4)
        return lightgbm.Dataset(np.concatenate(features), np.concatenate(labels), weight=np.concatenate(weights))

    def _correction(self, lowered: Lowered) -> np.ndarray:
        return np.asarray(self._booster.predict(lowered.features(self._names)))

    def save_weights(self, folder: Path) -> dict[str, Any]:
        text = self._booster.model_to_string()
        write_text(folder / "trees.json", json.dumps({"lightgbm": text}))
        return {"settings": asdict(self), "features": self._names, "sha256": hashlib.sha256(text.encode()).hexdigest()}

    @classmethod
    def load_weights(cls, folder: Path, state: dict[str, Any]) -> "Trees":
        text = json.loads((folder / "trees.json").read_text())["lightgbm"]
        # LightGBM's parser ends the process on some damaged input.
        if hashlib.sha256(text.encode()).hexdigest() != state["sha256"]:
            raise ModelError("trees.json is not the file that model.json describes")
        model = cls(**state["settings"])
        model._names, model._booster = state["features"], lightgbm.Booster(model_str=text)
        return model
