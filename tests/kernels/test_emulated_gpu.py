"""The CUDA path from job to callable, with CuPy replaced by a stand-in that runs the source on the host."""

import random
import runpy
from dataclasses import replace

import numpy as np
import pytest

import costmodel
from collectors.collector import Collector
from collectors.job import Job
from collectors.program import Program
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog
from costmodel.sampling import SampledTask
from costmodel.search.budget import Budget
from costmodel.search.runners import LiveRunner
from costmodel.search.tuner import Tuner
from tests.support import ROOT, T4, edited, emulated_target, programs

TARGET = emulated_target(T4)


@pytest.fixture
def emulated(emulation):
    with Collector(TARGET) as collector:
        yield collector


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "names",
    [
        ["linear-1x1x1", "linear-1x128x1", "linear-131x67x259", "linear-300x5x70"],
        ["conv2d-b2-9x7x3-o5-f3s2", "conv2d-b1-6x11x17-o33-f4s1p3", "conv2d-b3-1x1x1-o1-f1s3p2"],
    ],
)
def test_cuda_core_kernels_match_the_reference(emulated, names, dtype):
    kernels = random.Random(names[0] + dtype).sample(catalog.space(costmodel.task("linear-1x1x1", dtype), T4), 2)
    for name in names:
        task = costmodel.task(name, dtype)
        schedules = [s for s in catalog.space(task, T4) if Schedule.of("simt", **{**s, "splits": 1}) in kernels]
        data = replace(catalog.check_data(task, T4), launches=2)
        assert {result.message for result in emulated.measure(data, programs(task, T4, schedules))} == {None}


@pytest.mark.parametrize(
    ("right", "wrong", "status"),
    [
        ("if (m < p.M && n < p.N)", "if (m < p.M - 1 && n < p.N)", "wrong_result"),
        ("    __syncthreads();\n", "", "wrong_result"),
        ("k < p.K && row < BN && n0 + row < p.N", "k < p.K", "crashed"),
    ],
)
def test_a_broken_kernel_fails_and_the_next_passes(emulated, right, wrong, status):
    task = costmodel.task("linear-9x9x40", "float32")
    program = catalog.program(task, catalog.space(task, T4)[0], T4)
    (step,), broken = program.steps, edited(program, right, wrong)
    refused = Program.of(step.source, replace(step.launch, block=(2048,)))
    results = emulated.measure(catalog.check_data(task, T4), [program, broken, program, refused, program])
    assert [result.status for result in results] == ["ok", status, "ok", "launch_error", "ok"]


def test_a_tuned_kernel_takes_numpy_and_cupy_arrays_on_any_stream(emulated):
    import cupy

    kernel = Tuner(Budget(0)).tune(costmodel.task("linear-5x7x100"), LiveRunner(emulated)).kernel
    x, w = np.ones((100, 5), np.float16).T, np.ones((7, 200), np.float16)[:, ::2]
    assert np.array_equal(kernel(x, w), np.full((5, 7), 100, np.float16))
    with cupy.cuda.Stream():
        inputs = cupy.asarray(x.copy()), cupy.asarray(w.copy())
        y = kernel(*inputs)
        assert isinstance(y, cupy.ndarray) and (y.get() == 100).all()


def test_the_cuda_example_clears_its_accumulator(emulated):
    task = runpy.run_path(str(ROOT / "examples/total.py"))["total"].task(n=120)
    kernel = Tuner(Budget(2)).tune(task, LiveRunner(emulated)).kernel
    assert [kernel(np.ones(120, np.float32))[0] for _ in range(2)] == [120, 120]


def test_two_gpus_share_a_job_and_measure_nothing_twice(emulated, tmp_path):
    kernel = replace(
        runpy.run_path(str(ROOT / "examples/total.py"))["total"], knobs={"THREADS": [32], "PER_THREAD": [1, 4]}
    )
    assignments = [SampledTask(task=kernel.task(n=n)) for n in range(100, 110)]
    targets = [replace(TARGET, hardware=f"emulated-{i}", ordinal=i, driver=f"worker {i}") for i in range(2)]
    assert Job(assignments, targets, tmp_path).run().statuses == {"ok": 20}
    records = costmodel.read(tmp_path)
    assert len(records.drop_duplicates(["task", "schedule"])) == len(records) == 20
    assert set(records["driver"]) == {"worker 0", "worker 1"}
    assert set(records["timing"]) == {"cuda-graph"}
