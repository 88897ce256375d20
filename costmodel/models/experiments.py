"""Training and evaluation on a dataset, with test tasks kept apart."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from collectors.device import Device
from collectors.errors import DatasetError
from collectors.progress import Progress, silent
from costmodel.data.groups import MOST_ROWS, load_groups, task_index
from costmodel.data.programs import programs_by_task
from costmodel.data.reading import Dataset
from costmodel.data.replay import recorded_devices
from costmodel.data.splits import Split, held_out_tasks, split_tasks
from costmodel.kernels.schedule import Schedule
from costmodel.models.interface import CostModel
from costmodel.models.metrics import Scored, summarise
from costmodel.models.registry import ModelLike, load_model, provenance_of
from costmodel.tasks.operators import Task


def train(
    model: CostModel,
    dataset: Dataset,
    *,
    test: Sequence[str] | None = None,
    validation_share: float = 0.12,
    cache: str | None = None,
    max_rows: int = MOST_ROWS,
    seed: int = 0,
    progress: Progress = silent,
) -> Split:
    split = split_tasks(task_index(dataset, cache), test, validation_share)
    groups = load_groups(dataset, split.train + split.validation, cache=cache, max_rows=max_rows, seed=seed)
    held_out = set(split.validation)
    model.fit(
        [group for group in groups if group.task.name not in held_out],
        [group for group in groups if group.task.name in held_out],
        seed=seed,
        progress=progress,
    )
    return split


@dataclass(frozen=True)
class Evaluation:
    scored: list[Scored]
    seen_tasks: list[str]  # scored although the model was trained on them

    @property
    def title(self) -> str:
        tasks = len({item.group.task.name for item in self.scored})
        return (
            f"{tasks} tasks, {len(self.seen_tasks)} of them seen in training"
            if self.seen_tasks
            else f"{tasks} unseen tasks"
        )

    def metrics(self) -> dict[str, Any]:
        devices = sorted({item.group.device.name for item in self.scored})
        return {
            **summarise(self.scored),
            "tasks_seen_in_training": self.seen_tasks,
            "by_device": {name: summarise([s for s in self.scored if s.group.device.name == name]) for name in devices},
            "by_task": [
                {
                    "task": s.group.task.name,
                    "dtype": s.group.task.dtype,
                    "device": s.group.device.name,
                    **summarise([s]),
                }
                for s in self.scored
            ],
        }


def evaluate(
    model: ModelLike,
    dataset: Dataset,
    *,
    test: Sequence[str] | None = None,
    cache: str | None = None,
    max_rows: int = MOST_ROWS,
    progress: Progress = silent,
) -> Evaluation:
    """By default on the tasks that the model has not seen; if it has seen all or none, on the usual test split."""
    index = task_index(dataset, cache)
    seen = {
        kind: set(provenance_of(model, kind).tasks) for kind in {d.kind for d in recorded_devices(dataset).values()}
    }
    every = set(index["task"])
    unseen = every.difference(*seen.values())
    tasks = sorted(unseen) if test is None and set() < unseen < every else held_out_tasks(index, test) or sorted(every)
    if (rows := index["rows"][index["task"].isin(tasks)].sum()) > max_rows:
        raise DatasetError(
            f"the test tasks have {rows:,} rows, and a sample would change their scores; raise max_rows or narrow test"
        )
    groups, scored = load_groups(dataset, tasks, cache=cache, max_rows=max_rows), []
    if not groups:
        raise DatasetError("the test tasks have no usable measurements")
    for group in groups:
        scored.append(
            Scored(
                group,
                checked_prediction(load_model(model, group.device.kind), group.task, group.device, group.schedules),
            )
        )
        progress("Evaluating", len(scored), len(groups))
    seen_tasks = sorted({group.task.name for group in groups if group.task.name in seen[group.device.kind]})
    if seen_tasks:
        warnings.warn(
            f"the model was trained on {len(seen_tasks)} of these {len(tasks)} tasks, so this is no test of it",
            stacklevel=2,
        )
    return Evaluation(scored, seen_tasks)


def predict_table(model: CostModel, table: pd.DataFrame, device: Device, progress: Progress = silent) -> pd.DataFrame:
    """The table with a `predicted_us` column."""
    predicted, programs = np.empty(len(table)), programs_by_task(table, device)
    for done, (task, (rows, schedules)) in enumerate(programs.items(), 1):
        with np.errstate(all="ignore"):
            predicted[rows] = checked_prediction(model, task, device, schedules)
        progress("Predicting", done, len(programs))
    if not (sound := np.isfinite(predicted) & (predicted > 0)).all():
        raise DatasetError(f"row {np.argmin(sound)}: its knobs do not make a kernel")
    return table.assign(predicted_us=predicted)


def checked_prediction(model: CostModel, task: Task, device: Device, schedules: Sequence[Schedule]) -> np.ndarray:
    for family in sorted({schedule.family for schedule in schedules}):
        if not model.knows(family):
            warnings.warn(
                f"the {model.kind} model has never seen the {family} family, so its predictions are guesses",
                stacklevel=1,
            )
    return model.predict(task, device, schedules)
