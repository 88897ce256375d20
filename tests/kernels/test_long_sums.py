"""Sums of many equal terms, whose rounding errors all have one sign."""

import numpy as np
import pytest

import costmodel
from collectors.collector import Collector
from costmodel.data.groups import load_groups
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog
from costmodel.programs.callable import Kernel
from tests.support import H100, T4, emulated_target, row, store

ODD = 300_007  # a prime, so that the last share is ragged
SWEEPS = {"rows", "nest"}


def kernels_by_family(collector, task):
    """The first schedule of each family, alone and as the first stage of a chain."""
    device = collector.target.device
    schedules = {}
    for schedule in catalog.space(task, device):
        schedules.setdefault(f"{schedule['1.family']} shares" if "fusion" in schedule else schedule.family, schedule)
    programs = [catalog.program(task, schedule, device) for schedule in schedules.values()]
    collector.build(programs)  # in parallel
    kernels = [Kernel(task.name, catalog.parameters(task), program, collector.target) for program in programs]
    return dict(zip(schedules, kernels, strict=True))


def check_sums(collector, text, shapes, expected, families):
    kernels = kernels_by_family(collector, costmodel.expression(text, shapes, "float32"))
    assert kernels.keys() == families
    arrays = [np.full(shape, 0.7, np.float32) for shape in shapes.values()]
    for family, kernel in kernels.items():
        np.testing.assert_allclose(kernel(*arrays), expected, rtol=5e-5, err_msg=family)
    return kernels


def test_a_mean_of_2_to_the_25_values_is_right_and_keeps_infinity(collector):
    kernels = check_sums(collector, "Y = mean(X[i])", {"X": (2**25,)}, 0.7, SWEEPS | {"rows shares", "nest shares"})
    x = np.zeros(2**25, np.float32)
    x[5] = np.inf
    assert [kernel(x) for kernel in kernels.values()] == [np.inf] * 4


def test_a_long_product_with_a_vector_is_accurate(collector):
    shapes = {"X": (ODD, 3), "W": (ODD,)}
    check_sums(collector, "Y[j] = sum(X[i,j] * W[i])", shapes, 0.49 * ODD, SWEEPS | {"rows shares", "nest shares"})


def test_a_long_gemm_is_accurate(collector):
    shapes = {"X": (ODD, 5), "W": (ODD, 4)}
    check_sums(collector, "Y[i,j] = mean(X[k,i] * W[k,j])", shapes, 0.49, SWEEPS | {"outer shares", "dot shares"})


def test_every_cuda_family_keeps_a_long_sum_accurate(emulation):
    shapes = {"X": (4, 70_001), "W": (4, 70_001)}
    families = {"cuda_rows", "cuda_nest", "simt shares"}
    with Collector(emulated_target(T4)) as collector:
        check_sums(collector, "Y[i,j] = sum(X[i,k] * W[j,k])", shapes, 0.49 * 70_001, families)


def test_tensor_cores_take_a_long_gemm_in_shares():
    space = catalog.space(costmodel.task("linear-64x64x1000003", "float16"), H100)
    assert "mma" in {schedule.get("1.family") for schedule in space}
    assert not {"mma", "wgmma", "wgmma_wide", "simt"} & {schedule.family for schedule in space}


def test_only_the_records_of_cascaded_sums_are_stale(tmp_path):
    short, long = "softmax-4x32768", "softmax-4x32769"
    assert catalog.program_id(costmodel.task(long, "float16"), Schedule.of("cuda_rows")).family_version == 2
    store(tmp_path, [row(task=short, family_version=1), row(task=long, family_version=1), row(1, task=long)])
    with pytest.warns(UserWarning, match="1 rows are of another version"):
        assert [len(group.schedules) for group in load_groups(tmp_path)] == [1, 1]
