"""Splits by task, never by row. A test task is unseen on every device and in every dtype."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from collectors.errors import DatasetError
from costmodel.tasks.networks import NETWORKS, network_tasks

# The networks held out of the shipped GPU and CPU records.
TEST_NETWORKS = (("qwen2.5-1.5b", "vit-large", "vgg-16"), ("darknet-53", "qwen2.5-0.5b", "t5-small"))
TEST_SHARE = 0.2
FEWEST_FOR_TEST = 5
FEWEST_FOR_VALIDATION = 10


@dataclass(frozen=True)
class Split:
    train: tuple[str, ...]
    validation: tuple[str, ...]
    test: tuple[str, ...]


def split_tasks(index: pd.DataFrame, test: Sequence[str] | None = None, validation_share: float = 0.12) -> Split:
    """`test` names networks or tasks. None takes the usual test networks, or else a fifth of the tasks."""
    tasks = sorted(set(index["task"]), key=lambda task: (zlib.crc32(task.encode()), task))
    held_out = set(held_out_tasks(index, test))
    rest = [task for task in tasks if task not in held_out]
    if not rest:
        raise DatasetError("the test split takes every task, so none is left to train on")
    count = round(validation_share * len(rest)) if len(rest) >= FEWEST_FOR_VALIDATION else 0
    count = min(count, len(rest) - 1)
    return Split(
        train=tuple(sorted(rest[count:])), validation=tuple(sorted(rest[:count])), test=tuple(sorted(held_out))
    )


def held_out_tasks(index: pd.DataFrame, test: Sequence[str] | None) -> list[str]:
    tasks, networks = set(index["task"]), set(index["network"].dropna())
    if test is None:
        test = [network for usual in TEST_NETWORKS if set(usual) < networks for network in usual]
        if not test and len(tasks) >= FEWEST_FOR_TEST:
            ordered = sorted(tasks, key=lambda task: (zlib.crc32(task.encode()), task))
            return sorted(ordered[-round(TEST_SHARE * len(tasks)) :])
    held_out: set[str] = set()
    for name in test:
        found = set(index["task"][index["network"] == name]) | ({name} & tasks)
        if name in NETWORKS:  # a layer that it shares may be recorded under another network
            found |= {task.name for task in network_tasks(name)} & tasks
        if not found:
            raise DatasetError(
                f"the dataset has no network or task {name!r}; its networks: {', '.join(sorted(networks)) or 'none'}"
            )
        held_out |= found
    return sorted(held_out)
