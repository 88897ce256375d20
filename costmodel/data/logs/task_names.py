"""Names the task of a file that holds one task, so that different tasks never share a name."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import orjson
import pandas as pd

from collectors.files import digest
from collectors.shards import list_shards
from costmodel.data.logs.log_file import LogFile, printable
from costmodel.data.logs.report import ImportReport
from costmodel.data.logs.rows import Row, canonical
from costmodel.data.reading import read, scan
from costmodel.data.tally import Tally

GENERIC_NAME = re.compile(r"(t4[-_]?)?(results?|outputs?|out|logs?|data|cache|t4)([-_]?t4)?", re.IGNORECASE)
PATH_KEY = "path_hash"  # in `details`: the file that a task is named after
PATH_DIGITS = 12
MAX_RUN_RATIO = 1.25  # between the times of one task's programs in two runs on one device, in the median
STORED_PATH = re.compile(rf'"{PATH_KEY}":"([0-9a-f]+)"')


@dataclass(frozen=True, kw_only=True)
class Claim:
    """What is known of a file whose rows have, or would like, some task name."""

    path_hash: str  # empty for the rows of an earlier release
    device: str
    knobs: frozenset[str]
    timings: frozenset[tuple[str, float]]  # each successful program, with its latency
    states_task: bool = False  # whether the file itself gives the name, so that other runs have it too

    def is_same_log(self, other: "Claim") -> bool:
        """Whether both are one file, which may have been moved, grown or written anew."""
        if self.path_hash == other.path_hash and self.knobs == other.knobs:
            return True
        shared = len(self.timings & other.timings)
        return 0 < shared == min(len(self.timings), len(other.timings))

    def is_other_device(self, other: "Claim") -> bool:
        """Whether both tune the same knobs on different devices."""
        return self.device != other.device and self.knobs == other.knobs

    def is_other_run(self, other: "Claim") -> bool:
        """Whether both may be of the kernel that this file states. Its other dtypes and inputs get the same name."""
        if not self.states_task:
            return False
        if self.device != other.device:
            return True
        theirs = dict(other.timings)
        ratios = [latency / theirs[program] for program, latency in self.timings if program in theirs]
        times_agree = not ratios or 1 / MAX_RUN_RATIO <= np.median(ratios) <= MAX_RUN_RATIO
        return self.knobs == other.knobs and times_agree


class TaskNames:
    """Gives a task the user's name for it, or else the file's, or else one made from the file's path."""

    def __init__(self, given: str | None, dataset: Path, report: ImportReport) -> None:
        self._given = given and printable(given)
        self._shards = list_shards(dataset)
        self._report = report
        self._stated: set[str] = set()
        self._claims: dict[str, list[Claim]] = defaultdict(list)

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
        claim = _claim(path_hash, pd.DataFrame(rows, columns=["device", "schedule", "latency_us"]))
        claim = replace(claim, states_task=states_task)
        task = self._first_free_name(file, parts, claim)
        self._claims[task].append(claim)
        return [row | {"task": task, "details": _with_path(row.get("details"), path_hash)} for row in rows]

    def note_pooling(self) -> None:
        """Tells the user if the name that they gave covers what could be several tasks."""
        if self._given and len(self._stated) > 1:
            examples = ", ".join(sorted(self._stated)[:3])
            self._report.note(f"task={self._given} makes one task of {len(self._stated):,}: {examples}")

    def _first_free_name(self, file: LogFile, parts: Sequence[str], claim: Claim) -> str:
        wanted, *others = _candidates(parts)
        if self._is_free(wanted, claim):
            return wanted
        last_resort = printable(f"{digest(sorted(claim.timings))[:PATH_DIGITS]}/{parts[-1]}")
        name = next((other for other in others if self._is_free(other, claim)), last_resort)
        self._report.note(f"{file.place} is the task {name}, since {wanted} is another file's. Set task=NAME")
        return name

    def _is_free(self, name: str, claim: Claim) -> bool:
        """Whether only this file has the name, or only files of the same task."""
        device_is_known = claim.device not in self._report.made_up_devices

        def may_share(other: Claim) -> bool:
            if claim.is_same_log(other) or claim.is_other_run(other):
                return True
            return device_is_known and claim.is_other_device(other)

        rivals = self._stored_claims(name) + self._claims[name]
        if any(map(claim.is_same_log, rivals)):
            # Earlier releases pooled files. The first of those to come again keeps the name, and the others move out.
            rivals = [rival for rival in rivals if rival.path_hash]
        return all(map(may_share, rivals))

    def _stored_claims(self, name: str) -> list[Claim]:
        if name not in self._stored_tasks:
            return []
        rows = read(self._shards, task=name, columns=["device", "origin", "schedule", "latency_us", "details"])
        rows["path_hash"] = rows["details"].fillna("").astype(str).str.extract(STORED_PATH)[0].fillna("")
        files = rows.groupby(["path_hash", "device", "origin"], dropna=False)
        return [_claim(path_hash, file_rows) for (path_hash, _, _), file_rows in files]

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


def _claim(path_hash: str, rows: pd.DataFrame) -> Claim:
    timed = rows.dropna(subset="latency_us")
    stored_latencies = timed["latency_us"].to_numpy(np.float32).tolist()
    first_schedule = orjson.loads(rows["schedule"].iloc[0])
    return Claim(
        path_hash=path_hash,
        device=rows["device"].iloc[0],
        knobs=frozenset(first_schedule if isinstance(first_schedule, dict) else ()),
        timings=frozenset(zip(timed["schedule"], stored_latencies, strict=True)),
    )
