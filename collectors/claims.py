"""Shares a job's tasks among devices and jobs, so that no program is measured twice."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from collectors.check_data import CheckData
from collectors.device import Device
from collectors.files import locked
from collectors.measurement import CacheMode
from collectors.program import Program
from collectors.records import ProgramId, TaskLabels
from collectors.shards import DamagedShard, list_shards, read_shard, set_aside


class Assignment(Protocol):
    """One task of a job."""

    @property
    def labels(self) -> TaskLabels: ...

    def sample(self, device: Device) -> list[ProgramId]:
        """The programs to measure. It must be the same list every time."""

    def program(self, program: ProgramId, device: Device) -> Program: ...

    def check_data(self, device: Device) -> CheckData: ...


@dataclass
class Claim:
    """The sole right to measure a task on a kind of device, until `lock` is closed."""

    assignment: Assignment
    repeat: int
    lock: ExitStack
    recorded: set[ProgramId] = field(default_factory=set)
    toolchains: set[tuple[str, str]] = field(default_factory=set)  # the (compiler, driver) of the recorded rows


def claims(
    folder: Path, assignments: Sequence[Assignment], device: Device, cache: CacheMode, repeats: int
) -> Iterator[Claim]:
    """Claims each task in turn. Those that other jobs hold come last, and are waited for in case the holder dies."""
    turns = [(assignment, repeat) for repeat in range(repeats) for assignment in assignments]
    for wait in (False, True):
        held_by_others = []
        for assignment, repeat in turns:
            lock = ExitStack()
            if lock.enter_context(locked(_lock_path(folder, assignment.labels, device, cache), wait=wait)):
                yield _with_recorded(Claim(assignment, repeat, lock), folder, device, cache)
            else:
                lock.close()
                held_by_others.append((assignment, repeat))
        turns = held_by_others


def _lock_path(folder: Path, labels: TaskLabels, device: Device, cache: CacheMode) -> Path:
    key = repr((labels.task, labels.dtype, device.name, cache.value))
    return folder / ".locks" / hashlib.sha256(key.encode()).hexdigest()[:16]


def _with_recorded(claim: Claim, folder: Path, device: Device, cache: CacheMode) -> Claim:
    """Adds to a claim what the dataset already has of it."""
    labels = claim.assignment.labels
    setting = {"dtype": labels.dtype, "device": device.name, "cache": cache.value, "repeat": claim.repeat}
    for row in _stored_rows(folder, labels.task, [*setting, "compiler", "driver", *ProgramId._fields]):
        if setting.items() <= row.items():
            claim.recorded.add(ProgramId(row["family"], row["family_version"], row["schedule"]))
            if row["compiler"]:
                claim.toolchains.add((row["compiler"], row["driver"]))
    return claim


def _stored_rows(folder: Path, task: str, columns: list[str]) -> Iterator[dict[str, Any]]:
    """A task's rows. A damaged shard is set aside, and gives none."""
    for path in list_shards(folder, [task]):
        try:
            # Every column is read, so that damage anywhere in these rows is found now.
            tables = [table.select(columns) for table in read_shard(path, tasks=[task])]
        except DamagedShard as damage:
            set_aside(damage)
            continue
        except FileNotFoundError:  # another job has just set it aside
            continue
        for table in tables:
            yield from table.to_pylist()
