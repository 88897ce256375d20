"""Tells whether two imported files that would give a task one name are of one task."""

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import orjson
import pandas as pd
import pyarrow.compute as pc

from collectors.errors import DatasetError
from costmodel.data.reading import Dataset, locate, read, scan

PATH_KEY = "path_hash"  # in `details`: the file that a task is named after
STORED_PATH = re.compile(rf'"{PATH_KEY}":"([0-9a-f]+)"')
FAMILIES_NAMED_BY_FILE = ("t4", "kernel_tuner")
MAX_RUN_RATIO = 1.25  # between the times of one task's programs in two runs on one device, in the median


@dataclass(frozen=True, kw_only=True)
class TaskFile:
    """What is known of a file whose rows have, or would like, some task name."""

    path_hash: str  # empty if the user named the task, and for the rows of an earlier release
    device: str
    knobs: frozenset[str]
    timings: frozenset[tuple[str, float]]  # each successful program, with its latency

    @classmethod
    def of(cls, path_hash: str, rows: pd.DataFrame) -> "TaskFile":
        timed = rows.dropna(subset="latency_us")
        stored_latencies = timed["latency_us"].to_numpy(np.float32).tolist()
        first_schedule = orjson.loads(rows["schedule"].iloc[0])
        return cls(
            path_hash=path_hash,
            device=rows["device"].iloc[0],
            knobs=frozenset(first_schedule if isinstance(first_schedule, dict) else ()),
            timings=frozenset(zip(timed["schedule"], stored_latencies, strict=True)),
        )

    def is_same_log(self, other: "TaskFile") -> bool:
        """Whether both are one file, which may have been moved, grown or written anew."""
        if self.path_hash == other.path_hash and self.knobs == other.knobs:
            return True
        shared = len(self.timings & other.timings)
        return 0 < shared == min(len(self.timings), len(other.timings))

    def is_other_device(self, other: "TaskFile") -> bool:
        """Whether both tune the same knobs on different devices."""
        return self.device != other.device and self.knobs == other.knobs

    def may_be_other_run(self, other: "TaskFile") -> bool:
        """Whether nothing speaks against their being runs of one kernel on one input."""
        if self.device != other.device:
            return True
        theirs = dict(other.timings)
        ratios = [latency / theirs[program] for program, latency in self.timings if program in theirs]
        times_agree = not ratios or 1 / MAX_RUN_RATIO <= float(np.median(ratios)) <= MAX_RUN_RATIO
        return self.knobs == other.knobs and times_agree


def stored_files(dataset: Dataset, task: str) -> list[TaskFile]:
    """Returns the files from which a dataset has the rows of a task."""
    rows = read(dataset, task=task, columns=["device", "origin", "schedule", "latency_us", "details"])
    rows[PATH_KEY] = rows["details"].fillna("").astype(str).str.extract(STORED_PATH)[0].fillna("")
    files = rows.groupby([PATH_KEY, "device", "origin"], dropna=False)
    return [TaskFile.of(path_hash, file_rows) for (path_hash, _, _), file_rows in files]


def require_distinct_tasks(datasets: Dataset) -> None:
    """Raises if separate imports gave one name to different tasks, which using the datasets together would pool."""
    folders = [path for path in locate(datasets) if path.is_dir()]
    if len(folders) < 2:
        return
    holders = defaultdict(list)
    for folder in folders:
        for task in _tasks_named_by_file(folder):
            holders[task].append(folder)
    for task, its_folders in holders.items():
        for first, second in itertools.combinations(its_folders, 2):
            if any(itertools.starmap(_clash, itertools.product(stored_files(first, task), stored_files(second, task)))):
                raise DatasetError(
                    f"{first} and {second} both have a task called {task}, but with other knobs or times. Import their "
                    "logs into one dataset, which keeps them apart, or name them with task="
                )


def _tasks_named_by_file(folder: Path) -> set[str]:
    tasks = set()
    for table in scan(folder, ["task", "family"], coded=True, damaged=[]):
        tasks.update(table.filter(pc.field("family").isin(FAMILIES_NAMED_BY_FILE))["task"].unique().to_pylist())
    return tasks


def _clash(first: TaskFile, second: TaskFile) -> bool:
    named_by_us = bool(first.path_hash and second.path_hash)
    return named_by_us and not first.is_same_log(second) and not first.may_be_other_run(second)
