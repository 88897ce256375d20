"""Training on a whole dataset with its test tasks kept apart, and prediction for a whole table."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd

from collectors.device import Device
from collectors.errors import DatasetError
from collectors.progress import Progress, silent
from costmodel.data.groups import MAX_ROWS, Group, load_groups, task_index
from costmodel.data.legality import is_legal, why_illegal
from costmodel.data.programs import Programs, place_of, programs_by_task
from costmodel.data.reading import Dataset
from costmodel.data.splits import Split, split_tasks
from costmodel.models.interface import CostModel, Run, fit_model, scores_of
from costmodel.models.novelty import checked_prediction
from costmodel.models.registry import DEFAULT_MODEL, provenance_of


def train(
    model: CostModel,
    dataset: Dataset,
    *,
    test: Sequence[str] | None = None,
    cache: str | None = None,
    max_rows: int = MAX_ROWS,
    seed: int = 0,
    progress: Progress = silent,
) -> Split:
    """Trains the model in place on all but the test tasks, and returns the split.

    `test` names networks, tasks or devices, and by default takes the usual split. Past `max_rows` a sample is read.
    """
    split, groups = training_groups(dataset, test, cache, max_rows, seed)
    fit_model(model, groups, Run(seed, progress))
    return split


def training_groups(
    dataset: Dataset, test: Sequence[str] | None, cache: str | None, max_rows: int, seed: int
) -> tuple[Split, list[Group]]:
    """The split, and the measurements on its training side."""
    split = split_tasks(task_index(dataset, cache), test)
    groups = load_groups(dataset, split.train, devices=split.train_devices, cache=cache, max_rows=max_rows, seed=seed)
    if not groups:
        raise DatasetError("the training tasks have no usable measurements")
    return split, groups


def predict_table(model: CostModel, table: pd.DataFrame, device: Device, progress: Progress = silent) -> pd.DataFrame:
    """Returns a table of programs with three more columns: each prediction, and the ends of its interval.

    A model that only ranks adds one, `score`, which compares programs of the same task.
    """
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
    if not model.predicts_latency:
        return table.assign(score=scores_of(predicted_us))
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
