"""Depthwise convolutions with several outputs in registers."""

from dataclasses import replace

import pytest

import costmodel
from costmodel.programs import catalog
from costmodel.search.ranking import rank
from tests.kernels.test_cpu import with_emulated_vectors

PADDED = "Y[b,p,q,c] = relu(sum(X[b,p+r-2,q+s-2,c] * W[r,s,c]) + R[b,p,q,c])"
STRIDED = "Y[p,q,c] = sum(W[r,s,c] * X[2*p+r,2*q+s,c])"
ONE_AXIS = "Y[q,c] = sum(X[q+s-3,c] * W[s,c])"
CASES = [
    (PADDED, {"X": (2, 6, 9, 21), "W": (5, 5, 21), "R": (2, 6, 9, 21)}, "float32", "avx2"),
    (PADDED, {"X": (1, 3, 131, 19), "W": (5, 5, 19), "R": (1, 3, 131, 19)}, "bfloat16", "avx512"),
    (STRIDED, {"X": (6, 17, 5), "W": (2, 3, 5), "Y": (3, 8, 5)}, "float32", "portable"),
    (ONE_AXIS, {"X": (7, 2059), "W": (4, 2059), "Y": (7, 2059)}, "float32", "avx2"),
]


def windows(task, device):
    return [schedule for schedule in catalog.space(task, device) if schedule.family == "window"]


@pytest.mark.parametrize(("text", "shapes", "dtype", "isa"), CASES)
def test_it_is_right_at_borders_and_ragged_ends(collector, cpu, text, shapes, dtype, isa):
    device = replace(cpu.device, isas=(isa,), units=2)
    task = costmodel.expression(text, shapes, dtype)
    programs = [catalog.program(task, schedule, device) for schedule in windows(task, device)]
    if isa not in cpu.device.isas:
        programs = list(map(with_emulated_vectors, programs))
    results = list(collector.measure(replace(catalog.check_data(task, device), launches=1), programs))
    assert len(results) == 4 and {result.message for result in results} == {None}


def test_it_is_ranked_first_where_it_is_offered(cpu):
    task = costmodel.task("depthwise-b1-28x28x240-f5s1", "float32")
    assert rank(task, cpu.device).schedules[0].family == "window"
    dilated = costmodel.expression(
        "Y[q,c] = sum(X[q+2*s,c] * W[s,c])", {"X": (20, 8), "W": (3, 8), "Y": (16, 8)}, "float32"
    )
    for task in (dilated, costmodel.task("depthwise-b1-3x3x240-f3s1", "float32")):
        assert not windows(task, cpu.device)
