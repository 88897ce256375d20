"""Really faulty kernels. Each costs its own result, and its neighbours get theirs."""

import os
import runpy
import time
from dataclasses import replace

import numpy as np
import pytest

import costmodel
from collectors.collector import Collector, Settings
from collectors.job import Job
from costmodel.programs import catalog
from costmodel.sampling import SampledTask
from tests.support import ROOT, doubling, measure, processes_with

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


def test_damage_that_shows_later_is_not_blamed_on_the_victim(collector):
    plant, suffer = 'setenv("DAMAGE", "1", 1);', 'if (getenv("DAMAGE")) %s;'
    task = doubling(
        [plant, suffer % "abort()", plant, suffer % "y[0] = 99", plant, suffer % "for (;;) {}"], prelude=PRELUDE
    )
    collector.settings = Settings(run_limit_s=0.5)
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
    task = gemm(64, 64, 32768, "float16", {"SPLITS": [1, 4, 16, 512]}, loop)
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


def test_a_hang_is_ended_and_leaves_no_process(cpu):
    before = children()
    hangs = ["for (volatile int flag = 0; !flag;) {}", "static int calls; if (calls++ == 5) for (;;) {}"]
    with Collector(cpu, Settings(run_limit_s=0.1)) as collector:
        assert statuses(measure(collector, doubling(["", hangs[0], "", hangs[1], ""]))) == ["ok", "run_timeout"] * 2 + [
            "ok"
        ]
    assert children() == before


def test_building_and_running_have_separate_limits(cpu, tmp_path, monkeypatch):
    compiler = tmp_path / "slow-cc"
    compiler.write_text(
        '#!/bin/sh\ngrep -qs "CASE 0" kernel.c && sleep 1.5\ngrep -qs "CASE 2" kernel.c && sleep 999\nexec cc "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    task = doubling(["", "sleep(5);", "", "usleep(100000);"], prelude=PRELUDE)
    with Collector(cpu, Settings(build_limit_s=4, run_limit_s=0.5)) as collector:
        data = replace(catalog.check_data(task, cpu.device), launches=2)
        results = list(
            collector.measure(data, [catalog.program(task, s, cpu.device) for s in catalog.space(task, cpu.device)])
        )
    # The last takes longer than the limit over all its launches, but not in any one.
    assert statuses(results) == ["ok", "run_timeout", "build_timeout", "ok"]


def test_a_killed_idle_worker_costs_nothing(collector):
    before, task = children(), doubling([""])
    data, program = (
        catalog.check_data(task, collector.target.device),
        catalog.program(task, catalog.space(task, collector.target.device)[0], collector.target.device),
    )
    for _ in range(2):
        assert statuses(collector.measure(data, [program])) == ["ok"]
        (worker,) = children() - before
        os.kill(int(worker), 9)
        time.sleep(0.05)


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
