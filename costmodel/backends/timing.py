"""Timing calls in this process. Records are timed in a worker instead, by `collectors`."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

Name = TypeVar("Name")
Call = Callable[[], object]
Sampler = Callable[[], float]  # takes one timing, in microseconds for each call


class Timer(Protocol):
    def sampler(self, calls: Sequence[Call]) -> Sampler:
        """Prepares to time these calls, one after another. It may make them once to do so."""


class HostTimer:
    """Times by the host's clock, so the cost of making a call counts too."""

    def __init__(self, synchronize: Callable[[], None] = lambda: None) -> None:
        self._synchronize = synchronize

    def sampler(self, calls: Sequence[Call]) -> Sampler:
        def sample() -> float:
            self._synchronize()
            start = time.perf_counter()
            for call in calls:
                call()
            self._synchronize()
            return 1e6 * (time.perf_counter() - start) / len(calls)

        return sample


def time_in_turns(samplers: Mapping[Name, Sampler], rounds: int) -> dict[Name, list[float]]:
    """Each sampler's timings, taken alternately so that a drift of the device falls on all alike."""
    runs_us: dict[Name, list[float]] = {name: [] for name in samplers}
    for _ in range(rounds):
        for name, sample in samplers.items():
            runs_us[name].append(sample())
    return runs_us
