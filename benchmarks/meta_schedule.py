"""Our cost model beside TVM's default one, in real MetaSchedule runs on this CPU. The default needs xgboost."""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tvm
from tvm import te
from tvm.s_tir import meta_schedule as ms

from collectors.cpu.describe import cpu_target
from costmodel.cli.display import progress_bars, show_table
from costmodel.integrations.tvm import MetaScheduleModel

M = 128
N = 768
K = 768
BATCH_TRIALS = 32
FINAL_ROUNDS = 9  # in which the winners are timed again, in turns
CALLS = 20  # in each of those


def build(module: Any, target: Any, _parameters: Any = None) -> Any:
    """TVM's default, less an import that outlasts the builder's time limit. It runs in a worker, so it imports here."""
    from tvm.driver import build
    from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock

    return build(RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module), target=target)


def gemm() -> Any:
    x = te.placeholder((M, K), name="x")
    w = te.placeholder((K, N), name="w")
    k = te.reduce_axis((0, K), "k")
    y = te.compute((M, N), lambda i, j: te.sum(x[i, k] * w[k, j], axis=k), name="y")
    return te.create_prim_func([x, w, y])


def tune(model: str, seed: int, trials: int) -> tuple[dict[str, Any], Any]:
    """Returns the run's row of the table, and its winner, built."""
    cores = cpu_target().device.units
    target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu(), "num-cores": cores})
    evaluator = ms.runner.EvaluatorConfig(number=1, repeat=3, min_repeat_ms=10, enable_cpu_cache_flush=False)
    function = gemm()
    with tempfile.TemporaryDirectory() as folder:
        start_s = time.perf_counter()
        database = ms.tune_tir(
            function,
            target,
            folder,
            trials,
            num_trials_per_iter=BATCH_TRIALS,
            builder=ms.builder.LocalBuilder(f_build=build, max_workers=cores),
            runner=ms.runner.LocalRunner(evaluator_config=evaluator),
            cost_model=MetaScheduleModel() if model == "costmodel" else model,
            num_tuning_cores=cores,
            seed=seed,
        )
        row = {"model": model, "seed": seed, "tuning s": time.perf_counter() - start_s}
        times_us = logged_times_us(Path(folder))
        row |= {f"µs after {count}": min(times_us[:count]) for count in (BATCH_TRIALS, 3 * BATCH_TRIALS, trials)}
        return row, build(ms.tir_integration.compile_tir(database, function, target).mod, target)


def logged_times_us(folder: Path) -> list[float]:
    """Each trial's mean time, in order."""
    times_us = []
    for line in (folder / "database_tuning_record.json").read_text().splitlines():
        _workload, (_trace, runs_s, *_) = json.loads(line)
        times_us.append(1e6 * statistics.mean(runs_s))
    return times_us


def times_in_turns_us(winners: list[Any]) -> np.ndarray:
    arrays = [tvm.runtime.tensor(np.ones(shape, np.float32)) for shape in ((M, K), (K, N), (M, N))]
    timers = [winner.time_evaluator("main", tvm.cpu(), number=CALLS) for winner in winners]
    return np.median([[1e6 * timer(*arrays).mean for timer in timers] for _ in range(FINAL_ROUNDS)], axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=160, help="TVM's model picks at random for its first 100")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--models", nargs="+", default=["costmodel", "xgb"], help="costmodel, or TVM's xgb or random")
    options = parser.parse_args()
    runs = list(itertools.product(range(1, options.seeds + 1), options.models))
    rows = []
    winners = []
    with progress_bars() as progress:
        for seed, model in runs:
            row, winner = tune(model, seed, options.trials)
            rows.append(row)
            winners.append(winner)
            progress("Runs", len(rows), len(runs))
    table = pd.DataFrame(rows)
    table["winner µs, timed in turns"] = times_in_turns_us(winners)
    show_table(table, f"A {M}x{N}x{K} GEMM")


if __name__ == "__main__":
    main()
