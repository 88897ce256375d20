"""Measuring on GPUs that are capped, shared or exclusive, on the strict stand-in for CuPy."""

import runpy
from dataclasses import replace

import numpy as np
import pytest

import costmodel
from collectors.builder import Builder
from collectors.check_data import CheckData
from collectors.collector import Collector
from collectors.job import Job
from collectors.measurement import CacheMode, Clocks
from collectors.platforms import platform_of
from costmodel.programs import catalog, check_data
from costmodel.sampling import SampledTask
from costmodel.search.budget import Budget
from costmodel.search.runners import LiveRunner
from costmodel.search.tuner import Tuner
from tests.support import ROOT, T4, emulated_target, measure

TARGET = emulated_target(T4)
EXCLUSIVE = replace(TARGET, exclusive_process=True)
TOTAL = runpy.run_path(str(ROOT / "examples/total.py"))["total"]
TASK = replace(TOTAL, knobs={"THREADS": [32], "PER_THREAD": [4]}).task(n=120)


def open_bench(target=TARGET):
    platform = platform_of(target.device)
    return platform.open_bench(target, Builder().require(platform.harness(target.device)))


@pytest.mark.parametrize(
    ("machine", "flags", "clocks"),
    [
        ({"power_capped_mhz": 990}, (), Clocks(990, 2619, ("power_cap",))),
        ({"rival_slowdown": 2}, ("busy",), Clocks(1980, 2619, ())),
        ({"power_capped_mhz": 990, "rival_slowdown": 2}, ("busy",), Clocks(990, 2619, ("power_cap",))),
    ],
    ids=["capped", "shared", "both"],
)
def test_a_power_cap_gives_a_label_and_its_clock_but_a_rival_gives_none(emulation, machine, flags, clocks):
    emulation(**machine)
    with Collector(TARGET) as collector:
        (result,) = measure(collector, TASK)
    assert (result.status, result.flags, result.clocks) == ("ok", flags, clocks)


def test_a_gpu_that_admits_one_process_can_tune_and_then_run(emulation):
    emulation(exclusive_process=True)
    with Collector(EXCLUSIVE) as collector:
        kernel = Tuner(Budget(1), reuse=False).tune(TASK, LiveRunner(collector)).kernel
        assert kernel(np.ones(120, np.float32))[0] == 120


@pytest.mark.parametrize("has_context", [False, True])
def test_a_job_on_such_a_gpu_has_a_worker_process_unless_the_caller_is_there(emulation, cupy, tmp_path, has_context):
    emulation(exclusive_process=True)
    if has_context:
        cupy.cuda.Device(0).use()
    assert Job([SampledTask(task=TASK)], [EXCLUSIVE], tmp_path).run().statuses == {"ok": 1}
    assert bool(cupy.emulated.launches) == has_context


def test_unloading_gives_the_tasks_memory_back_to_the_driver(cupy):
    bench = open_bench()
    pool = cupy.get_default_memory_pool()
    idle_bytes = pool.total_bytes()
    task = costmodel.task("linear-5x7x100", "float32")
    split_k = next(schedule for schedule in catalog.space(task, T4) if schedule["splits"] > 1)
    bench.load(catalog.check_data(task, T4), CacheMode.COLD)
    bench.select(*Builder().link([catalog.program(task, split_k, T4)]))
    assert pool.total_bytes() > idle_bytes
    bench.load(CheckData(buffers=(), tolerance=0, launches=1), CacheMode.COLD)
    assert pool.total_bytes() == idle_bytes


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_a_partitions_work_goes_to_its_confined_stream(cupy, monkeypatch):
    class ConfinedStream:
        def __init__(self, ordinal, sms):
            self.__cuda_stream__ = lambda: (0, 1000 * ordinal + sms)

    monkeypatch.setattr("collectors.cuda.driver.ConfinedStream", ConfinedStream)
    open_bench(replace(TARGET, ordinal=1, partition_sms=32)).probe_us()
    assert {(launch.device, launch.stream) for launch in cupy.emulated.launches} == {(1, 1032)}


@pytest.mark.parametrize(("dtype", "precision"), [("float16", np.float32), ("float32", np.float64)])
def test_the_reference_of_a_16_bit_task_takes_no_float64(monkeypatch, dtype, precision):
    seen = set()
    expected_output = check_data._expected_output

    def watched(*arguments):
        expected = expected_output(*arguments)
        seen.add(expected.dtype.type)
        return expected

    monkeypatch.setattr(check_data, "_expected_output", watched)
    check_data.operator_check_data(costmodel.task("linear-8x8x64", dtype), T4)
    assert seen == {precision}
