"""Splits by task and by device, never by row.

A test task is unseen on every device, in every dtype and under every name. A test device is unseen in every task.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from collectors.errors import DatasetError
from costmodel.data.identity import twins
from costmodel.tasks.networks import NETWORKS, network_tasks

GPU_TEST_NETWORKS = ("qwen2.5-1.5b", "vit-large", "vgg-16")  # held out of the shipped GPU records
CPU_TEST_NETWORKS = ("darknet-53", "qwen2.5-0.5b", "t5-small")  # held out of the shipped CPU records
FUSED_TEST_NETWORKS = (  # held out of `cpu-networks`: four whole architectures
    *("efficientnet_b0-192", "resnext50_32x4d-128"),
    *("gemma-2-bf16", "gemma-20", "gemma-64", "gemma-250"),
    *("phi-1", "phi-3", "phi-12", "phi-160-bf16"),
)
TEST_SHARE = 0.2  # of the tasks, in a dataset that has none of those sets of networks
MIN_TASKS_FOR_TEST = 5


@dataclass(frozen=True)
class HeldOut:
    """What is kept out of training. If it has both tasks and devices, only those tasks on those devices are scored."""

    tasks: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.tasks or self.devices)


@dataclass(frozen=True)
class Split:
    """The names of the tasks and devices on each side. A model's `split.json` stores it."""

    train: tuple[str, ...]
    test: tuple[str, ...]
    train_devices: tuple[str, ...] = ()
    test_devices: tuple[str, ...] = ()


def split_tasks(index: pd.DataFrame, test: Sequence[str] | None = None) -> Split:
    """Parts a `task_index` into what is trained on and what `held_out` gives."""
    kept_out = held_out(index, test)
    rest = index[(index["rows"] > 0) & ~index["task"].isin(kept_out.tasks) & ~index["device"].isin(kept_out.devices)]
    if rest.empty:
        raise DatasetError("the test split takes every task or every device, so nothing is left to train on")
    return Split(_distinct(rest["task"]), kept_out.tasks, _distinct(rest["device"]), kept_out.devices)


def held_out(index: pd.DataFrame, test: Sequence[str] | None) -> HeldOut:
    """Returns the test tasks, with their twins, and the test devices.

    Args:
        index: The dataset's `task_index`.
        test: Names of networks, tasks or devices. None takes the usual test networks, or else a fifth of the tasks.
    """
    if test is None:
        return HeldOut(tuple(twins(_default_test_tasks(index), index["task"])))
    other_names = {*index["task"], *index["network"]}
    devices = set(test) & (set(index["device"]) - other_names)
    tasks = _named_tasks(index, [name for name in test if name not in devices])
    return HeldOut(tuple(twins(tasks, index["task"])), tuple(sorted(devices)))


def fold_of(task: str, count: int) -> int:
    """Returns which of `count` folds a task is tested in. It is the same in every run and on every machine."""
    return _checksum(task) % count


def _default_test_tasks(index: pd.DataFrame) -> set[str]:
    networks = set(index["network"].dropna())
    test_networks: list[str] = []
    for usual in (GPU_TEST_NETWORKS, CPU_TEST_NETWORKS, FUSED_TEST_NETWORKS):
        if set(usual) < networks:
            test_networks += usual
    if test_networks:
        return _named_tasks(index, test_networks)
    tasks = sorted(set(index["task"]), key=lambda task: (_checksum(task), task))
    if len(tasks) < MIN_TASKS_FOR_TEST:
        return set()
    return set(tasks[-round(TEST_SHARE * len(tasks)) :])


def _named_tasks(index: pd.DataFrame, names: Sequence[str]) -> set[str]:
    """Returns the recorded tasks that have one of these names, or belong to a network that has."""
    tasks = set(index["task"])
    chosen: set[str] = set()
    for name in names:
        found = set(index["task"][index["network"] == name])
        if name in tasks:
            found.add(name)
        if name in NETWORKS:  # a layer that it shares may be recorded under another network
            found |= {task.name for task in network_tasks(name)} & tasks
        if not found:
            networks = ", ".join(_distinct(index["network"])) or "none"
            devices = ", ".join(_distinct(index["device"]))
            raise DatasetError(
                f"the dataset has no network, task or device {name!r}; its networks: {networks}; its devices: {devices}"
            )
        chosen |= found
    return chosen


def _distinct(names: pd.Series) -> tuple[str, ...]:
    return tuple(sorted(set(names.dropna())))


def _checksum(task: str) -> int:
    return zlib.crc32(task.encode())
