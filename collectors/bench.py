"""How one program is checked and timed, whatever the device."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from collectors.builder import Executable
from collectors.check_data import CheckData
from collectors.measurement import CacheMode, Clocks, Flag, Measurement, Status

REPLAYS = 3
MOST_REPLAYS = 9
STEADY_SPREAD = 1.1  # a median this far above the fastest replay may itself be a disturbed one
# A virtual CPU varies by a third with its neighbours' load; a rival for the core itself halves its speed.
BUSY_RATIO = {"cuda": 1.25, "cpu": 1.5}
PROBE_WINDOW = 64


class LaunchError(Exception):
    """The device refused to start a program, and is unharmed."""


class Replay(NamedTuple):
    launch_us: float
    stalled: bool  # the host's doing, so it says nothing of the program


class Bench(Protocol):
    """A device with a check data on it and, after `select`, a program."""

    faults: tuple[type[Exception], ...]  # what the device raises once a program has broken it

    def load(self, data: CheckData, cache: CacheMode) -> None: ...

    def select(self, program: Executable) -> int | None:
        """Returns how many blocks fit on an SM, where that means something."""

    def launch_once(self) -> None: ...

    def take_error(self) -> float:
        """Compares the outputs with the reference, then poisons or restores them."""

    def replay(self, count: int) -> list[Replay]: ...

    def probe_us(self) -> float:
        """The time of a fixed kernel, which changes only if the device does."""

    def clocks(self) -> Clocks | None: ...


class Probe:
    """Tells whether the device is as fast as it has been in this job."""

    def __init__(self, busy_ratio: float, first_us: list[float], usual_us: float = float("inf")) -> None:
        self._busy_ratio = busy_ratio
        self.usual_us = min(usual_us, statistics.median(first_us))
        self._recent: list[float] = []

    def is_slow(self, probe_us: float) -> bool:
        self._recent.append(probe_us)
        if len(self._recent) == PROBE_WINDOW:
            # It never rises, or a lasting slowdown would come to look usual.
            self.usual_us, self._recent = min(self.usual_us, statistics.median(self._recent)), []
        return probe_us > self._busy_ratio * self.usual_us


def measure(
    bench: Bench, probe: Probe, program: Executable, tolerance: float, heartbeat: Callable[[float], None]
) -> Measurement:
    """`heartbeat` hears how many seconds the checked launch took, before the timed ones start."""
    start = time.perf_counter()
    try:
        resident_blocks = bench.select(program)
        bench.launch_once()
    except LaunchError as refusal:
        return Measurement(status=Status.LAUNCH_ERROR, message=str(refusal))
    error = bench.take_error()
    if error <= tolerance:
        heartbeat(time.perf_counter() - start)
        runs_us, probe_us, flags = time_replays(bench, probe)
        error = max(error, bench.take_error())  # races, and state left by an earlier launch, show only now
    if error > tolerance:
        return Measurement(
            status=Status.WRONG_RESULT, error=error, message=f"error {error:.3g} exceeds {tolerance:.3g}"
        )
    clocks = bench.clocks()
    # A GPU under load sits at its power cap by design, so that alone is recorded but not flagged.
    if clocks and set(clocks.throttle) - {"power_cap"}:
        flags += (Flag.THROTTLED,)
    return Measurement(
        status=Status.OK,
        runs_us=runs_us,
        error=error,
        flags=flags,
        probe_us=probe_us,
        clocks=clocks,
        resident_blocks=resident_blocks,
    )


def time_replays(bench: Bench, probe: Probe) -> tuple[tuple[float, ...], float, tuple[Flag, ...]]:
    """Replays until three undisturbed timings agree. Returns them, the probe's time, and any doubt that is left."""
    clean: list[float] = []
    doubted: dict[Flag, list[float]] = {Flag.BUSY: [], Flag.STALLED: []}
    probes_us: dict[bool, float] = {}
    spent = 0
    while spent < MOST_REPLAYS:
        count = min(REPLAYS - len(clean) if len(clean) < REPLAYS else 2, MOST_REPLAYS - spent)
        replays, probe_us = bench.replay(count), bench.probe_us()
        busy = probe.is_slow(probe_us)
        probes_us[busy] = probe_us
        spent += count
        for replay in replays:
            (doubted[Flag.STALLED] if replay.stalled else doubted[Flag.BUSY] if busy else clean).append(
                replay.launch_us
            )
        if len(clean) >= REPLAYS and statistics.median(clean) <= STEADY_SPREAD * min(clean):
            break
    if len(clean) >= REPLAYS:
        return tuple(clean), probes_us[False], ()
    flags = tuple(flag for flag, runs in doubted.items() if runs)
    return tuple(clean + doubted[Flag.BUSY] or doubted[Flag.STALLED]), max(probes_us.values()), flags
