"""Splits by task, never by row. A test task is unseen on every device and in every dtype."""

import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from collectors.errors import DatasetError
from costmodel.tasks.networks import NETWORKS, network_tasks

# The networks held out of the shipped GPU and CPU records.
TEST_NETWORKS = (("qwen2.5-1.5b", "vit-large", "vgg-16"), ("darknet-53", "qwen2.5-0.5b", "t5-small"))
TEST_SHARE = 0.2
FEWEST_FOR_TEST = 5
# Ansor's keys give a convolution's padding as a word or as a number.
PADDED_KEY = re.compile(r'(\["[^"]*conv.*), *("SAME"|"VALID"|\d+)\]')


@dataclass(frozen=True)
class Split:
    train: tuple[str, ...]
    test: tuple[str, ...]


def split_tasks(index: pd.DataFrame, test: Sequence[str] | None = None) -> Split:
    """`test` names networks or tasks. None takes the usual test networks, or else a fifth of the tasks."""
    held_out = held_out_tasks(index, test)
    if not (rest := set(index["task"]) - set(held_out)):
        raise DatasetError("the test split takes every task, so none is left to train on")
    return Split(train=tuple(sorted(rest)), test=tuple(held_out))


def meaning(task: str) -> str:
    """Equal for names that may be one task, spelt two ways."""
    return match[1] if (match := PADDED_KEY.fullmatch(task)) else task


def fold_of(task: str, count: int) -> int:
    return zlib.crc32(task.encode()) % count


def with_other_spellings(chosen: Iterable[str], tasks: Iterable[str]) -> list[str]:
    meanings = set(map(meaning, chosen))
    return sorted(task for task in tasks if meaning(task) in meanings)


def held_out_tasks(index: pd.DataFrame, test: Sequence[str] | None) -> list[str]:
    tasks, networks = set(index["task"]), set(index["network"].dropna())
    if test is None:
        test = [network for usual in TEST_NETWORKS if set(usual) < networks for network in usual]
        if not test and len(tasks) >= FEWEST_FOR_TEST:
            ordered = sorted(tasks, key=lambda task: (zlib.crc32(task.encode()), task))
            return with_other_spellings(ordered[-round(TEST_SHARE * len(tasks)) :], tasks)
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
    return with_other_spellings(held_out, tasks)
