"""What became of one program. A failure is a status, never a latency."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto

POWER_CAP = "power_cap"  # among the reasons why a clock is throttled


class Status(StrEnum):
    OK = auto()
    COMPILE_ERROR = auto()
    BUILD_TIMEOUT = auto()
    LAUNCH_ERROR = auto()
    CRASHED = auto()
    RUN_TIMEOUT = auto()
    WRONG_RESULT = auto()
    # Only in imported records, whose tools say less.
    RUN_ERROR = auto()
    FAILED = auto()
    INVALID_TIME = auto()


class Flag(StrEnum):
    """Why a timing is in doubt even after being repeated. Flagged rows are kept, but give no training label."""

    STALLED = auto()  # the host held up most replays
    BUSY = auto()  # the probe kernel ran slow: drift, or another user of the device
    THROTTLED = auto()


class CacheMode(StrEnum):
    COLD = auto()
    WARM = auto()


@dataclass(frozen=True, slots=True)
class Clocks:
    sm_mhz: int
    memory_mhz: int
    throttle: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class BuildReport:
    compiler: str
    compile_s: float
    registers: int | None = None
    spill_bytes: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Measurement:
    status: Status
    runs_us: tuple[float, ...] = ()  # empty unless the status is OK
    error: float | None = None
    message: str | None = None
    flags: tuple[Flag, ...] = ()
    probe_us: float | None = None
    clocks: Clocks | None = None
    resident_blocks: int | None = None
    build: BuildReport | None = None

    @property
    def latency_us(self) -> float | None:
        return statistics.median(self.runs_us) if self.runs_us else None


def pooled(repeats: Sequence[Measurement]) -> Measurement:
    """Repeats of a program as one result. One failure outweighs any success, and a sound timing any doubted one."""
    if failed := [repeat for repeat in repeats if repeat.status is not Status.OK]:
        return failed[0]
    counted = [repeat for repeat in repeats if not repeat.flags] or repeats
    return replace(counted[0], runs_us=tuple(run for repeat in counted for run in repeat.runs_us))
