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
WORKLOAD = re.compile(r'\["(?P<numbering>workload|[0-9a-f]{8})-(?P<number>-?\d+)",(?P<arguments>\[.*)\]')
# `dataset export` adds the dtype and the cache mode to a task's name.
EXPORT_SUFFIX = re.compile(r" (b?float\d+|unknown)( warm)?$")


def task_identity(task: str) -> str:
    """Returns a key that is equal for all spellings of a task. Use it to deal tasks into folds.

    It errs towards equality: MetaSchedule workloads with equal argument shapes share a key. To ask whether a model
    has seen a task, use `twins`, which tells those apart and also knows the names of earlier imports.
    """
    task = EXPORT_SUFFIX.sub("", task)
    if workload := WORKLOAD.fullmatch(task):
        return workload["arguments"]
    if convolution := PADDED_CONVOLUTION.fullmatch(task):
        return convolution[1]
    return task


def twins(known: Iterable[str], tasks: Iterable[str]) -> list[str]:
    """Returns those of `tasks` that are, or may be, one of the `known` tasks under any name.

    Example:
        seen_in_training = twins(model.provenance.tasks, index["task"])
    """
    known = set(known)
    known_shortened = {_shortened(task) for task in known}
    known_by_identity = defaultdict(list)
    for task in known:
        known_by_identity[task_identity(task)].append(task)

    def has_twin(task: str) -> bool:
        if task in known_shortened or _shortened(task) in known:
            return True
        return any(not _are_different_workloads(task, other) for other in known_by_identity[task_identity(task)])

    return sorted(filter(has_twin, set(tasks)))


def _are_different_workloads(first: str, second: str) -> bool:
    """Two hashes can be compared, and so can two numbers in one database. Any other pair proves nothing."""
    one = WORKLOAD.match(first)
    other = WORKLOAD.match(second)
    if one is None or other is None:
        return False
    return one["numbering"] == other["numbering"] and one["number"] != other["number"]


def _shortened(task: str) -> str:
    """Returns what earlier releases called a task that is named after a file: no folder, and nothing after a dot."""
    return task.rpartition("/")[2].partition(".")[0]
