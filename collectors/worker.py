"""The worker that runs programs. It is a process, so whatever a program does to it, the parent can start another."""

import os
import resource
import threading
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any, Protocol

from collectors.bench import Probe, measure
from collectors.builder import Binary, Executable
from collectors.check_data import CheckData
from collectors.child import ChildDied
from collectors.device import Target
from collectors.measurement import CacheMode, Measurement, Status
from collectors.platforms import platform_of

CALIBRATION_PROBES = 33
THREAD_END_LIMIT_S = 2


@dataclass(frozen=True)
class Start:
    target: Target
    harness: Binary
    usual_probe_us: float  # from the worker that this one replaces


@dataclass(frozen=True)
class LoadTask:
    data: CheckData
    cache: CacheMode


class Worker(Protocol):
    """The parent's end: a `Child` that runs `serve`, or a `WorkerThread`."""

    def send(self, message: object) -> None: ...

    def receive(self, timeout_s: float) -> Any: ...

    def close(self) -> None: ...


class WorkerThread:
    """A worker inside this process, for a GPU that admits one process at a time.

    It isolates nothing: a program that breaks the CUDA context breaks the caller's too.
    """

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self._failure = "it ended"
        self._thread = threading.Thread(target=self._run, args=[theirs], daemon=True)
        self._thread.start()

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # the next `receive` reports the failure
            self._connection.send(message)

    def receive(self, timeout_s: float) -> Any:
        if not self._connection.poll(timeout_s):
            raise TimeoutError
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            raise ChildDied(self._failure) from None

    def close(self) -> None:
        self._connection.close()
        self._thread.join(THREAD_END_LIMIT_S)

    def _run(self, connection: Connection) -> None:
        with connection:
            try:
                answer_messages(connection)
            except Exception as error:
                self._failure = f"{type(error).__name__}: {error}"


def serve(connection: Connection) -> None:
    """The body of a worker process."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are routine here
    answer_messages(connection)
    os._exit(1)  # the context is lost, and tidying up in it can hang


def answer_messages(connection: Connection) -> None:
    """Answers `Start` with the probe's usual time, `LoadTask` with None or a reason, and a program with a measurement.

    It returns only once a program has broken the device.
    """
    start: Start = connection.recv()
    device = start.target.device
    platform = platform_of(device)
    bench = platform.open_bench(start.target, start.harness)
    first_us = [bench.probe_us() for _ in range(CALIBRATION_PROBES)]
    probe = Probe(platform.busy_ratio, first_us, start.usual_probe_us, device.clock_mhz)
    connection.send(probe.usual_us)
    tolerance: float | None = None  # None after a failure: the buffers are in doubt, so queued programs are dropped
    read_ahead: list[Executable | LoadTask] = []

    def prepare_next() -> None:
        if not read_ahead and connection.poll():
            read_ahead.append(connection.recv())
            if isinstance(read_ahead[0], Executable):
                bench.prepare(read_ahead[0])

    while True:
        message = read_ahead.pop() if read_ahead else connection.recv()
        if isinstance(message, LoadTask):
            try:
                bench.load(message.data, message.cache)
            except (MemoryError, OSError) as error:
                connection.send(f"the task's tensors do not fit in the device's memory ({error})")
            else:
                tolerance = message.data.tolerance
                connection.send(None)
        elif tolerance is not None:
            try:
                result = measure(bench, probe, message, tolerance, connection.send, prepare_next)
            except bench.faults as fault:
                connection.send(Measurement(status=Status.CRASHED, message=str(fault)))
                return
            connection.send(result)
            if result.status is not Status.OK:
                tolerance = None
