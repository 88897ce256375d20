"""Names the task of a file that holds one task, so that different tasks never share a name."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import orjson
import pandas as pd

from collectors.files import digest
from collectors.shards import list_shards
from costmodel.data.logs.log_file import LogFile, printable
from costmodel.data.logs.report import ImportReport
from costmodel.data.logs.rows import Row, canonical
from costmodel.data.logs.task_files import PATH_KEY, TaskFile, stored_files
from costmodel.data.reading import scan
from costmodel.data.tally import Tally

GENERIC_NAME = re.compile(r"(t4[-_]?)?(results?|outputs?|out|logs?|data|cache|t4)([-_]?t4)?", re.IGNORECASE)
PATH_DIGITS = 12


class TaskNames:
    """Gives a task the user's name for it, or else the file's, or else one made from the file's path."""

    def __init__(self, given: str | None, dataset: Path, report: ImportReport) -> None:
        self._given = given and printable(given)
        self._shards = list_shards(dataset)
        self._report = report
        self._stated: set[str] = set()
        self._files: dict[str, list[TaskFile]] = defaultdict(list)

    def stated(self, name: str) -> str:
        """Returns the name for a task that its file identifies in full."""
        self._stated.add(name)
        return self._given or printable(name)

    def named_after_path(
        self, file: LogFile, parts: Sequence[str], rows: list[Row], *, states_task: bool = False
    ) -> list[Row]:
        """Returns a file's rows, which have their device, with a task for them.

        The name is the last of `parts`, with as many of those before it as it takes to tell it from other files. With
        `states_task` that last part is the file's own word for its task, and other runs of the task share it.
        """
        if self._given:
            task = self.stated(parts[-1] if states_task else file.place)
            return [row | {"task": task} for row in rows]
        path_hash = digest(str(file.location))[:PATH_DIGITS]
        own = TaskFile.of(path_hash, pd.DataFrame(rows, columns=["device", "schedule", "latency_us"]))
        task = self._first_free_name(file, parts, own, states_task)
        self._files[task].append(own)
        return [row | {"task": task, "details": _with_path(row.get("details"), path_hash)} for row in rows]

    def note_pooling(self) -> None:
        """Tells the user if the name that they gave covers what could be several tasks."""
        if self._given and len(self._stated) > 1:
            examples = ", ".join(sorted(self._stated)[:3])
            self._report.note(f"task={self._given} makes one task of {len(self._stated):,}: {examples}")

    def _first_free_name(self, file: LogFile, parts: Sequence[str], own: TaskFile, states_task: bool) -> str:
        wanted, *others = _candidates(parts)
        if self._is_free(wanted, own, states_task):
            return wanted
        last_resort = printable(f"{digest(sorted(own.timings))[:PATH_DIGITS]}/{parts[-1]}")
        name = next((other for other in others if self._is_free(other, own, states_task)), last_resort)
        self._report.note(f"{file.place} is the task {name}, since {wanted} is another file's. Set task=NAME")
        return name

    def _is_free(self, name: str, own: TaskFile, states_task: bool) -> bool:
        """Whether only this file has the name, or only files of the same task."""
        device_is_known = own.device not in self._report.made_up_devices

        def may_share(other: TaskFile) -> bool:
            if own.is_same_log(other) or (states_task and own.may_be_other_run(other)):
                return True
            return device_is_known and own.is_other_device(other)

        stored = stored_files(self._shards, name) if name in self._stored_tasks else []
        rivals = stored + self._files[name]
        if any(map(own.is_same_log, rivals)):
            # Earlier releases pooled files. The first of those to come again keeps the name, and the others move out.
            rivals = [rival for rival in rivals if rival.path_hash]
        return all(map(may_share, rivals))

    @cached_property
    def _stored_tasks(self) -> set[str]:
        tally = Tally(["task"])
        for table in scan(self._shards, tally.keys, coded=True):
            tally.add(table)
        return set(tally.frame()["task"])


def _candidates(parts: Sequence[str]) -> Iterator[str]:
    """Yields ever longer ends of a path, but none that starts with a word such as `results`, which names nothing."""
    for start in reversed(range(len(parts))):
        if start == 0 or not GENERIC_NAME.fullmatch(parts[start]):
            yield printable(str(Path(*parts[start:])))


def _with_path(details: str | None, path_hash: str) -> str:
    return canonical(orjson.loads(details or "{}") | {PATH_KEY: path_hash})
