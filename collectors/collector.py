"""Builds programs and has a worker measure them. A faulty program costs its own result and nothing else."""

import math
import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
from collectors.worker import LoadTask, Start, Worker, WorkerThread

MAX_SLOWDOWN = 4  # how much slower than the checked launch the timed ones may be
CHECK_BYTES_PER_S = 100e6  # checking and restoring outputs is not the program's time


@dataclass(frozen=True, kw_only=True)
class Settings:
    build_limit_s: float = 60
    run_limit_s: float = 10  # for one launch
    cache: CacheMode = CacheMode.COLD


class Collector:
    """Measures programs on one target.

    `caller_uses_device` says that this process will itself run kernels there. If the GPU admits only one process, the
    worker must then be a thread of this one.
    """

    def __init__(self, target: Target, settings: Settings | None = None, *, caller_uses_device: bool = True) -> None:
        self.target = target
        self.settings = settings or Settings()
        self.platform = platform_of(target.device)
        self.seconds: defaultdict[str, float] = defaultdict(float)  # wall time by phase
        self._caller_uses_device = caller_uses_device
        self._builder = Builder(self.settings.build_limit_s)
        self._harness = Builder().require(self.platform.harness(target.device))
        self._worker: Worker | None = None
        self._worker_is_new = False  # it has run no program yet
        self._loaded: CheckData | None = None
        self._usual_probe_us = math.inf
        self._holds_device = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None
        self._loaded = None

    def take_worker(self, other: "Collector") -> None:
        """Takes over the worker of another collector of this target.

        Nothing else is taken, since the cache folder or the compiler may have changed.
        """
        self._worker = other._worker
        self._usual_probe_us = other._usual_probe_us
        other._worker = None

    def unload(self) -> None:
        """Frees the task's memory, and keeps the worker."""
        if self._worker:
            self.start_worker()

    def start_worker(self) -> None:
        """Leaves a worker running with no task loaded. Measuring does not need this call."""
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

    def host_work(self) -> AbstractContextManager[None]:
        """Wraps heavy work on the host, which would disturb another job's timings if the host is the device."""
        return self.exclusive() if self.platform.is_host else nullcontext()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Adds the time spent inside to `seconds`."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - start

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
        done = 0
        sent = 0
        first_try: Status | None = None  # how the current program ended in a worker that has since been replaced
        while done < len(programs):
            worker = self._worker_with(data)
            while sent < min(len(programs), done + self.platform.programs_in_flight):
                worker.send(programs[sent])
                sent += 1
            with self.phase("measuring"):
                result = self._await(worker, data)
            worker_was_new = self._worker_is_new
            self._worker_is_new = False
            if result.status is Status.LAUNCH_ERROR:
                # The worker is unharmed, but drops what is queued until its data is loaded again.
                self._loaded = None
                sent = done + 1
            elif result.status is not Status.OK:
                self.close()
                # An earlier program may have done damage unnoticed, so only a failure in a new worker counts.
                if not worker_was_new:
                    first_try = result.status
                    sent = done
                    continue
                sent = done + 1
            elif first_try:
                result = replace(result, message=f"passed in a new worker, after a first try ended as {first_try}")
            done += 1
            first_try = None
            yield result

    def _await(self, worker: Worker, data: CheckData) -> Measurement:
        limit_s = self.settings.run_limit_s
        check_limit_s = limit_s + sum(buffer.size_bytes for buffer in data.buffers) / CHECK_BYTES_PER_S
        try:
            answer = worker.receive(check_limit_s)
            if isinstance(answer, float):  # what the checked launch took, from which the timed ones get their limit
                most_launches = (data.launches + 1) * MAX_REPLAYS
                answer = worker.receive(check_limit_s + MAX_SLOWDOWN * answer * most_launches)
        except TimeoutError:
            return Measurement(status=Status.RUN_TIMEOUT, message=f"a launch took more than {limit_s:g} s")
        except ChildDied as death:
            return Measurement(status=Status.CRASHED, message=str(death))
        return answer

    def _worker_with(self, data: CheckData) -> Worker:
        if self._worker and self._loaded is data:
            return self._worker
        with self.phase("loading"):
            if self._worker:
                try:
                    return self._load(self._worker, data)
                except (ChildDied, TimeoutError):  # an earlier program has damaged it
                    self.close()
            try:
                return self._load(self._start_worker(), data)
            except (ChildDied, TimeoutError) as error:
                raise DeviceError(f"no worker starts on {self.target.device.name}: {error}") from None

    def _start_worker(self) -> Worker:
        if self.target.exclusive_process and (self._caller_uses_device or self.platform.holds_device(self.target)):
            self._worker = WorkerThread()
        else:
            self._worker = Child("collectors.worker", self.platform.worker_environment)
        self._worker_is_new = True
        self._worker.send(Start(self.target, self._harness, self._usual_probe_us))
        self._usual_probe_us = self._worker.receive(START_LIMIT_S)
        return self._worker

    def _load(self, worker: Worker, data: CheckData) -> Worker:
        worker.send(LoadTask(data, self.settings.cache))
        if refusal := worker.receive(START_LIMIT_S):
            raise TooLarge(refusal)
        self._loaded = data
        return worker
