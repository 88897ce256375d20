"""Scores models on what they have not seen. Models that are scored together get the same tasks."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from collectors.errors import DatasetError
from collectors.progress import Progress, silent
from costmodel.data.groups import MAX_ROWS, Group, load_groups, task_index
from costmodel.data.identity import twins
from costmodel.data.reading import Dataset
from costmodel.data.replay import recorded_devices
from costmodel.data.splits import HeldOut, Split, held_out
from costmodel.models.features import PlannedSchedules
from costmodel.models.interface import CostModel, scores_of
from costmodel.models.metrics import Scored, summarise
from costmodel.models.novelty import doubts
from costmodel.models.registry import ModelLike, folder_of, load_model, provenance_of
from costmodel.models.storage import read_split


@dataclass(frozen=True)
class Evaluation:
    """A model's predictions for the test tasks of a dataset."""

    scored: list[Scored]
    seen_tasks: list[str]  # scored although the model was trained on them
    cautions: list[str]  # reasons to doubt the scores
    unseen_devices: tuple[str, ...] = ()  # that were held out; their tasks may be known from other devices

    @property
    def title(self) -> str:
        tasks = len({item.group.task.name for item in self.scored})
        if self.unseen_devices:
            others = f", {len(self.seen_tasks)} of them seen on other devices" if self.seen_tasks else ""
            return f"{tasks} {'' if others else 'unseen '}tasks on the unseen {', '.join(self.unseen_devices)}{others}"
        if self.seen_tasks:
            return f"{tasks} tasks, {len(self.seen_tasks)} of them seen in training"
        return f"{tasks} unseen tasks"

    @property
    def is_test(self) -> bool:
        return bool(self.unseen_devices) or not self.seen_tasks

    @property
    def is_latency(self) -> bool:
        return all(item.is_latency for item in self.scored)

    def by_device(self) -> dict[str, list[Scored]]:
        names = sorted({item.group.device.name for item in self.scored})
        return {name: [item for item in self.scored if item.group.device.name == name] for name in names}

    @cached_property
    def by_network(self) -> dict[str, list[Scored]]:
        """Each network's tasks, as if they belonged to no other."""
        networks: dict[str, list[Scored]] = {}
        for item in self.scored:
            for name in item.group.networks:
                networks.setdefault(name, []).append(replace(item, group=replace(item.group, networks=(name,))))
        return dict(sorted(networks.items()))

    @cached_property
    def summary(self) -> dict[str, float | None]:
        return summarise(self.scored)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """Its part of `metrics.json`."""
        return {
            **self.summary,
            "tasks_seen_in_training": self.seen_tasks,
            "unseen_devices": self.unseen_devices,
            "cautions": self.cautions,
            "by_device": {name: summarise(scored) for name, scored in self.by_device().items()},
            "by_network": {name: summarise(scored) for name, scored in self.by_network.items()},
            "by_task": [_names(item.group) | summarise([item]) for item in self.scored],
        }

    def predictions(self) -> pd.DataFrame:
        """A row for each program, with its measured time, and its predicted time or its score."""
        return pd.concat(map(_predictions, self.scored), ignore_index=True)


def evaluate(
    models: Sequence[ModelLike],
    dataset: Dataset,
    *,
    test: Sequence[str] | None = None,
    cache: str | None = None,
    max_rows: int = MAX_ROWS,
    progress: Progress = silent,
) -> list[Evaluation]:
    """Scores each model on the networks, tasks or devices in `test`, and warns if it was trained on any of them.

    By default they are what all the models' saved splits hold out.
    """
    index = task_index(dataset, cache)
    # A shipped model's name stands for another model on each kind of device.
    device_kinds = sorted({device.kind for device in recorded_devices(dataset).values()})
    tested = _default_test(models, device_kinds, index) if test is None else held_out(index, test)
    rows = _lines_of(index, tested)["rows"].sum()
    if rows > max_rows:
        raise DatasetError(
            f"the test tasks have {rows:,} rows, and a sample would change their scores; raise max_rows or narrow test"
        )
    groups = load_scored_groups(dataset, tested, cache, max_rows)
    if not groups:
        raise DatasetError("the test tasks have no usable measurements")

    scored: list[list[Scored]] = [[] for _ in models]
    for done, group in enumerate(groups, 1):
        planned = replace(group, schedules=PlannedSchedules(group.task, group.device, group.schedules))
        for model, own in zip(models, scored, strict=True):
            own.append(replace(Scored.of(load_model(model, group.device.kind), planned), group=group))
        progress("Evaluating", done, len(groups))
    return [_evaluation(model, own, tested) for model, own in zip(models, scored, strict=True)]


def load_scored_groups(
    dataset: Dataset, tested: HeldOut, cache: str | None = None, max_rows: int = MAX_ROWS
) -> list[Group]:
    """The groups that a test scores. With nothing held out, they are all."""
    return load_groups(dataset, tested.tasks or None, devices=tested.devices or None, cache=cache, max_rows=max_rows)


def _lines_of(index: pd.DataFrame, tested: HeldOut) -> pd.DataFrame:
    if tested.tasks:
        index = index[index["task"].isin(tested.tasks)]
    return index[index["device"].isin(tested.devices)] if tested.devices else index


def _default_test(models: Sequence[ModelLike], device_kinds: Sequence[str], index: pd.DataFrame) -> HeldOut:
    """What every model holds out. If none tells, the usual test split."""
    own_tests = [test for model in models if (test := _own_test(model, device_kinds, index))]
    if not own_tests:
        return held_out(index, None)
    tasks = [set(test.tasks) for test in own_tests if test.tasks]
    devices = [set(test.devices) for test in own_tests if test.devices]
    common = HeldOut(_common(tasks), _common(devices))
    if (tasks and not common.tasks) or (devices and not common.devices):
        raise DatasetError("these models have no test in common; train them with the same test=, or give one here")
    return common


def _common(sets: Sequence[set[str]]) -> tuple[str, ...]:
    return tuple(sorted(set.intersection(*sets))) if sets else ()


def _own_test(model: ModelLike, device_kinds: Sequence[str], index: pd.DataFrame) -> HeldOut:
    """The model's saved test split, if the dataset has any of it. Otherwise the tasks that it has not been given."""
    tasks = set(index["task"])
    splits = [split for kind in device_kinds if (split := _saved_split(model, kind))]
    seen = {task for kind in device_kinds for task in provenance_of(model, kind).tasks}
    saved = HeldOut(
        tuple(twins((task for split in splits for task in split.test), tasks)),
        tuple(sorted({device for split in splits for device in split.test_devices} & set(index["device"]))),
    )
    if saved and not _lines_of(index, saved).empty:
        return saved
    # Sampling may have dropped a training task, which makes it no test task.
    unseen = tasks - set(twins(seen.union(*(split.train for split in splits)), tasks))
    return HeldOut(tuple(sorted(unseen))) if unseen != tasks else HeldOut()


def _saved_split(model: ModelLike, device_kind: str) -> Split | None:
    folder = None if isinstance(model, CostModel) else folder_of(model, device_kind)
    return read_split(folder) if folder else None


def _evaluation(model: ModelLike, scored: list[Scored], tested: HeldOut) -> Evaluation:
    groups = [item.group for item in scored]
    seen_tasks: set[str] = set()
    seen_devices: set[str] = set()
    cautions: list[str] = []
    for kind in {group.device.kind for group in groups}:
        provenance = provenance_of(model, kind)
        own = [group for group in groups if group.device.kind == kind]
        seen_tasks.update(twins(provenance.tasks, (group.task.name for group in own)))
        seen_devices.update(provenance.devices)
        for group in own:
            cautions += doubts(provenance, group.task, group.device, group.schedules)

    unseen_devices = () if seen_devices & set(tested.devices) else tested.devices
    if seen_tasks and not unseen_devices:
        tasks = len({group.task.name for group in groups})
        caution = f"the model was trained on {len(seen_tasks)} of these {tasks} tasks, so this is no test of it"
        warnings.warn(caution, stacklevel=3)
        cautions.insert(0, caution)
    return Evaluation(scored, sorted(seen_tasks), list(dict.fromkeys(cautions)), unseen_devices)


def _names(group: Group) -> dict[str, Any]:
    return {"task": group.task.name, "dtype": group.task.dtype, "device": group.device.name}


def _predictions(item: Scored) -> pd.DataFrame:
    group = item.group
    columns = _names(group) | {
        "family": [schedule.family for schedule in group.schedules],
        "schedule": [schedule.json for schedule in group.schedules],
        "measured_us": group.latency_us,
        "rank": 1 + np.argsort(item.picks(len(group.schedules))),
    }
    if not item.is_latency:
        return pd.DataFrame(columns | {"score": scores_of(item.predicted_us)})
    low_us, high_us = (np.nan, np.nan) if item.interval_us is None else item.interval_us
    times = {"predicted_us": item.predicted_us, "predicted_low_us": low_us, "predicted_high_us": high_us}
    return pd.DataFrame(columns | times)
