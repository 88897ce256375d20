"""Gradient-boosted trees on the plan features: a baseline."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np

from collectors.device import Device
from collectors.files import write_text
from costmodel.data.groups import Group
from costmodel.kernels.schedule import Schedule
from costmodel.models.analytic import corrected_estimate_us
from costmodel.models.errors import ModelError, require_counts, require_positive
from costmodel.models.features import Lowered, feature_vocabulary
from costmodel.models.interface import CostModel, Run, fit_model, held_out_intervals
from costmodel.models.provenance import Provenance
from costmodel.models.storage import State
from costmodel.models.tree_data import LabelledFeatures, TreeCurves
from costmodel.models.validation import Intervals, assign_folds, validation_split
from costmodel.tasks.operators import Task

TREES_FILE = "trees.json"
# A program's weight in the loss is BASE_WEIGHT + (its task's best time / its time) ** FAST_POWER.
BASE_WEIGHT = 0.1
FAST_POWER = 4
FEATURE_SHARE = 0.5  # that each tree may split on
MIN_LEAF_PROGRAMS = 20
SMALL_DATASET_LEAVES = 50  # a dataset that cannot fill this many leaves gets smaller ones
PATIENCE_TREES = 100  # growing stops once this many have not improved the validation loss


@dataclass(eq=False)
class Trees(CostModel):
    """Learns a correction of the analytic estimate with LightGBM."""

    kind = "trees"
    trees: int = 400  # at most, where there are validation tasks
    leaves: int = 63
    learning_rate: float = 0.08

    def __post_init__(self) -> None:
        require_counts(trees=self.trees, leaves=self.leaves)
        require_positive(learning_rate=self.learning_rate)
        # Training sets these two.
        self._feature_names: list[str] = []
        self._booster: lightgbm.Booster | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords that make an untrained model of the same shape."""
        return asdict(self)

    @property
    def booster(self) -> lightgbm.Booster:
        if self._booster is None:
            raise ModelError("this trees model has not been trained")
        return self._booster

    def predict(self, task: Task, device: Device, schedules: Sequence[Schedule]) -> np.ndarray:
        return corrected_estimate_us(Lowered.of(task, device, schedules), self._log_correction)

    def fit(self, groups: Sequence[Group], seed: int = 0) -> None:
        fit_model(self, groups, Run(seed))

    def save_weights(self, folder: Path) -> State:
        text = self.booster.model_to_string()
        write_text(folder / TREES_FILE, json.dumps({"lightgbm": text}))
        return {"settings": self.settings, "features": self._feature_names, "sha256": _sha256(text)}

    @classmethod
    def load_weights(cls, folder: Path, state: State) -> "Trees":
        text = json.loads((folder / TREES_FILE).read_bytes())["lightgbm"]
        if _sha256(str(text)) != state["sha256"]:  # LightGBM's parser ends the process on some damaged input
            raise ModelError(f"{TREES_FILE} is not the file that model.json describes")
        model = cls(**state["settings"])
        model._feature_names = state["features"]
        model._booster = lightgbm.Booster(model_str=text)
        return model

    def _train(self, groups: Sequence[Group], run: Run) -> Provenance:
        """Grows the trees without one fold, which gives the intervals and the number of trees, and then on all."""
        lowered = (Lowered.of(group.task, group.device, group.schedules) for group in groups)
        self._feature_names = feature_vocabulary(lowered)
        folds = assign_folds(groups)
        intervals: Intervals = {}
        is_validated = folds.by == "task"
        unwatched = replace(run, watch=None)  # the curves are of one fit: the validated one, or else the final one
        if folds.by:
            training, held_out = validation_split(groups, folds)
            self._grow(training, self.trees, run if is_validated else unwatched, held_out if is_validated else ())
            intervals = held_out_intervals(self, held_out)
        if is_validated:
            count = self.booster.num_trees()
            note = f"Grew {count} of at most {self.trees} trees, chosen on the validation tasks."
        else:
            count = self.trees
            note = f"Grew a fixed {count} trees, with no validation tasks."
        self._grow(groups, count, unwatched if is_validated else run)
        return Provenance().after(groups, run.seed, f"{note} {folds.note}", intervals)

    def _grow(self, groups: Sequence[Group], count: int, run: Run, stop_on: Sequence[Group] = ()) -> None:
        """Grows `count` trees, or fewer if more would not help on the `stop_on` groups."""
        programs = sum(len(group.schedules) for group in groups)
        parameters = {
            "objective": "regression",
            "metric": "none",
            "num_leaves": max(2, self.leaves),
            "learning_rate": self.learning_rate,
            "feature_fraction": FEATURE_SHARE,
            "min_data_in_leaf": max(1, min(MIN_LEAF_PROGRAMS, programs // SMALL_DATASET_LEAVES)),
            "seed": run.seed,
            "deterministic": True,
            "force_col_wise": True,
            "verbosity": -1,
        }
        callbacks: list[Any] = [lambda state: run.progress("Training trees", state.iteration + 1, count)]
        training = self._table(groups)
        validation = self._table(stop_on) if stop_on else None
        if run.watch:
            callbacks.append(TreeCurves(training, validation, run.watch))
        if validation:
            callbacks.append(lightgbm.early_stopping(PATIENCE_TREES, verbose=False))
        validation_sets = [validation.dataset()] if validation else []
        metric = validation.stopping_loss if validation else None
        self._booster = lightgbm.train(
            parameters, training.dataset(), count, validation_sets, feval=metric, callbacks=callbacks
        )

    def _table(self, groups: Sequence[Group]) -> LabelledFeatures:
        features = []
        labels = []
        weights = []
        for group in groups:
            lowered = Lowered.of(group.task, group.device, group.schedules)
            features.append(lowered.features(self._feature_names))
            labels.append(np.log(group.latency_us / lowered.estimate_us()))
            speed = group.latency_us.min() / group.latency_us
            weights.append(BASE_WEIGHT + speed**FAST_POWER if group.ranked else np.ones_like(speed))
        return LabelledFeatures(groups, np.concatenate(features), np.concatenate(labels), np.concatenate(weights))

    def _log_correction(self, lowered: Lowered) -> np.ndarray:
        # More threads would still be spinning when a search starts to time kernels.
        return np.asarray(self.booster.predict(lowered.features(self._feature_names), num_threads=1))


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
