"""A collection job: every device of the host measures tasks into one dataset. Running it again resumes it."""

import random
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from collectors import compilers
from collectors.check_data import CheckData
from collectors.claims import Assignment, Claim, claims
from collectors.collector import Collector, Settings
from collectors.device import Target
from collectors.errors import TooLarge
from collectors.progress import Progress, silent
from collectors.records import ProgramId, measured_columns, shared_columns
from collectors.shards import FLUSH_S, ShardWriter, opened_for_writing

STOP_LIMIT_S = 2

Result = TypeVar("Result")


class Stopped(Exception):
    pass


@dataclass
class Report:
    statuses: Counter[str] = field(default_factory=Counter)  # of the rows that this run added
    flagged: int = 0
    skipped: dict[str, str] = field(default_factory=dict)  # task: why it could not be loaded
    wall_s: float = 0
    kernel_s: float = 0  # in the timed launches that were kept
    phase_s: dict[str, float] = field(default_factory=dict)  # summed over devices


@dataclass
class Work:
    claim: Claim
    pending: list[ProgramId]
    data: CheckData | None = None  # None if there is nothing to do


@dataclass
class Job:
    assignments: Sequence[Assignment]
    targets: Sequence[Target]
    folder: Path
    settings: Settings = field(default_factory=Settings)
    repeats: int = 1
    progress: Progress = silent

    def run(self) -> Report:
        self._report, self._stop, self._counting = Report(), threading.Event(), threading.Lock()
        self._tasks_done = 0
        start, writers = time.perf_counter(), [ShardWriter(self.folder) for _ in self.targets]
        with opened_for_writing(self.folder):
            running = [_in_background(self._serve, *pair) for pair in zip(self.targets, writers, strict=True)]
            try:
                while wait(running, FLUSH_S / 2, FIRST_EXCEPTION).not_done and not any(map(_failed, running)):
                    for writer in writers:
                        writer.flush(older_than_s=1.5 * FLUSH_S)  # rows must not wait for a program that hangs
                for future in filter(_failed, running):
                    future.result()
            finally:
                self._stop.set()
                for writer in writers:
                    writer.flush()
                wait(running, STOP_LIMIT_S)
        self._report.wall_s = time.perf_counter() - start
        return self._report

    def _serve(self, target: Target, writer: ShardWriter) -> None:
        with Collector(target, self.settings) as collector:
            for work in self._work(collector):
                with work.claim.lock:
                    try:
                        self._measure(work, collector, writer)
                    except TooLarge as refusal:
                        self._report.skipped[work.claim.assignment.labels.task] = str(refusal)
                    finally:
                        with collector.phase("storing"):
                            writer.flush()
                with self._counting:
                    self._tasks_done += 1
                self._advance("Tasks", self._tasks_done, len(self.assignments) * self.repeats * len(self.targets))
            with self._counting:
                for phase, seconds in collector.seconds.items():
                    self._report.phase_s[phase] = self._report.phase_s.get(phase, 0) + seconds

    def _work(self, collector: Collector) -> Iterator[Work]:
        device = collector.target.device
        claimed = claims(self.folder, self.assignments, device, self.settings.cache, self.repeats)

        def prepare() -> Work | None:
            claim = next(claimed, None)
            if claim is None:
                return None
            with collector.host_work():
                work = Work(
                    claim, [program for program in claim.assignment.sample(device) if program not in claim.recorded]
                )
                if claim.repeat:
                    random.Random(claim.repeat).shuffle(work.pending)  # so that drift falls on other programs each time
                try:
                    work.data = claim.assignment.check_data(device) if work.pending else None
                except TooLarge as refusal:
                    self._report.skipped[claim.assignment.labels.task] = str(refusal)
            return work

        # While a GPU measures, the host computes the next task's reference. A CPU has no core to spare for that.
        ahead = None if collector.platform.is_host else _in_background(prepare)
        while True:
            with collector.phase("preparing"):
                work = ahead.result() if ahead else prepare()
            if work is None:
                return
            ahead = ahead and _in_background(prepare)
            yield work

    def _measure(self, work: Work, collector: Collector, writer: ShardWriter) -> None:
        if work.data is None:
            return
        target, assignment = collector.target, work.claim.assignment
        with collector.phase("preparing"):
            programs = [assignment.program(program, target.device) for program in work.pending]
        toolchain = compilers.version(compilers.command(programs[0].sources[0].language)), target.driver
        for other in work.claim.toolchains - {toolchain}:
            warnings.warn(f"{self.folder} will mix rows made with {other} and with {toolchain}", stacklevel=1)
        collector.build(programs, self._advance)
        shared = shared_columns(assignment.labels, work.data, target, self.settings.cache, work.claim.repeat)
        turn = collector.platform.programs_per_turn
        for first in range(0, len(programs), turn):
            with closing(collector.measure(work.data, programs[first : first + turn])) as results:
                for index, result in enumerate(results, first):
                    with collector.phase("storing"):
                        writer.add(shared | measured_columns(work.pending[index], result))
                    with self._counting:
                        self._report.statuses[result.status] += 1
                        self._report.flagged += bool(result.flags)
                        self._report.kernel_s += sum(result.runs_us) * work.data.launches / 1e6
                    self._advance(assignment.labels.task, index + 1, len(programs))

    def _advance(self, label: str, done: int, total: int) -> None:
        if self._stop.is_set():
            raise Stopped
        self.progress(label, done, total)


def _in_background(function: Callable[..., Result], *arguments: object) -> Future[Result]:
    """On a daemon thread, unlike an executor's: Ctrl-C must not wait for a lock or a hung program."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _failed(future: Future[None]) -> bool:
    return future.done() and future.exception() is not None
