"""The process that runs programs. Whatever a program does to it, the parent can start another."""

import os
import resource
from dataclasses import dataclass
from multiprocessing.connection import Connection

from collectors.bench import Probe, measure
from collectors.builder import Binary
from collectors.check_data import CheckData
from collectors.device import Target
from collectors.measurement import CacheMode, Measurement, Status
from collectors.platforms import platform_of

CALIBRATION_PROBES = 33


@dataclass(frozen=True)
class Start:
    target: Target
    harness: Binary
    usual_probe_us: float  # from the worker that this one replaces


@dataclass(frozen=True)
class Load:
    data: CheckData
    cache: CacheMode


def serve(connection: Connection) -> None:
    """Answers `Start` with the probe's usual time, `Load` with None or a reason, and a program with a measurement."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are routine here
    start: Start = connection.recv()
    device = start.target.device
    platform = platform_of(device)
    bench = platform.open_bench(start.target, start.harness)
    first_us = [bench.probe_us() for _ in range(CALIBRATION_PROBES)]
    probe = Probe(platform.busy_ratio, first_us, start.usual_probe_us, device.clock_mhz)
    connection.send(probe.usual_us)
    tolerance: float | None = None  # None after a failure: the buffers are in doubt, so queued programs are dropped
    while True:
        message = connection.recv()
        if isinstance(message, Load):
            try:
                bench.load(message.data, message.cache)
            except (MemoryError, OSError) as error:
                connection.send(f"the task's tensors do not fit in the device's memory ({error})")
            else:
                tolerance = message.data.tolerance
                connection.send(None)
        elif tolerance is not None:
            try:
                result = measure(bench, probe, message, tolerance, connection.send)
            except bench.faults as fault:
                connection.send(Measurement(status=Status.CRASHED, message=str(fault)))
                os._exit(1)  # the context is lost, and tidying up in it can hang
            connection.send(result)
            if result.status is not Status.OK:
                tolerance = None
