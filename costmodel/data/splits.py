"""Splits by task, never by row. A test task is unseen on every device, in every dtype and under every name."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from collectors.errors import DatasetError
from costmodel.data.identity import twins
from costmodel.tasks.networks import NETWORKS, network_tasks

GPU_TEST_NETWORKS = ("qwen2.5-1.5b", "vit-large", "vgg-16")  # held out of the shipped GPU records
CPU_TEST_NETWORKS = ("darknet-53", "qwen2.5-0.5b", "t5-small")  # held out of the shipped CPU records
TEST_SHARE = 0.2  # of the tasks, in a dataset that has neither set of networks
MIN_TASKS_FOR_TEST = 5


@dataclass(frozen=True)
class Split:
    train: tuple[str, ...]
    test: tuple[str, ...]


def split_tasks(index: pd.DataFrame, test: Sequence[str] | None = None) -> Split:
    """Parts the tasks of a `task_index` into those to train on and those that `held_out_tasks` gives."""
    held_out = held_out_tasks(index, test)
    rest = set(index["task"]) - set(held_out)
    if not rest:
        raise DatasetError("the test split takes every task, so none is left to train on")
    return Split(train=tuple(sorted(rest)), test=tuple(held_out))


def held_out_tasks(index: pd.DataFrame, test: Sequence[str] | None) -> list[str]:
    """Returns the test tasks, with their twins.

    Args:
        index: The dataset's `task_index`.
        test: Names of networks or tasks. None takes the usual test networks, or else a fifth of the tasks.
    """
    chosen = _default_test_tasks(index) if test is None else _named_tasks(index, test)
    return twins(chosen, index["task"])


def fold_of(task: str, count: int) -> int:
    """Returns which of `count` folds a task is tested in. It is the same in every run and on every machine."""
    return _checksum(task) % count


def _default_test_tasks(index: pd.DataFrame) -> set[str]:
    networks = set(index["network"].dropna())
    test_networks: list[str] = []
    for usual in (GPU_TEST_NETWORKS, CPU_TEST_NETWORKS):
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
            networks = ", ".join(sorted(set(index["network"].dropna()))) or "none"
            raise DatasetError(f"the dataset has no network or task {name!r}; its networks: {networks}")
        chosen |= found
    return chosen


def _checksum(task: str) -> int:
    return zlib.crc32(task.encode())
