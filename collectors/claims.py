"""Shares a job's tasks among devices and jobs, so that no program is measured twice."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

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
    """Passes over the tasks that others hold, then waits for each of those in case its holder has died."""
    turns = [(assignment, repeat) for repeat in range(repeats) for assignment in assignments]
    for wait in (False, True):
        held_by_others = []
        for assignment, repeat in turns:
            labels, lock = assignment.labels, ExitStack()
            name = hashlib.sha256(repr((labels.task, labels.dtype, device.name, cache.value)).encode()).hexdigest()[:16]
            if lock.enter_context(locked(folder / ".locks" / name, wait=wait)):
                yield _with_recorded(Claim(assignment, repeat, lock), folder, device, cache)
            else:
                lock.close()
                held_by_others.append((assignment, repeat))
        turns = held_by_others


def _with_recorded(claim: Claim, folder: Path, device: Device, cache: CacheMode) -> Claim:
    labels = claim.assignment.labels
    columns = ["dtype", "device", "cache", "repeat", "compiler", "driver", *ProgramId._fields]
    for path in list_shards(folder, [labels.task]):
        try:
            # Every column is read, so that damage anywhere in these rows is found now.
            tables = [table.select(columns) for table in read_shard(path, tasks=[labels.task])]
        except DamagedShard as damage:
            set_aside(damage)
            continue
        except FileNotFoundError:  # another job has just set it aside
            continue
        for table in tables:
            for *setting, compiler, driver, family, version, schedule in zip(*table.to_pydict().values(), strict=True):
                if setting == [labels.dtype, device.name, cache.value, claim.repeat]:
                    claim.recorded.add(ProgramId(family, version, schedule))
                    if compiler:
                        claim.toolchains.add((compiler, driver))
    return claim
