"""A collection job: every device of the host measures tasks into one dataset. Running it again resumes it."""

import math
import random
import threading
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from collectors import compilers
from collectors.background import in_background, prefetched
from collectors.check_data import CheckData
from collectors.claims import Assignment, Claim, claims
from collectors.collector import Collector, Settings
from collectors.device import Target
from collectors.errors import TooLarge
from collectors.measurement import Measurement
from collectors.program import Program
from collectors.progress import Progress, silent
from collectors.records import ProgramId, measured_columns, shared_columns
from collectors.retries import settled
from collectors.shards import FLUSH_S, ShardWriter, opened_for_writing

STOP_LIMIT_S = 2  # for the devices' threads to end
POLL_S = FLUSH_S / 2
OVERDUE_S = 1.5 * FLUSH_S  # rows this old are waiting for a program that hangs
TASKS_AHEAD = 3  # whose references the host computes while a GPU measures


class Stopped(Exception):
    """Ends a device's thread once the job is over."""


@dataclass
class Report:
    """What one run of a job did."""

    statuses: Counter[str] = field(default_factory=Counter)  # of the rows that this run added
    flagged: int = 0
    skipped: dict[str, str] = field(default_factory=dict)  # task: why it could not be loaded
    wall_s: float = 0
    kernel_s: float = 0  # in the timed launches that were kept
    phase_s: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # summed over devices


@dataclass
class Work:
    """A claimed task, ready to be measured."""

    claim: Claim
    pending: list[ProgramId]
    programs: list[Program]  # one for each of `pending`
    data: CheckData | None  # None if there is nothing to do


@dataclass
class Job:
    assignments: Sequence[Assignment]
    targets: Sequence[Target]
    folder: Path
    settings: Settings = field(default_factory=Settings)
    repeats: int = 1
    progress: Progress = silent
    limit_s: float = math.inf  # after this long it stores what it has, and returns

    def run(self) -> Report:
        self._report = Report()
        self._stop = threading.Event()
        self._counting = threading.Lock()
        self._tasks_done = 0
        start = time.perf_counter()
        writers = [ShardWriter(self.folder) for _ in self.targets]
        with opened_for_writing(self.folder):
            running = [in_background(partial(self._serve, *pair)) for pair in zip(self.targets, writers, strict=True)]
            try:
                self._watch(running, writers, deadline=start + self.limit_s)
            finally:
                self._stop.set()
                for writer in writers:
                    writer.flush()
                wait(running, STOP_LIMIT_S)
        self._report.wall_s = time.perf_counter() - start
        return self._report

    def _watch(self, running: list[Future[None]], writers: list[ShardWriter], deadline: float) -> None:
        """Returns when every device is done or the time is up, and raises as soon as one device fails."""
        while time.perf_counter() < deadline:
            done, pending = wait(running, POLL_S, FIRST_EXCEPTION)
            for future in done:
                future.result()
            if not pending:
                return
            for writer in writers:
                writer.flush(older_than_s=OVERDUE_S)

    def _serve(self, target: Target, writer: ShardWriter) -> None:
        with Collector(target, self.settings, caller_uses_device=False) as collector:
            with suppress(Stopped), closing(self._work(collector)) as tasks:
                while work := self._next(tasks, collector):
                    self._collect(work, collector, writer)
            with self._counting:
                for phase, seconds in collector.seconds.items():
                    self._report.phase_s[phase] += seconds

    def _work(self, collector: Collector) -> Generator[Work, None, None]:
        claimed = claims(self.folder, self.assignments, collector.target.device, self.settings.cache, self.repeats)
        prepare = partial(self._prepare, collector)
        if collector.platform.is_host:  # it has no core to spare while it measures
            yield from map(prepare, claimed)
        else:
            yield from prefetched(prepare, claimed, TASKS_AHEAD, discard=lambda claim: claim.lock.close())

    def _next(self, tasks: Iterator[Work], collector: Collector) -> Work | None:
        with collector.phase("preparing"):
            return next(tasks, None)

    def _prepare(self, collector: Collector, claim: Claim) -> Work:
        device = collector.target.device
        assignment = claim.assignment
        with collector.host_work():
            pending = [program for program in assignment.sample(device) if program not in claim.recorded]
            if claim.repeat:
                random.Random(claim.repeat).shuffle(pending)  # so that drift falls on other programs each time
            programs = [assignment.program(program, device) for program in pending]
            try:
                data = assignment.check_data(device) if pending else None
            except TooLarge as refusal:
                self._report.skipped[assignment.labels.task] = str(refusal)
                data = None
        return Work(claim, pending, programs, data)

    def _collect(self, work: Work, collector: Collector, writer: ShardWriter) -> None:
        with work.claim.lock:
            try:
                if work.data:
                    self._measure(work, work.data, collector, writer)
            except TooLarge as refusal:
                self._report.skipped[work.claim.assignment.labels.task] = str(refusal)
            finally:
                with collector.phase("storing"):
                    writer.flush()
        with self._counting:
            self._tasks_done += 1
        self._advance("Tasks", self._tasks_done, len(self.assignments) * self.repeats * len(self.targets))

    def _measure(self, work: Work, data: CheckData, collector: Collector, writer: ShardWriter) -> None:
        target = collector.target
        labels = work.claim.assignment.labels
        self._warn_of_mixed_toolchains(work, target)
        collector.build(work.programs, self._advance)
        shared = shared_columns(labels, data, target, self.settings.cache, work.claim.repeat)
        with closing(settled(collector, data, work.programs, self._pause)) as results:
            for done, (index, result) in enumerate(results, 1):
                with collector.phase("storing"):
                    writer.add(shared | measured_columns(work.pending[index], result))
                self._count(result, data)
                self._advance(labels.task, done, len(work.programs))

    def _warn_of_mixed_toolchains(self, work: Work, target: Target) -> None:
        language = work.programs[0].sources[0].language
        toolchain = compilers.version(compilers.command(language)), target.driver
        for other in work.claim.toolchains - {toolchain}:
            warnings.warn(f"{self.folder} will mix rows made with {other} and with {toolchain}", stacklevel=1)

    def _count(self, result: Measurement, data: CheckData) -> None:
        with self._counting:
            self._report.statuses[result.status] += 1
            if result.flags:
                self._report.flagged += 1
            self._report.kernel_s += sum(result.runs_us) * data.launches / 1e6

    def _pause(self, seconds: float) -> None:
        if self._stop.wait(seconds):
            raise Stopped

    def _advance(self, label: str, done: int, total: int) -> None:
        if self._stop.is_set():
            raise Stopped
        self.progress(label, done, total)
