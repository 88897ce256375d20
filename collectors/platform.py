"""What the collector needs to know of a kind of device. `platforms.py` lists the kinds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from collectors.bench import Bench
from collectors.builder import Binary
from collectors.device import Device, Target
from collectors.program import Source


@dataclass(frozen=True, kw_only=True)
class Platform:
    harness: Callable[[Device], Source]  # the timer's own native code
    open_bench: Callable[[Target, Binary], Bench]  # of a target and its built harness
    holds_device: Callable[[Target], bool]  # whether this process has a context there
    timing_method: str  # as records name it
    busy_ratio: float  # a probe this many times slower than usual means that the device is busy
    is_host: bool  # if so, this process's own work would disturb the timings
    programs_in_flight: int  # sent to the worker before the first is answered
    programs_per_turn: int  # other jobs can take the device between turns
    worker_environment: Mapping[str, str]
