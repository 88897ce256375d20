"""Which cost model answers for a task, and how it ranks the task's schedules."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from collectors.device import Device
from costmodel.backends.registry import backend_of
from costmodel.kernels.schedule import Schedule
from costmodel.models.interface import CostModel
from costmodel.models.novelty import checked_prediction
from costmodel.models.registry import ModelLike, adapted_folder, load_model, provenance_of
from costmodel.models.storage import DESCRIPTION_FILE
from costmodel.programs import catalog
from costmodel.shipped import shipped
from costmodel.tasks.operators import Task

ANALYTIC = "analytic"
QUICK_DRAFT_SIZE = 48  # schedules that the analytic estimate hands to the model, when there is no time to rank all


@dataclass(frozen=True)
class Ranking:
    """Schedules and their predicted times, the fastest first."""

    schedules: list[Schedule]
    predicted_us: np.ndarray


@dataclass(frozen=True)
class Predictor:
    """The model that answers for one task on one device. Its weights are loaded only when it predicts."""

    task: Task
    device: Device
    model: ModelLike
    requested: bool  # by the user, who is then warned of all that the model has not seen

    @property
    def model_id(self) -> str:
        return model_id(self.model, self.device)

    def load(self) -> CostModel:
        return load_model(self.model, self.device.kind)

    def predict(self, schedules: Sequence[Schedule]) -> np.ndarray:
        """Microseconds for each schedule, in the order given."""
        if self.requested:
            return checked_prediction(self.load(), self.task, self.device, schedules)
        return self.load().predict(self.task, self.device, schedules)


def model_id(model: ModelLike, device: Device) -> str:
    """Tells models apart in the tuning database. A user's model that was never trained has only its class."""
    return provenance_of(model, device.kind).id or load_model(model, device.kind).kind


def default_models(device: Device) -> list[ModelLike]:
    """The learned models to try, in order: the one that `costmodel adapt` saved for this device, then the shipped."""
    backend = backend_of(device)
    folder = shipped("datasets") / "models" / backend.shipped_models
    models: list[ModelLike] = [folder / name for name in backend.default_models]
    adapted = adapted_folder(device)
    if os.access(adapted / DESCRIPTION_FILE, os.R_OK):
        models.insert(0, adapted)
    return models


def choose_predictor(
    task: Task, device: Device, model: ModelLike | None, schedules: Sequence[Schedule], fallback: ModelLike = ANALYTIC
) -> Predictor:
    """The one rule for which model answers.

    It is `model`, if that is given. Otherwise it is the first default model that was trained on the task's dtype and on
    every family among the schedules, and `fallback` if none was.
    """
    if model is not None:
        return Predictor(task, device, model, requested=True)
    families = catalog.planned_families(task, schedules)
    for default in default_models(device):
        seen = provenance_of(default, device.kind)
        left_to_analytic = frozenset() if default == adapted_folder(device) else backend_of(device).analytic_families
        if families <= set(seen.families) - left_to_analytic and task.dtype in seen.dtypes:
            return Predictor(task, device, default, requested=False)
    return Predictor(task, device, fallback, requested=False)


def rank(
    task: Task, device: Device, model: ModelLike | None = None, schedules: Sequence[Schedule] | None = None
) -> Ranking:
    """Orders the schedules, by default the task's whole space, by the model that answers for them."""
    if schedules is None:
        schedules = catalog.space(task, device)
    return ordered(schedules, choose_predictor(task, device, model, schedules).predict(schedules))


def rank_quickly(
    task: Task, device: Device, model: ModelLike | None = None, schedules: Sequence[Schedule] | None = None
) -> Ranking:
    """Ranks only the analytic estimate's favourites, for callers that have a whole network to rank."""
    favourites = draft(task, device, ANALYTIC, schedules or catalog.space(task, device), QUICK_DRAFT_SIZE)
    return rank(task, device, model, favourites)


def draft(task: Task, device: Device, model: ModelLike, schedules: Sequence[Schedule], count: int) -> list[Schedule]:
    """A cheap model's `count` favourites, for a better model to rank."""
    predicted_us = load_model(model, device.kind).predict(task, device, schedules)
    return ordered(schedules, predicted_us).schedules[:count]


def ordered(schedules: Sequence[Schedule], predicted_us: np.ndarray) -> Ranking:
    order = np.argsort(predicted_us, kind="stable")
    return Ranking([schedules[index] for index in order], np.asarray(predicted_us)[order])
