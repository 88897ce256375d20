"""How a task is searched: in which space, by which strategy, led by which models."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from collectors.device import Device
from costmodel.kernels.schedule import Schedule
from costmodel.models.features import PlannedSchedules, feature_table
from costmodel.models.interface import require_latencies
from costmodel.models.registry import ModelLike
from costmodel.programs import catalog
from costmodel.programs.custom import CustomTask
from costmodel.search.arguments import whole_number
from costmodel.search.budget import DEFAULT_TRIALS
from costmodel.search.constraints import constrained
from costmodel.search.database import LAUNCHES_FIELD
from costmodel.search.ranking import (
    ANALYTIC,
    Predictor,
    Ranking,
    choose_predictor,
    default_models,
    draft,
    model_id,
    ordered,
)
from costmodel.search.runners import Runner
from costmodel.search.space import SearchSpace
from costmodel.search.strategies.advised import AdvisedSearch
from costmodel.search.strategies.evolution import EvolutionarySearch
from costmodel.search.strategies.guided import GuidedSearch
from costmodel.search.strategies.interface import MAX_POOL, SearchStrategy
from costmodel.search.strategies.knobs import KnobSearch
from costmodel.search.strategies.random_search import RandomSearch
from costmodel.search.strategies.ranked import RankedSearch
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Operator, Task

SEARCHES = ("guided", "evolution", "ranked", "moses", "finetune", "random")
TRAINING_SEARCHES = ("moses", "finetune")  # these train a copy of the model on their own measurements
SPACES = ("whole", "constrained")
MAX_OTHER_DEVICES = 8  # whose predictions a search over knobs blends
DRAFT_SIZE = 256  # the favourites of a `draft` model, which the model then ranks
MAX_RANKED = 2 * MAX_POOL  # of a larger space, the model ranks only so many of the analytic estimate's favourites


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    """The arguments of `tune` that decide which programs it measures."""

    model: ModelLike | None = None
    draft: ModelLike | None = None
    search: str = "guided"
    space: str = "whole"
    workspace_bytes: int | None = None
    winograd: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in (("search", SEARCHES), ("space", SPACES)):
            if getattr(self, name) not in choices:
                raise ValueError(f"unknown {name} {getattr(self, name)!r}; use one of {', '.join(choices)}")
        for name in ("workspace_bytes", "seed"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))

    def space_of(self, task: Task, runner: Runner) -> SearchSpace:
        candidates = runner.candidates(task)
        if not self.winograd and task.is_operator:
            candidates = catalog.without_winograd(candidates)
        if self.workspace_bytes is not None and isinstance(task, Operator):
            candidates = _within_workspace(task, runner.device, candidates, self.workspace_bytes)
        if self.space == "constrained":
            candidates = constrained(task, runner.device, candidates).kept
        if isinstance(task, CustomTask) and not runner.replayed and not task.kernel.grid_of_knobs.listable:
            grid = task.kernel.grid_of_knobs
            return SearchSpace(candidates, lambda schedule: schedule in grid and task.allows(schedule), grid)
        return SearchSpace.listed(candidates)

    def strategy(self, task: Task, device: Device, space: SearchSpace, trials: int = DEFAULT_TRIALS) -> SearchStrategy:
        """Makes the strategy for one task. `trials` is about how many it will be given."""
        random = np.random.default_rng(self.seed)
        if self.search == "random":
            return RandomSearch(space.candidates, random)
        predictor = self._predictor(task, device, space)
        strategy_among = partial(self._strategy_among, predictor=predictor, random=random, trials=trials)
        if self.search == "evolution" or space.grid:
            predict = predictor.predict if _can_predict(predictor, space.candidates) else None
            return EvolutionarySearch(space, strategy_among, random, predict)
        return strategy_among(self._drafted(task, device, space.candidates))

    def predict(self, task: Task, runner: Runner) -> tuple[Ranking, Predictor]:
        """Ranks the task's space without measuring, and returns the model that did so too."""
        space = self.space_of(task, runner)
        predictor = choose_predictor(task, runner.device, self.model, space.candidates)
        if not _can_predict(predictor, space.candidates):
            raise TaskError(f"no model has seen {task.name}, so its configurations cannot be ranked without measuring")
        require_latencies(predictor.load())
        candidates = self._drafted(task, runner.device, space.candidates)
        return ordered(candidates, predictor.predict(candidates)), predictor

    def key(self, task: Task, runner: Runner, space: SearchSpace) -> dict[str, Any]:
        """All that a stored search must agree in, to stand for this one. A task's name fixes its layout."""
        device = runner.device
        key = {
            "model": self._predictor(task, device, space).model_id,
            "draft": None if self.draft is None else model_id(self.draft, device),
            "search": self.search,
            "space": self.space,
            "workspace_bytes": None if self.workspace_bytes is None else int(self.workspace_bytes),
            "seed": None if self.seed is None else int(self.seed),
            "task": task.name,
            "dtype": task.dtype,
            "device": device.name,
            "cache": runner.cache.value,
            "versions": catalog.family_versions(task, space.candidates),
            "candidates": len(space.candidates),
        }
        if isinstance(task, CustomTask):
            key[LAUNCHES_FIELD] = task.launch_digest(space.candidates)
        return key

    def _predictor(self, task: Task, device: Device, space: SearchSpace) -> Predictor:
        if self.search == "random":
            return choose_predictor(task, device, self.model or ANALYTIC, space.candidates)
        # A search that trains its model needs a learned one, even one that has seen nothing like this task.
        fallback = default_models(device)[0] if self.search in TRAINING_SEARCHES else ANALYTIC
        return choose_predictor(task, device, self.model, space.candidates, fallback)

    def _strategy_among(
        self, candidates: Sequence[Schedule], predictor: Predictor, random: np.random.Generator, trials: int
    ) -> SearchStrategy:
        task = predictor.task
        device = predictor.device
        if self.search in TRAINING_SEARCHES:
            from costmodel.search.strategies.moses import OnlineTrainingSearch  # loads torch

            return OnlineTrainingSearch(predictor.load(), task, device, candidates, random, self.search, trials)
        if not _can_predict(predictor, candidates):
            return KnobSearch(candidates, random)
        candidates = PlannedSchedules(task, device, candidates)
        predicted_us = predictor.predict(candidates)
        if self.search == "ranked":
            return RankedSearch(candidates, predicted_us, random)
        if not catalog.has_plan(task, candidates[0], device):
            predictions_us = [predicted_us, *_on_other_devices(predictor, candidates)]
            return AdvisedSearch(candidates, random, predictions_us)
        return GuidedSearch(candidates, predicted_us, feature_table(task, device, candidates).to_numpy(), random)

    def _drafted(self, task: Task, device: Device, candidates: Sequence[Schedule]) -> Sequence[Schedule]:
        if self.draft is not None:
            return draft(task, device, self.draft, candidates, DRAFT_SIZE)
        if len(candidates) > MAX_RANKED and task.is_operator:
            return draft(task, device, ANALYTIC, candidates, MAX_RANKED)
        return candidates


def _within_workspace(task: Operator, device: Device, candidates: Sequence[Schedule], limit: int) -> list[Schedule]:
    needs = [catalog.program(task, schedule, device).workspace_bytes for schedule in candidates]
    if min(needs) > limit:
        raise TaskError(f"{task.name} needs a workspace of {min(needs):,} bytes, and the limit is {limit:,}")
    return [schedule for schedule, need in zip(candidates, needs, strict=True) if need <= limit]


def _can_predict(predictor: Predictor, candidates: Sequence[Schedule]) -> bool:
    """The analytic estimate knows nothing of a program that has no plan."""
    return predictor.model != ANALYTIC or catalog.has_plan(predictor.task, candidates[0], predictor.device)


def _on_other_devices(predictor: Predictor, candidates: Sequence[Schedule]) -> list[np.ndarray]:
    """The model's predictions for the devices that it was trained on, any of which may resemble this one."""
    model = predictor.load()
    devices = [Device.from_json(spec) for spec in model.provenance.devices.values()][:MAX_OTHER_DEVICES]
    return [model.predict(predictor.task, device, candidates) for device in devices if device != predictor.device]
