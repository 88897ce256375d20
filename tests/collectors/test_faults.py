"""Really faulty kernels. Each costs its own result, and its neighbours get theirs."""

import math
import os
import runpy
import signal
from dataclasses import replace

import numpy as np
import pytest

import costmodel
from collectors.bench import MAX_REPLAYS
from collectors.builder import Builder
from collectors.child import Child
from collectors.collector import Collector, Settings
from collectors.compilers import Compiled
from collectors.job import Job
from costmodel.programs import catalog
from costmodel.sampling import SampledTask
from tests.support import ROOT, doubling, measure, processes_with, programs, wait_until

PRELUDE = "#include <math.h>\n#include <stdio.h>\n#include <stdlib.h>\n#include <unistd.h>"
FAULTS = {
    "a bad address": ("*(volatile int*)8 = 1;", "crashed"),
    "an abort": ("abort();", "crashed"),
    "a clean exit": ("exit(0);", "crashed"),
    "a stack overflow": ("volatile char big[1L << 30]; big[0] = 1;", "crashed"),
    "a write to an input": ("x[0] = 0;", "crashed"),
    "a read far past an input": ("y[0] += 0 * x[n + 500];", "crashed"),
    "a write just past the output": ("y[n] = 0;", "wrong_result"),
    "a write just before the output": ("y[-1] = 0;", "wrong_result"),
    "one wrong number": ("y[n - 1] += 0.01;", "wrong_result"),
    "a NaN": ("y[7] = NAN;", "wrong_result"),
    "an infinity": ("y[7] = INFINITY;", "wrong_result"),
    "a result that is right only once": ("static int calls; y[0] += calls++;", "wrong_result"),
    "a crash while being timed": ("static int calls; if (calls++ == 3) abort();", "crashed"),
    "a syntax error": ("what?", "compile_error"),
    "a missing function": ("void nowhere(void); nowhere();", "compile_error"),
    "endless printing": ('for (int i = 0; i < 9999; i++) puts("noise"), fputs("more", stderr); abort();', "crashed"),
}


def statuses(results):
    return [result.status for result in results]


def children():
    return processes_with(f"PPid:\t{os.getpid()}\n", "status")


@pytest.fixture
def hang(tmp_path, monkeypatch):
    """C code that never returns. Any limit passes as soon as it is reached, and none before, however busy the host."""
    marker = tmp_path / "hanging"
    receive = Child.receive

    def receive_until_a_hang(child, timeout_s):
        assert timeout_s < math.inf
        while True:
            hanging = marker.exists()
            try:
                return receive(child, 0.02)
            except TimeoutError:
                if hanging:
                    marker.unlink()
                    raise

    monkeypatch.setattr(Child, "receive", receive_until_a_hang)
    return f'{{ fclose(fopen("{marker}", "w")); for (;;) {{}} }}'


def test_each_fault_has_its_status_and_harms_no_neighbour(collector):
    task = doubling(["", *(body for body, _ in FAULTS.values())], prelude=PRELUDE)
    sound, *faulty = catalog.space(task, collector.target.device)
    results = measure(collector, task, [schedule for fault in faulty for schedule in (fault, sound)])
    assert dict(zip(FAULTS, statuses(results[::2]), strict=True)) == {
        name: status for name, (_, status) in FAULTS.items()
    }
    assert all(result.latency_us is None and result.message for result in results[::2])
    assert all(result.status == "ok" and result.latency_us > 0 for result in results[1::2])
    assert "Segmentation fault" in results[0].message


def test_damage_that_shows_later_is_not_blamed_on_the_victim(collector, hang):
    plant = 'setenv("DAMAGE", "1", 1);'
    suffer = 'if (getenv("DAMAGE")) %s;'
    task = doubling([plant, suffer % "abort()", plant, suffer % "y[0] = 99", plant, suffer % hang], prelude=PRELUDE)
    results = measure(collector, task)
    assert statuses(results) == ["ok"] * 6
    assert [result.message.split()[-1] for result in results[1::2]] == ["crashed", "wrong_result", "run_timeout"]


def gemm(m, n, k, dtype, knobs, loop):
    element = {"float32": "float", "float16": "_Float16"}[dtype]
    return costmodel.CustomKernel(
        name="gemm",
        language="c",
        source=f"typedef {element} T; enum {{ M = {m}, N = {n}, K = {k} }}; void gemm(T* x, T* w, T* y) {{ {loop} }}",
        knobs=knobs,
        arguments=lambda random: [
            random.standard_normal((m, k)).astype(dtype),
            (random.standard_normal((n, k)) / k**0.5).astype(dtype),
            costmodel.Output((m, n), dtype),
        ],
        reference=lambda x, w: x.astype(float) @ w.astype(float).T,
    ).task()


def test_a_skipped_tile_cannot_pass_on_the_previous_programs_output(collector):
    loop = """for (int i = 0; i < ROWS; i++) for (int j = 0; j < N; j++) {
      float sum = 0; for (int k = 0; k < K; k++) sum += x[i * K + k] * w[j * K + k]; y[i * N + j] = sum; }"""
    results = measure(collector, gemm(64, 64, 64, "float32", {"ROWS": [64, 48, 0]}, loop))
    assert statuses(results) == ["ok", "wrong_result", "wrong_result"]


def test_the_bound_passes_any_split_of_a_long_float16_sum_but_not_a_dropped_slice(collector):
    loop = """static float a[M * K], b[N * K];
      for (int i = 0; i < M * K; i++) a[i] = x[i], b[i] = w[i];
      for (int i = 0; i < M; i++) for (int j = 0; j < N; j++) {
        float total = 0;
        for (int s = SPLITS == 512; s < SPLITS; s++) {
          float sum = 0;
          for (int k = s * (K / SPLITS); k < (s + 1) * (K / SPLITS); k++) sum += a[i * K + k] * b[j * K + k];
          total += sum;
        }
        y[i * N + j] = total; }"""
    task = gemm(16, 16, 32768, "float16", {"SPLITS": [1, 4, 16, 512]}, loop)
    assert statuses(measure(collector, task)) == ["ok", "ok", "ok", "wrong_result"]


def test_an_unwritten_integer_is_caught_even_if_it_should_be_zero(collector):
    task = costmodel.CustomKernel(
        name="clear",
        language="c",
        source="void clear(int* y) { for (int i = 0; i < COUNT; i++) y[i] = 0; }",
        knobs={"COUNT": [8, 7]},
        arguments=lambda random: [costmodel.Output(8, "int32")],
        reference=lambda: np.zeros(8),
    ).task()
    assert statuses(measure(collector, task)) == ["ok", "wrong_result"]


def test_an_atomic_sum_is_cleared_before_every_launch(cpu, tmp_path):
    task = costmodel.CustomKernel(
        name="total",
        language="c",
        source="""void total(const float* x, float* sum) {
          #pragma omp parallel for schedule(static, BLOCK)
          for (int i = 0; i < 120; i++) {
            #pragma omp atomic
            *sum += x[i];
          } }""",
        knobs={"BLOCK": [1, 8, 32, 64]},
        arguments=lambda random: [np.ones(120, np.float32), costmodel.Output(1, zeroed=True)],
        reference=lambda x: x.sum(),
    ).task()
    result = costmodel.tune(task, device="cpu")
    assert [trial.status for trial in result.history] == ["ok"] * 4
    assert [result.kernel(np.ones(120, np.float32))[0] for _ in range(2)] == [120, 120]
    Job([SampledTask(task=task)], [cpu], tmp_path).run()
    assert costmodel.read(tmp_path)["clearing_timed"].tolist() == [False] * 4


def test_a_hang_is_ended_and_leaves_no_process(cpu, hang):
    before = children()
    task = doubling(["", hang, "", f"static int calls; if (calls++ == 5) {hang}", ""], prelude=PRELUDE)
    with Collector(cpu) as collector:
        assert statuses(measure(collector, task)) == ["ok", "run_timeout", "ok", "run_timeout", "ok"]
    assert children() <= before


def test_the_limits_end_a_compiler_and_a_program_that_hang(cpu, tmp_path, monkeypatch):
    compiler = tmp_path / "slow-cc"
    compiler.write_text('#!/bin/sh\ngrep -qs "CASE 1" kernel.c && sleep 999\nexec cc "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    task = doubling(["pause();", ""], prelude=PRELUDE)
    Builder().link(programs(task, cpu.device)[:1])
    with Collector(cpu, Settings(build_limit_s=0.2, run_limit_s=0.2)) as collector:
        assert statuses(measure(collector, task)) == ["run_timeout", "build_timeout"]


def test_building_checking_and_timing_have_separate_limits(cpu, monkeypatch):
    waits = []
    receive = Child.receive

    def recording_receive(child, timeout_s):
        waits.append((timeout_s, receive(child, timeout_s)))
        return waits[-1][1]

    task = doubling(["usleep(1000);"], prelude=PRELUDE)
    data = catalog.check_data(task, cpu.device)
    with Collector(cpu, Settings(build_limit_s=700, run_limit_s=300)) as collector:
        monkeypatch.setattr(Child, "receive", recording_receive)
        assert statuses(collector.measure(data, programs(task, cpu.device))) == ["ok"]
    assert [limit_s for limit_s, answer in waits if isinstance(answer, Compiled)] == [700]
    (check_limit_s, checked_s), (timing_limit_s, _) = waits[-2:]
    assert check_limit_s == pytest.approx(300, abs=0.01)
    # The run limit is for one launch, so a slow program gets time for all of its timed ones.
    assert checked_s >= 1e-3 and timing_limit_s > 300 + checked_s * data.launches * MAX_REPLAYS


def test_a_killed_idle_worker_costs_nothing(collector):
    before = children()
    task = doubling([""])
    data = catalog.check_data(task, collector.target.device)
    for _ in range(2):
        assert statuses(collector.measure(data, programs(task, collector.target.device))) == ["ok"]
        (worker,) = children() - before
        os.kill(int(worker), signal.SIGKILL)
        wait_until(lambda worker=worker: worker in processes_with("State:\tZ", "status"))


def test_a_task_too_large_for_memory_is_refused_before_anything_runs(cpu):
    with pytest.raises(costmodel.DeviceError, match="GiB to be checked"):
        catalog.check_data(costmodel.task("linear-1000000x1000000x8", "float32"), cpu.device)


@pytest.mark.gpu
def test_faults_on_a_gpu_cost_one_result_each(gpu_collector):
    total = runpy.run_path(str(ROOT / "examples/total.py"))["total"]
    faults = """if (FAULT == 1) *(volatile int*)8 = 1;
      if (FAULT == 3) while (*(volatile float*)x >= 0) {}
      if (FAULT == 5) return;"""
    task = replace(
        total,
        source=total.source.replace("float mine = 0;", f"float mine = 0; {faults}"),
        knobs={"THREADS": [64], "PER_THREAD": [4], "FAULT": range(9)},
        block=lambda p: 2048 if p.FAULT == 7 else p.THREADS,
    ).task(n=10_000)
    gpu_collector.settings = Settings(run_limit_s=2)
    results = statuses(measure(gpu_collector, task))
    assert results[1::2] == ["crashed", "run_timeout", "wrong_result", "launch_error"]
    assert results[::2] == ["ok"] * 5
