"""The tensor-core kernels on the host emulation.

The plain float16 kernels were right on an H100 and an H200, so they calibrate it. Broken ones must fail on it.
"""

from dataclasses import replace

import pytest

import costmodel
from collectors.collector import Collector
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog
from tests.support import H100, edited, emulated_target

TARGET = emulated_target(H100, units=2)
MMA = Schedule.of("mma", bm=32, bn=64, bk=32, stages=4, warps_m=2, warps_n=2, splits=1)
DEEP_MMA = Schedule.of("mma", bm=16, bn=64, bk=64, stages=2, warps_m=1, warps_n=4, splits=2)
WGMMA = Schedule.of("wgmma", bm=64, bn=32, bk=64, stages=2, consumers=1, cluster=1, tma_store=0, splits=2)
CLUSTERED = Schedule.of("wgmma", bm=128, bn=64, bk=128, stages=2, consumers=2, cluster=2, tma_store=1, splits=1)
FUSED = costmodel.expression(
    "H[i,j] = gelu(sum(X[i,k] * W[j,k]) + b[j]); Y[i,j] = H[i,j] + R[i,j]",
    {"X": (70, 264), "W": (72, 264), "b": (72,), "R": (70, 72)},
)
COMPUTED = costmodel.expression(
    "Y[j,i] = sum(relu(X[i,k] - m[k]) * W[k,j])", {"X": (37, 45), "m": (45,), "W": (45, 19)}
)


@pytest.fixture
def emulated(emulation):
    with Collector(TARGET) as collector:
        yield collector


def results(collector, task, dtype, schedules, change=lambda program: program):
    task = costmodel.task(task, dtype) if isinstance(task, str) else task.with_dtype(dtype)
    assert set(schedules) <= set(catalog.space(task, H100))
    programs = [change(catalog.program(task, schedule, H100)) for schedule in schedules]
    return list(collector.measure(replace(catalog.check_data(task, H100), launches=1), programs))


@pytest.mark.parametrize("name", ["linear-70x72x264", "conv2d-b2-7x9x64-o72-f3s2"])
def test_the_kernels_that_are_right_on_hardware_are_right_here(emulated, name):
    assert [r.message for r in results(emulated, name, "float16", [MMA, DEEP_MMA, WGMMA, CLUSTERED])] == [None] * 4


@pytest.mark.parametrize(
    ("schedule", "right", "wrong", "status"),
    [
        (MMA, "to + swizzled(row, copy_chunk), a +", "to + row * BK * 2 + copy_chunk * 16, a +", "wrong_result"),
        (MMA, "k < p.K && m0 + row < p.M);", "k < p.K);", "crashed"),
        (MMA, '"n"(STAGES - 2)', '"n"(STAGES - 1)', "wrong_result"),
        (CLUSTERED, "to ^= (to >> 7 & STORE_WIDTH / 8 - 1) << 4;", "", "wrong_result"),
        (WGMMA, "if (row + 8 < p.M) *", "*", "crashed"),
    ],
    ids=["swizzle", "bounds of a load", "early wait", "swizzle of a store", "bounds of a store"],
)
def test_a_broken_kernel_fails(emulated, schedule, right, wrong, status):
    (result,) = results(emulated, "linear-70x72x264", "float16", [schedule], lambda p: edited(p, right, wrong))
    assert result.status == status


@pytest.mark.parametrize(
    ("task", "dtype", "schedules"),
    [
        (FUSED, "bfloat16", [DEEP_MMA, WGMMA, CLUSTERED]),
        ("matmul-70x72x136", "float16", [MMA, CLUSTERED]),
        ("bmm-b3-24x40x264-tn", "bfloat16", [DEEP_MMA]),
        ("conv2d-b1-7x6x16-o16-f3s1d2g2", "float16", [MMA]),
        ("conv2d-b1-9x9x3-o5-f3s2", "float16", [MMA]),
        (COMPUTED, "float16", [MMA]),
    ],
    ids=["epilogue", "kn weights", "batched and transposed", "grouped", "three channels", "computed operand"],
)
def test_every_layout_and_fusion_is_right(emulated, task, dtype, schedules):
    assert [result.message for result in results(emulated, task, dtype, schedules)] == [None] * len(schedules)
