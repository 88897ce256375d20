"""Builds programs and has a worker measure them. A faulty program costs its own result and nothing else."""

import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

from collectors.bench import MAX_REPLAYS
from collectors.builder import START_LIMIT_S, Builder, Executable
from collectors.check_data import CheckData
from collectors.child import Child, ChildDied
from collectors.device import Target
from collectors.errors import DeviceError, TooLarge
from collectors.files import locked
from collectors.measurement import CacheMode, Measurement, Status
from collectors.platforms import platform_of
from collectors.program import Program
from collectors.progress import Progress, silent
from collectors.worker import Load, Start

PATIENCE = 4  # how much slower than the checked launch the timed ones may be
CHECK_BYTES_PER_S = 100e6  # checking and restoring outputs is not the program's time


@dataclass(frozen=True, kw_only=True)
class Settings:
    build_limit_s: float = 60
    run_limit_s: float = 10  # for one launch
    cache: CacheMode = CacheMode.COLD


class Collector:
    def __init__(self, target: Target, settings: Settings | None = None) -> None:
        self.target, self.settings = target, settings or Settings()
        self._builder = Builder(self.settings.build_limit_s)
        self.seconds: defaultdict[str, float] = defaultdict(float)  # wall time by phase
        self.platform = platform_of(target.device)
        self._harness = Builder().require(self.platform.harness(target.device))
        self._worker: Child | None = None
        self._loaded: CheckData | None = None
        self._unused = False  # the worker has run no program yet
        self._usual_probe_us = float("inf")
        self._holds_device = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = self._loaded = None

    def take_worker(self, other: "Collector") -> None:
        """Of the same target. All else starts afresh, since the cache folder or the compiler may have changed."""
        self._worker, other._worker, self._usual_probe_us = other._worker, None, other._usual_probe_us

    def unload(self) -> None:
        """Frees the task's memory, and keeps the worker."""
        if self._worker:
            self._worker_with(CheckData(buffers=(), tolerance=0, launches=1))

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keeps this host's other jobs off the device."""
        if self._holds_device:
            yield
            return
        start = time.perf_counter()
        with locked(self.target.lock_path):
            self.seconds["waiting"] += time.perf_counter() - start
            self._holds_device = True
            try:
                yield
            finally:
                self._holds_device = False

    @contextmanager
    def host_work(self) -> Iterator[None]:
        """Wraps heavy work on the host, which would disturb another job's timings if the host is the device."""
        if self.platform.is_host:
            with self.exclusive():
                yield
        else:
            yield

    def build(self, programs: Sequence[Program], progress: Progress = silent) -> list[Executable | Measurement]:
        with self.host_work(), self.phase("building"):
            return self._builder.link(programs, progress)

    def measure(self, data: CheckData, programs: Sequence[Program]) -> Generator[Measurement, None, None]:
        """One measurement for each program, in order. The device is held until the iterator ends or is closed."""
        outcomes = self.build(programs)
        runnable = [outcome for outcome in outcomes if isinstance(outcome, Executable)]
        with self.exclusive():
            results = self._run(data, runnable)
            try:
                for outcome in outcomes:
                    yield replace(next(results), build=outcome.report) if isinstance(outcome, Executable) else outcome
            except BaseException:
                self.close()  # the worker may be mid-program, and the device is about to be given up
                raise

    def _run(self, data: CheckData, programs: list[Executable]) -> Iterator[Measurement]:
        done = sent = 0
        doubt: str | None = None
        while done < len(programs):
            worker = self._worker_with(data)
            while sent < min(len(programs), done + self.platform.programs_in_flight):
                worker.send(programs[sent])
                sent += 1
            with self.phase("measuring"):
                result = self._await(worker, data)
            was_unused, self._unused = self._unused, False
            if result.status is Status.LAUNCH_ERROR:
                self._loaded, sent = None, done + 1
            elif result.status is not Status.OK:
                self.close()
                # An earlier program may have done damage unnoticed, so only a failure in a new worker counts.
                if not was_unused:
                    doubt, sent = f"passed in a new worker, after a first try ended as {result.status}", done
                    continue
                sent = done + 1
            elif doubt:
                result = replace(result, message=doubt)
            done, doubt = done + 1, None
            yield result

    def _await(self, worker: Child, data: CheckData) -> Measurement:
        limit_s = self.settings.run_limit_s
        launch_s = limit_s + sum(buffer.size_bytes for buffer in data.buffers) / CHECK_BYTES_PER_S
        try:
            answer = worker.receive(launch_s)
            if isinstance(answer, float):  # what the checked launch took, from which the timed ones get their limit
                answer = worker.receive(launch_s + PATIENCE * answer * (data.launches + 1) * MAX_REPLAYS)
        except TimeoutError:
            return Measurement(status=Status.RUN_TIMEOUT, message=f"a launch took more than {limit_s:g} s")
        except ChildDied as death:
            return Measurement(status=Status.CRASHED, message=str(death))
        return answer

    def _worker_with(self, data: CheckData) -> Child:
        if self._worker and self._loaded is data:
            return self._worker
        with self.phase("loading"):
            if self._worker:
                try:
                    return self._load(self._worker, data)
                except (ChildDied, TimeoutError):  # of damage that an earlier program did
                    self.close()
            try:
                self._worker = Child("collectors.worker", self.platform.worker_environment)
                self._unused = True
                self._worker.send(Start(self.target, self._harness, self._usual_probe_us))
                self._usual_probe_us = self._worker.receive(START_LIMIT_S)
                return self._load(self._worker, data)
            except (ChildDied, TimeoutError) as error:
                raise DeviceError(f"no worker starts on {self.target.device.name}: {error}") from None

    def _load(self, worker: Child, data: CheckData) -> Child:
        worker.send(Load(data, self.settings.cache))
        if refusal := worker.receive(START_LIMIT_S):
            raise TooLarge(refusal)
        self._loaded = data
        return worker

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Adds the time spent inside to `seconds`."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - start
