"""How one program is checked and timed, whatever the device."""

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from collectors.builder import Executable
from collectors.check_data import CheckData
from collectors.measurement import POWER_CAP, CacheMode, Clocks, Flag, Measurement, Status

REPLAYS = 3
EXTRA_REPLAYS = 2  # added at a time while the timings disagree
MAX_REPLAYS = 9
STEADY_SPREAD = 1.1  # a median this far above the fastest replay may itself be a disturbed one
PROBE_WINDOW = 64


class LaunchError(Exception):
    """The device refused to start a program, and is unharmed."""


class Replay(NamedTuple):
    launch_us: float
    stalled: bool  # the host's doing, so it says nothing of the program


class Timing(NamedTuple):
    runs_us: tuple[float, ...]
    probe_us: float
    flags: tuple[Flag, ...]  # any doubt that repeating did not remove


class Bench(Protocol):
    """A device with check data on it and, after `select`, a program."""

    faults: tuple[type[Exception], ...]  # what the device raises once a program has broken it

    def load(self, data: CheckData, cache: CacheMode) -> None: ...

    def prepare(self, program: Executable) -> None:
        """Does the host's part of selecting the next program, while the device still times this one."""

    def select(self, program: Executable) -> int | None:
        """Returns how many blocks fit on an SM, where that means something."""

    def launch_once(self) -> None: ...

    def take_error(self) -> float:
        """Compares the outputs with the reference, then poisons or restores them."""

    def replay(self, count: int, meanwhile: Callable[[], None]) -> list[Replay]:
        """Times so many replays. A device that leaves the host free calls `meanwhile` while it works."""

    def probe_us(self) -> float:
        """The time of a fixed kernel, which changes only if the device does."""

    def clocks(self, *, fresh: bool = False) -> Clocks | None:
        """A recent reading, or with `fresh` a new one."""


class Probe:
    """Tells from the probe kernel's time whether something else is slowing the device."""

    def __init__(
        self, busy_ratio: float, first_us: list[float], usual_us: float = math.inf, top_clock_mhz: int = 0
    ) -> None:
        self.usual_us = min(usual_us, statistics.median(first_us))
        self._busy_ratio = busy_ratio
        self._top_clock_mhz = top_clock_mhz
        self._recent: list[float] = []

    def is_slow(self, probe_us: float) -> bool:
        self._recent.append(probe_us)
        if len(self._recent) == PROBE_WINDOW:
            # It never rises, or a lasting slowdown would come to look usual.
            self.usual_us = min(self.usual_us, statistics.median(self._recent))
            self._recent = []
        return probe_us > self._busy_ratio * self.usual_us

    def is_power_capped(self, probe_us: float, clocks: Clocks | None) -> bool:
        """Whether a slow probe is explained by a clock that the power cap has lowered, as a heavy task's is."""
        if clocks is None or POWER_CAP not in clocks.throttle:
            return False
        return probe_us * clocks.sm_mhz <= self._busy_ratio * self.usual_us * self._top_clock_mhz


def measure(
    bench: Bench,
    probe: Probe,
    program: Executable,
    tolerance: float,
    heartbeat: Callable[[float], None],
    meanwhile: Callable[[], None] = lambda: None,
) -> Measurement:
    """Checks a program, times it, and checks it again. `heartbeat` hears how many seconds the first check took."""
    start = time.perf_counter()
    try:
        resident_blocks = bench.select(program)
        bench.launch_once()
    except LaunchError as refusal:
        return Measurement(status=Status.LAUNCH_ERROR, message=str(refusal))
    error = bench.take_error()
    if error > tolerance:
        return _wrong_result(error, tolerance)
    heartbeat(time.perf_counter() - start)
    timing = time_replays(bench, probe, meanwhile)
    error = max(error, bench.take_error())  # races, and state left by an earlier launch, show only now
    if error > tolerance:
        return _wrong_result(error, tolerance)
    clocks = bench.clocks()
    flags = timing.flags
    # A GPU under load sits at its power cap by design, so that alone is recorded but not flagged.
    if clocks and set(clocks.throttle) - {POWER_CAP}:
        flags += (Flag.THROTTLED,)
    return Measurement(
        status=Status.OK,
        runs_us=timing.runs_us,
        error=error,
        flags=flags,
        probe_us=timing.probe_us,
        clocks=clocks,
        resident_blocks=resident_blocks,
    )


def time_replays(bench: Bench, probe: Probe, meanwhile: Callable[[], None] = lambda: None) -> Timing:
    """Replays until three undisturbed timings agree, or `MAX_REPLAYS` are spent."""
    sound_us: list[float] = []
    busy_us: list[float] = []
    stalled_us: list[float] = []
    sound_probe_us = 0.0
    busy_probe_us = 0.0
    spent = 0
    while spent < MAX_REPLAYS and not _is_steady(sound_us):
        wanted = REPLAYS - len(sound_us) if len(sound_us) < REPLAYS else EXTRA_REPLAYS
        replays = bench.replay(min(wanted, MAX_REPLAYS - spent), meanwhile)
        spent += len(replays)
        stalled_us += [replay.launch_us for replay in replays if replay.stalled]
        unstalled_us = [replay.launch_us for replay in replays if not replay.stalled]
        probe_us = bench.probe_us()
        if probe.is_slow(probe_us) and not probe.is_power_capped(probe_us, bench.clocks(fresh=True)):
            busy_us += unstalled_us
            busy_probe_us = probe_us
        else:
            sound_us += unstalled_us
            sound_probe_us = probe_us
    if len(sound_us) >= REPLAYS:
        return Timing(tuple(sound_us), sound_probe_us, ())
    flags = tuple(flag for flag, runs_us in ((Flag.BUSY, busy_us), (Flag.STALLED, stalled_us)) if runs_us)
    return Timing(tuple(sound_us + busy_us or stalled_us), max(sound_probe_us, busy_probe_us), flags)


def _is_steady(runs_us: list[float]) -> bool:
    return len(runs_us) >= REPLAYS and statistics.median(runs_us) <= STEADY_SPREAD * min(runs_us)


def _wrong_result(error: float, tolerance: float) -> Measurement:
    return Measurement(status=Status.WRONG_RESULT, error=error, message=f"error {error:.3g} exceeds {tolerance:.3g}")
