"""Tells when two names may stand for one task, so that a task that was trained on is never taken for unseen.

One task can have several names. Tools spell it in different ways, and earlier releases named imported tasks
differently. Models remember only the names that they were trained on, so everything here works from names alone.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

# TVM's keys give a convolution's padding as a word or as a number.
PADDED_CONVOLUTION = re.compile(r'(\["[^"]*conv.*), *("SAME"|"VALID"|\d+)\]')
# A MetaSchedule workload is named by TVM's hash of it, or else by a database and its number there.
WORKLOAD = re.compile(r'\["(?P<numbering>workload|[0-9a-f]{8})-(?P<number>[^"]+)"(?P<arguments>,\[.*\])?\]')
# AutoTVM's keyword arguments, which earlier releases left out of a task's name.
KEYWORD_ARGUMENTS = re.compile(r",\{.*\}(?=\]$)")
# An AutoHeuristic task is named by its operator and sizes, and then by its layout and dtypes.
AUTOHEURISTIC_PREFIX = "inductor "
VARIANT_SEPARATOR = "; "
# `dataset export` adds the dtype and the cache mode to a task's name.
EXPORT_SUFFIX = re.compile(r" (b?float\d+|unknown)( warm)?$")


def task_identity(task: str) -> str:
    """Returns a key that is equal for all spellings of a task. Use it to deal tasks into folds.

    It errs towards equality: MetaSchedule workloads with equal argument shapes share a key. To ask whether a model
    has seen a task, use `twins`, which tells those apart and also knows the names of earlier imports.
    """
    task = EXPORT_SUFFIX.sub("", task)
    if task.startswith(AUTOHEURISTIC_PREFIX):
        return task.partition(VARIANT_SEPARATOR)[0]
    if workload := WORKLOAD.fullmatch(task):
        return f"workload{workload['arguments'] or ''}"
    if convolution := PADDED_CONVOLUTION.fullmatch(task):
        return convolution[1]
    return task


def twins(known: Iterable[str], tasks: Iterable[str]) -> list[str]:
    """Returns those of `tasks` that are, or may be, one of the `known` tasks under any name.

    Example:
        seen_in_training = twins(model.provenance.tasks, index["task"])
    """
    index = TwinIndex(known)
    return sorted(task for task in set(tasks) if index.twins_of(task))


class TwinIndex:
    """Finds a task's twins among many tasks, without comparing it with each."""

    def __init__(self, tasks: Iterable[str]) -> None:
        self._tasks = set(tasks)
        self._by_identity: dict[str, list[str]] = defaultdict(list)
        self._by_former_name: dict[str, list[str]] = defaultdict(list)
        for task in self._tasks:
            self._by_identity[task_identity(task)].append(task)
            self._by_former_name[_former_name(task)].append(task)

    def twins_of(self, task: str) -> set[str]:
        """Returns the tasks of the index that are, or may be, this one."""
        alike = self._by_identity.get(task_identity(task), [])
        found = {other for other in alike if not _are_different_workloads(task, other)}
        found.update(self._by_former_name.get(task, []))
        return found | ({_former_name(task)} & self._tasks)


def _are_different_workloads(first: str, second: str) -> bool:
    """Two hashes can be compared, and so can two numbers in one database. Any other pair proves nothing."""
    one = WORKLOAD.match(first)
    other = WORKLOAD.match(second)
    if one is None or other is None:
        return False
    return one["numbering"] == other["numbering"] and one["number"] != other["number"]


def _former_name(task: str) -> str:
    """Returns what earlier releases called an imported task. Of a file's path they kept the name, up to a dot."""
    if task.startswith('["'):
        return KEYWORD_ARGUMENTS.sub("", task)
    return task.rpartition("/")[2].partition(".")[0]
