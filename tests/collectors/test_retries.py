from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from collectors.measurement import Flag, Measurement, Status
from collectors.retries import PAUSES_S, settled


def collect(is_busy, measuring_s=100, flag=Flag.BUSY):
    """Ten programs on a device whose clock advances by 0.1 s for each. Returns their flags, and what was measured."""
    device = SimpleNamespace(now_s=0.0, measured=[])

    def measure(data, programs):
        for program in programs:
            device.now_s += 0.1
            device.measured.append(program)
            flags = (flag,) if is_busy(program, device.now_s) else ()
            yield Measurement(status=Status.OK, runs_us=(program,), flags=flags)

    def pause(seconds):
        device.now_s += seconds
        collector.seconds["pausing"] += seconds

    collector = SimpleNamespace(
        measure=measure,
        platform=SimpleNamespace(programs_per_turn=4),
        seconds=defaultdict(float, measuring=measuring_s),
        phase=lambda name: nullcontext(),
    )
    results = list(settled(collector, None, range(10), pause))
    assert sorted((position, *result.runs_us) for position, result in results) == [(n, n) for n in range(10)]
    return sorted(position for position, result in results if result.flags), device


def test_a_burst_costs_no_label():
    flagged, device = collect(lambda program, now_s: 0.35 < now_s < 4)
    assert flagged == [] and device.measured.count(0) == 1


def test_a_program_that_is_always_in_doubt_holds_up_no_other():
    assert collect(lambda program, now_s: program == 0 or now_s < 1.5)[0] == [0]


def test_a_device_that_stays_busy_costs_one_program_for_each_retry():
    flagged, device = collect(lambda program, now_s: True)
    assert len(flagged) == 10 and len(device.measured) == 10 + len(PAUSES_S)


def test_pauses_take_no_longer_than_the_measuring():
    _, device = collect(lambda program, now_s: True, measuring_s=1.3)
    assert device.now_s - 0.1 * len(device.measured) == pytest.approx(1.25)


def test_a_throttled_timing_is_not_repeated():
    assert len(collect(lambda program, now_s: True, flag=Flag.THROTTLED)[1].measured) == 10
