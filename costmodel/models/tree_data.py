"""The tables that the trees grow on, and their learning curves."""

from collections.abc import Sequence
from dataclasses import dataclass

import lightgbm
import numpy as np

from costmodel.data.groups import Group
from costmodel.models.curves import CurvePoint, Watch, mean_top_1

TREES_PER_POINT = 20


@dataclass(frozen=True)
class LabelledFeatures:
    groups: Sequence[Group]
    features: np.ndarray
    labels: np.ndarray  # the logarithm of measured over analytic time
    weights: np.ndarray

    def dataset(self) -> lightgbm.Dataset:
        return lightgbm.Dataset(self.features, self.labels, weight=self.weights)

    def loss(self, predicted: np.ndarray) -> float:
        return float(np.average((predicted - self.labels) ** 2, weights=self.weights))

    def stopping_loss(self, predicted: np.ndarray, _: object = None) -> tuple[str, float, bool]:
        """LightGBM's metric for early stopping: the loss without each task's mean error, which changes no ranking.

        A few tasks' mean errors would otherwise swamp the rest, and stop the trees long before they rank their best.
        """
        if self.groups[0].ranked:
            task_of = np.repeat(np.arange(len(self.groups)), [len(group.latency_us) for group in self.groups])
            error_sums = np.bincount(task_of, self.weights * (predicted - self.labels))
            mean_errors = error_sums / np.bincount(task_of, self.weights)
            predicted = predicted - mean_errors[task_of]
        return "loss", self.loss(predicted), False

    def top_1(self, predicted: np.ndarray) -> float:
        log_latency = np.log(np.concatenate([group.latency_us for group in self.groups]))
        bounds = np.cumsum([0, *(len(group.latency_us) for group in self.groups)])
        return mean_top_1(predicted + log_latency - self.labels, log_latency, bounds)


class TreeCurves:
    """A callback for LightGBM. It adds up the trees' outputs as they grow, so that each tree is run once."""

    def __init__(self, training: LabelledFeatures, validation: LabelledFeatures | None, watch: Watch) -> None:
        self._training = training
        self._validation = validation
        self._watch = watch
        self._trees = 0
        self._training_sums = np.zeros(len(training.labels))
        self._validation_sums = np.zeros(len(validation.labels) if validation else 0)

    def __call__(self, state: lightgbm.callback.CallbackEnv) -> None:
        done = state.iteration + 1
        if done % TREES_PER_POINT and done < state.end_iteration:
            return
        booster = state.model
        assert isinstance(booster, lightgbm.Booster)
        self._training_sums += booster.predict(self._training.features, start_iteration=self._trees)
        figures = {"loss": self._training.loss(self._training_sums)}
        if self._validation:
            self._validation_sums += booster.predict(self._validation.features, start_iteration=self._trees)
            figures["validation_loss"] = self._validation.loss(self._validation_sums)
            figures["validation_top_1"] = self._validation.top_1(self._validation_sums)
        self._trees = booster.current_iteration()
        self._watch(CurvePoint(unit="trees", done=done, total=state.end_iteration, **figures))
