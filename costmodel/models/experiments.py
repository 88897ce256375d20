"""Training and evaluation on a dataset, with test tasks kept apart."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from collectors.device import Device
from collectors.errors import DatasetError
from collectors.progress import Progress, silent
from costmodel.data.groups import MAX_ROWS, load_groups, task_index
from costmodel.data.programs import programs_by_task
from costmodel.data.reading import Dataset
from costmodel.data.replay import recorded_devices
from costmodel.data.splits import Split, held_out_tasks, split_tasks
from costmodel.models.interface import CostModel, Run, fit_model
from costmodel.models.metrics import Scored, summarise
from costmodel.models.novelty import checked_prediction, doubts
from costmodel.models.registry import ModelLike, load_model, provenance_of


def train(
    model: CostModel,
    dataset: Dataset,
    *,
    test: Sequence[str] | None = None,
    cache: str | None = None,
    max_rows: int = MAX_ROWS,
    seed: int = 0,
    checkpoint: Path | None = None,
    progress: Progress = silent,
) -> Split:
    split = split_tasks(task_index(dataset, cache), test)
    groups = load_groups(dataset, split.train, cache=cache, max_rows=max_rows, seed=seed)
    fit_model(model, groups, Run(seed, progress, checkpoint))
    return split


@dataclass(frozen=True)
class Evaluation:
    scored: list[Scored]
    seen_tasks: list[str]  # scored although the model was trained on them
    cautions: list[str]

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
            "cautions": self.cautions,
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
    max_rows: int = MAX_ROWS,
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
    cautions: dict[str, None] = {}
    for group in groups:
        loaded = load_model(model, group.device.kind)
        scored.append(Scored.of(loaded, group))
        cautions |= dict.fromkeys(doubts(loaded.provenance, group.task, group.device, group.schedules))
        progress("Evaluating", len(scored), len(groups))
    seen_tasks = sorted({group.task.name for group in groups if group.task.name in seen[group.device.kind]})
    if seen_tasks:
        caution = f"the model was trained on {len(seen_tasks)} of these {len(tasks)} tasks, so this is no test of it"
        warnings.warn(caution, stacklevel=2)
        cautions = {caution: None, **cautions}
    return Evaluation(scored, seen_tasks, list(cautions))


def predict_table(model: CostModel, table: pd.DataFrame, device: Device, progress: Progress = silent) -> pd.DataFrame:
    """The table with each prediction and the ends of its interval."""
    predicted, ends, programs = np.empty(len(table)), np.empty((2, len(table))), programs_by_task(table, device)
    for done, (task, (rows, schedules)) in enumerate(programs.items(), 1):
        with np.errstate(all="ignore"):
            predicted[rows] = checked_prediction(model, task, device, schedules)
        ends[:, rows] = model.interval(schedules, predicted[rows])
        progress("Predicting", done, len(programs))
    if not (sound := np.isfinite(predicted) & (predicted > 0)).all():
        raise DatasetError(f"row {np.argmin(sound)}: its knobs do not make a kernel")
    return table.assign(predicted_us=predicted, predicted_low_us=ends[0], predicted_high_us=ends[1])
