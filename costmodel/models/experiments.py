"""Training, evaluation and prediction on whole datasets and tables, with test tasks kept apart."""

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
from costmodel.data.legality import is_legal, why_illegal
from costmodel.data.programs import Programs, place_of, programs_by_task
from costmodel.data.reading import Dataset
from costmodel.data.replay import recorded_devices
from costmodel.data.splits import Split, held_out_tasks, split_tasks
from costmodel.models.interface import CostModel, Run, fit_model
from costmodel.models.metrics import Scored, summarise
from costmodel.models.novelty import checked_prediction, doubts
from costmodel.models.registry import DEFAULT_MODEL, ModelLike, load_model, provenance_of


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
    """Trains the model in place on all but the test tasks, and returns the split.

    `test` names networks or tasks, and by default takes the usual test split. Past `max_rows` a sample is read.
    """
    split = split_tasks(task_index(dataset, cache), test)
    groups = load_groups(dataset, split.train, cache=cache, max_rows=max_rows, seed=seed)
    fit_model(model, groups, Run(seed, progress, checkpoint))
    return split


@dataclass(frozen=True)
class Evaluation:
    """A model's predictions for the test tasks of a dataset."""

    scored: list[Scored]
    seen_tasks: list[str]  # scored although the model was trained on them
    cautions: list[str]  # reasons to doubt the scores

    @property
    def title(self) -> str:
        tasks = len({item.group.task.name for item in self.scored})
        if self.seen_tasks:
            return f"{tasks} tasks, {len(self.seen_tasks)} of them seen in training"
        return f"{tasks} unseen tasks"

    def by_device(self) -> dict[str, list[Scored]]:
        names = sorted({item.group.device.name for item in self.scored})
        return {name: [item for item in self.scored if item.group.device.name == name] for name in names}

    def metrics(self) -> dict[str, Any]:
        """The contents of `metrics.json`."""
        return {
            **summarise(self.scored),
            "tasks_seen_in_training": self.seen_tasks,
            "cautions": self.cautions,
            "by_device": {name: summarise(scored) for name, scored in self.by_device().items()},
            "by_task": [_task_metrics(item) for item in self.scored],
        }


def _task_metrics(item: Scored) -> dict[str, Any]:
    group = item.group
    return {"task": group.task.name, "dtype": group.task.dtype, "device": group.device.name, **summarise([item])}


def evaluate(
    model: ModelLike,
    dataset: Dataset,
    *,
    test: Sequence[str] | None = None,
    cache: str | None = None,
    max_rows: int = MAX_ROWS,
    progress: Progress = silent,
) -> Evaluation:
    """Scores a model on the networks or tasks in `test`, and warns if it was trained on any of them.

    By default it takes the tasks that the model has not seen, or the usual test split if it has seen all or none.
    """
    index = task_index(dataset, cache)
    # A shipped model's name stands for another model on each kind of device.
    device_kinds = {device.kind for device in recorded_devices(dataset).values()}
    seen = {kind: set(provenance_of(model, kind).tasks) for kind in device_kinds}
    tasks = _tasks_to_score(index, set().union(*seen.values()), test)
    rows = index["rows"][index["task"].isin(tasks)].sum()
    if rows > max_rows:
        raise DatasetError(
            f"the test tasks have {rows:,} rows, and a sample would change their scores; raise max_rows or narrow test"
        )
    groups = load_groups(dataset, tasks, cache=cache, max_rows=max_rows)
    if not groups:
        raise DatasetError("the test tasks have no usable measurements")

    cautions = []
    seen_tasks = sorted({group.task.name for group in groups if group.task.name in seen[group.device.kind]})
    if seen_tasks:
        caution = f"the model was trained on {len(seen_tasks)} of these {len(tasks)} tasks, so this is no test of it"
        warnings.warn(caution, stacklevel=2)
        cautions.append(caution)
    scored = []
    for group in groups:
        loaded = load_model(model, group.device.kind)
        scored.append(Scored.of(loaded, group))
        cautions += doubts(loaded.provenance, group.task, group.device, group.schedules)
        progress("Evaluating", len(scored), len(groups))
    return Evaluation(scored, seen_tasks, list(dict.fromkeys(cautions)))


def _tasks_to_score(index: pd.DataFrame, seen: set[str], test: Sequence[str] | None) -> list[str]:
    tasks = set(index["task"])
    unseen = tasks - seen
    if test is None and unseen and unseen != tasks:
        return sorted(unseen)
    return held_out_tasks(index, test) or sorted(tasks)


def predict_table(model: CostModel, table: pd.DataFrame, device: Device, progress: Progress = silent) -> pd.DataFrame:
    """Returns a table of programs with three more columns: each prediction, and the ends of its interval."""
    programs = programs_by_task(table, device)
    _require_legal(table, programs, device, model)
    predicted_us = np.empty(len(table))
    low_us = np.empty(len(table))
    high_us = np.empty(len(table))
    for done, (task, (rows, schedules)) in enumerate(programs.items(), 1):
        with np.errstate(all="ignore"):  # another tool's knobs may divide by zero, which is reported below
            predicted_us[rows] = checked_prediction(model, task, device, schedules)
        low_us[rows], high_us[rows] = model.interval(schedules, predicted_us[rows])
        progress("Predicting", done, len(programs))
    is_sound = np.isfinite(predicted_us) & (predicted_us > 0)
    if not is_sound.all():
        raise DatasetError(f"{place_of(table, int(np.argmin(is_sound)))}: its knobs do not make a kernel")
    return table.assign(predicted_us=predicted_us, predicted_low_us=low_us, predicted_high_us=high_us)


def _require_legal(table: pd.DataFrame, programs: Programs, device: Device, model: CostModel) -> None:
    """Raises for knobs that make no kernel. Records of another known device get only a warning."""
    specs = provenance_of(DEFAULT_MODEL, device.kind).devices | model.provenance.devices
    others = [other for other in map(Device.from_json, specs.values()) if other.kind == device.kind]
    faults = []
    for task, (rows, schedules) in programs.items():
        for position, schedule in zip(rows, schedules, strict=True):
            if not is_legal(task, schedule, device):
                if not any(is_legal(task, schedule, other) for other in others):
                    raise DatasetError(f"{place_of(table, position)}: {why_illegal(task, schedule, device)}")
                faults.append((position, task, schedule))
    if faults:
        position, task, schedule = faults[0]
        example = f"{place_of(table, position)}: {why_illegal(task, schedule, device)}"
        warnings.warn(f"{len(faults):,} programs exist only on other devices, as in {example}", stacklevel=3)
