"""Our cost model beside TVM's default one, in real MetaSchedule runs on this CPU. The default needs xgboost."""

import argparse
import statistics
import tempfile
import time

import numpy as np
import pandas as pd
import tvm
from tvm import te
from tvm.s_tir import meta_schedule as ms

from collectors.cpu.describe import cpu_target
from costmodel.cli.display import progress_bars, show_table
from costmodel.integrations.tvm import MetaScheduleModel

M, N, K = 128, 768, 768
BATCH, ROUNDS = 32, 9


def build(module, target, _):
    """TVM's default, less an import that outlasts the builder's time limit."""
    from tvm.driver import build
    from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock

    return build(RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module), target=target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=160, help="TVM's model picks at random for its first 100")
    parser.add_argument("--seeds", type=int, default=1)
    options, units = parser.parse_args(), cpu_target().device.units
    x, w, k = te.placeholder((M, K), name="x"), te.placeholder((K, N), name="w"), te.reduce_axis((0, K), "k")
    function = te.create_prim_func([x, w, te.compute((M, N), lambda i, j: te.sum(x[i, k] * w[k, j], axis=k), name="y")])
    target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu(), "num-cores": units})
    evaluator = ms.runner.EvaluatorConfig(number=1, repeat=3, min_repeat_ms=10, enable_cpu_cache_flush=False)
    rows, winners = [], []
    with progress_bars() as progress:
        for seed in range(1, options.seeds + 1):
            for name in ("costmodel", "xgb"):
                with tempfile.TemporaryDirectory() as folder:
                    start = time.perf_counter()
                    database = ms.tune_tir(
                        function,
                        target,
                        folder,
                        options.trials,
                        num_trials_per_iter=BATCH,
                        builder=ms.builder.LocalBuilder(f_build=build, max_workers=units),
                        runner=ms.runner.LocalRunner(evaluator_config=evaluator),
                        cost_model=MetaScheduleModel() if name == "costmodel" else name,
                        num_tuning_cores=units,
                        seed=seed,
                    )
                    rows.append({"model": name, "seed": seed, "tuning s": time.perf_counter() - start})
                    logged = [
                        line[1][1]
                        for line in pd.read_json(f"{folder}/database_tuning_record.json", lines=True, typ="series")
                    ]
                    best = np.minimum.accumulate([1e6 * statistics.mean(seconds) for seconds in logged])
                    rows[-1] |= {f"µs after {n}": best[:n][-1] for n in (BATCH, 3 * BATCH, options.trials)}
                    winners.append(build(ms.tir_integration.compile_tir(database, function, target).mod, target, None))
                progress("Runs", len(rows), 2 * options.seeds)
    arrays = [tvm.runtime.tensor(np.ones(shape, np.float32)) for shape in ((M, K), (K, N), (M, N))]
    timers = [winner.time_evaluator("main", tvm.cpu(), number=20) for winner in winners]
    again = np.median([[1e6 * timer(*arrays).mean for timer in timers] for _ in range(ROUNDS)], 0)
    show_table(pd.DataFrame(rows).assign(**{"winner µs, timed in turns": again}), f"A {M}x{N}x{K} product")


if __name__ == "__main__":
    main()
