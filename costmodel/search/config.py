"""How a task is searched: in which space, by which strategy, led by which models."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from collectors.device import Device
from costmodel.kernels.schedule import Schedule
from costmodel.models.features import plan_features
from costmodel.models.novelty import checked_prediction
from costmodel.models.registry import ModelLike, load_model, provenance_of, usual_model
from costmodel.programs import catalog
from costmodel.programs.custom import CustomTask
from costmodel.programs.tvm_replay.trace import Trace
from costmodel.search.constraints import constrained
from costmodel.search.loop import USUAL_TRIALS
from costmodel.search.runners import Runner
from costmodel.search.strategies.evolution import Evolution, Space
from costmodel.search.strategies.guided import GuidedSearch
from costmodel.search.strategies.interface import POOL, Strategy
from costmodel.search.strategies.knobs import KnobSearch
from costmodel.search.strategies.random_search import ListedSearch
from costmodel.search.strategies.ranked import RankedSearch
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Operator, Task

SEARCHES = ("guided", "evolution", "ranked", "moses", "finetune", "random")
SPACES = ("whole", "constrained")
MOST_ADVISERS = 8
VERIFIED = 256  # of a draft's picks, which the model then ranks


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    model: ModelLike | None = None
    draft: ModelLike | None = None
    search: str = "guided"
    space: str = "whole"
    workspace_bytes: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in (("search", SEARCHES), ("space", SPACES)):
            if getattr(self, name) not in choices:
                raise ValueError(f"unknown {name} {getattr(self, name)!r}; use one of {', '.join(choices)}")
        if self.workspace_bytes is not None and operator.index(self.workspace_bytes) < 0:
            raise ValueError(f"workspace_bytes is {self.workspace_bytes}, but must be 0 or more")

    def space_of(self, task: Task, runner: Runner) -> Space:
        candidates, limit = runner.candidates(task), self.workspace_bytes
        if limit is not None and isinstance(task, Operator):
            needs = [catalog.program(task, schedule, runner.device).workspace_bytes for schedule in candidates]
            if min(needs) > limit:
                raise TaskError(f"{task.name} needs a workspace of {min(needs):,} bytes, and the limit is {limit:,}")
            candidates = [schedule for schedule, need in zip(candidates, needs, strict=True) if need <= limit]
        if self.space == "constrained":
            candidates = constrained(task, runner.device, candidates).kept
        if isinstance(task, CustomTask) and not runner.replayed and not (grid := task.kernel.grid_of_knobs).listable:
            return Space(candidates, lambda schedule: schedule in grid and task.kernel.allows(task, schedule), grid)
        return Space.listed(candidates)

    def strategy(self, task: Task, device: Device, space: Space, trials: int = USUAL_TRIALS) -> Strategy:
        random, model = np.random.default_rng(self.seed), self._model_for(task, device, space)
        if self.search == "random":
            return ListedSearch(space.candidates, random)
        planned = isinstance(task, Operator) or isinstance(space.candidates[0], Trace)
        blind = model == "analytic" and not planned  # it knows nothing of a program without a plan
        loaded = load_model(model, device.kind)
        predict = partial(loaded.predict if self.model is None else partial(checked_prediction, loaded), task, device)

        def among(candidates: Sequence[Schedule]) -> Strategy:
            if self.search in ("moses", "finetune"):
                from costmodel.search.strategies.moses import AdaptingSearch

                return AdaptingSearch(loaded, task, device, candidates, random, self.search, trials)
            if blind:
                return KnobSearch(candidates, random)
            if self.search == "ranked":
                return RankedSearch(candidates, predict(candidates), random)
            if not planned:
                others = [Device.from_json(spec) for spec in loaded.provenance.devices.values()][:MOST_ADVISERS]
                advice = [loaded.predict(task, other, candidates) for other in others if other != device]
                return KnobSearch(candidates, random, advice_us=[predict(candidates), *advice])
            features = plan_features(task, device, candidates).to_numpy()
            return GuidedSearch(candidates, predict(candidates), features, random)

        if self.search == "evolution" or space.grid:
            return Evolution(space, among, random, None if blind else predict)
        return among(self._drafted(task, device, space.candidates))

    def key(self, task: Task, runner: Runner, space: Space) -> dict[str, Any]:
        """All that a kept search must agree in. A task's name fixes its layout."""
        device = runner.device
        models = {"model": self._model_for(task, device, space), "draft": self.draft}
        return {
            **vars(
                replace(self, seed=int(self.seed), workspace_bytes=self.workspace_bytes and int(self.workspace_bytes))
            ),
            **{role: model and provenance_of(model, device.kind).id for role, model in models.items()},
            "task": task.name,
            "dtype": task.dtype,
            "device": device.name,
            "cache": runner.cache.value,
            "versions": catalog.family_versions(task, space.candidates),
            "candidates": len(space.candidates),
        }

    def _model_for(self, task: Task, device: Device, space: Space) -> ModelLike:
        """By default the adapted or the shipped model, unless it has no data on these families."""
        if self.model is not None or self.search == "random":
            return self.model or "analytic"
        model, families = usual_model(device), catalog.planned_families(task, space.candidates)
        learns = self.search in ("moses", "finetune")
        return model if learns or families <= set(provenance_of(model, device.kind).families) else "analytic"

    def _drafted(self, task: Task, device: Device, candidates: Sequence[Schedule]) -> Sequence[Schedule]:
        if self.draft is None and (len(candidates) <= 2 * POOL or not isinstance(task, Operator)):
            return candidates
        drafted_us = load_model(self.draft or "analytic", device.kind).predict(task, device, candidates)
        return [candidates[at] for at in np.argsort(drafted_us, kind="stable")[: VERIFIED if self.draft else 2 * POOL]]
