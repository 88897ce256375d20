"""Tuned kernels beside NumPy and PyTorch on a CPU, or cuBLAS and cuDNN on a GPU."""

import argparse
import ctypes
import math
import time
import timeit
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean, median

import cublas_lt
import pandas as pd
from suite import add_task_options, chosen_tasks

import costmodel
from collectors.builder import Builder
from collectors.collector import Collector
from collectors.platforms import platform_of
from collectors.program import Source
from collectors.targets import find_targets
from costmodel.backends.cpu.isas import ISAS
from costmodel.backends.cuda.costs import tensor_flops
from costmodel.cli.display import progress_bars, show_table
from costmodel.cli.plots import plot_speed_ups
from costmodel.search.budget import Budget
from costmodel.search.config import SearchConfig
from costmodel.search.runners import LiveRunner
from costmodel.search.tuner import Tuner
from costmodel.vendor import OURS, in_turns, speed_up

HOST_TRIALS = 32
GPU_TRIALS = 16
HOST_TASKS = "bert-base|qwen|conv2d-b1-"
PACKED = "packed"
BEST_LT = "best of cuBLASLt"
LARGE_FLOPS = 1e9
# Twelve independent sums on every thread, which is all that the FMA units can take.
PEAK = """
typedef float vec __attribute__((vector_size(4 * LANES)));
void kernel(long steps, int threads) {
#pragma omp parallel num_threads(threads)
  {
    volatile float seed = 0.5f;
    vec sums[12], factor = seed - (vec){0};
    for (int j = 0; j < 12; j++) sums[j] = factor + (float)j;
    for (long i = 0; i < steps; i++)
#pragma GCC unroll 12
      for (int j = 0; j < 12; j++) sums[j] = sums[j] * factor + factor;
    for (int j = 0; j < 12; j++) seed += sums[j][0] + sums[j][LANES - 1];
  }
}
"""
PEAK_STEPS = 5_000_000


def roofline_gflops(task, target) -> float:
    """On a CPU the FMA peak, measured now. On a GPU the lower of its rated arithmetic and what its memory can feed."""
    device = target.device
    if device.kind == "cuda":
        rated = tensor_flops(device) * device.units * device.clock_mhz / 1e3
        return min(rated, device.memory_gb_s * task.flops / sum(task.tensor_bytes))
    isa = ISAS[device.isas[0]]
    source = Source("c", f"#define LANES {isa.lanes}\n{PEAK}", ("-ffp-contract=fast", *isa.options))
    spin = partial(ctypes.CDLL(Builder().require(source).path).kernel, ctypes.c_long(PEAK_STEPS), device.units)
    time.sleep(0.3)  # for the libraries' threads to stop spinning
    return 24 * isa.lanes * device.units * PEAK_STEPS / min(timeit.repeat(spin, number=1, repeat=7)) / 1e9


def with_frozen_weights(kernel):
    """It packs them at its first call, which the comparison does not time."""
    frozen = cache(kernel.freeze)
    return lambda x, w: frozen(w)(x)


def figures(turns, task, target) -> dict:
    """The roofline is the fastest of several timings, so it is set beside our fastest turn."""
    times = {name: median(each) for name, each in turns.items()}
    best = {name: min(each) for name, each in turns.items()}
    if candidates := [times.pop(name) for name in turns if name.startswith("cuBLASLt")]:
        times[BEST_LT] = min(candidates)
    share = task.flops / best[OURS] / 1e3 / roofline_gflops(task, target)
    return {**times, "speed-up": speed_up(times), "best turns": speed_up(best), "of roofline": share}


def measure(name: str, tuner: Tuner, collector: Collector, rounds: int) -> dict:
    target = collector.target
    start = time.perf_counter()
    built_s = collector.seconds["building"]
    result = tuner.tune(costmodel.task(name), LiveRunner(collector))
    compiling_s = collector.seconds["building"] - built_s
    tuning_s = time.perf_counter() - start - compiling_s
    rivals = {}
    if collector.platform.is_host:
        frozen = tuner.tune(costmodel.task(f"{name}-frozen"), LiveRunner(collector))
        rivals[PACKED] = with_frozen_weights(frozen.kernel)
    elif name.startswith("linear"):
        rivals = cublas_lt.candidates(result.task, f"cuda:{target.ordinal}")
    row = {"task": name, **figures(in_turns(result, target, rounds, rivals), result.task, target)}
    return row | {"tuning s": tuning_s, "compiling s": compiling_s, "family": result.schedule.family}


def summarise(table: pd.DataFrame) -> None:
    for label, part in (("all", table), *table.groupby(table["task"].str.split("-").str[0])):
        total = (part[OURS] * part["speed-up"]).sum() / part[OURS].sum()
        print(
            f"{label}: geometric mean {geometric_mean(part['speed-up']):.3f}, "
            f"worst {part['speed-up'].min():.3f}, by total time {total:.3f}; "
            f"by each side's best turn {geometric_mean(part['best turns']):.3f}, worst {part['best turns'].min():.3f}"
        )
    if PACKED in table:
        ratios = table["speed-up"] * table[OURS] / table[PACKED]
        print(f"with weights packed in advance: geometric mean {geometric_mean(ratios):.3f}, worst {ratios.min():.3f}")
    if BEST_LT in table:
        theirs, ours = table[[BEST_LT, OURS]].dropna().to_numpy().T
        print(
            f"{BEST_LT}: geometric mean {geometric_mean(theirs / ours):.3f}, "
            f"worst {min(theirs / ours):.3f}, by total time {sum(theirs) / sum(ours):.3f}"
        )
    large = table[[name.startswith("linear") and costmodel.task(name).flops >= LARGE_FLOPS for name in table["task"]]]
    print(f"{len(large)} large linear tasks: median share of the roofline {large['of roofline'].median():.3f}")
    print(f"Tuning, without compiling: median {table['tuning s'].median():.2f} s, most {table['tuning s'].max():.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_task_options(parser)
    parser.add_argument("--trials", type=int, help=f"default: {HOST_TRIALS} on a CPU, {GPU_TRIALS} on a GPU")
    parser.add_argument("--model", help="default: the shipped one")
    parser.add_argument("--out", type=Path, default=Path("runs/vendor"))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--largest-gflop", type=float, default=math.inf, help="leave out larger tasks")
    options = parser.parse_args()
    target = find_targets(options.device)[0]
    on_host = platform_of(target.device).is_host
    names = chosen_tasks(options, HOST_TASKS if on_host else "")
    names = [name for name in names if costmodel.task(name).flops <= 1e9 * options.largest_gflop]
    default_trials = HOST_TRIALS if on_host else GPU_TRIALS
    trials = default_trials if options.trials is None else options.trials
    tuner = Tuner(Budget(trials), SearchConfig(model=options.model), reuse=False)
    options.out.mkdir(parents=True, exist_ok=True)
    rows = []
    with Collector(target) as collector, progress_bars() as progress:
        for name in names:
            rows.append(measure(name, tuner, collector, options.rounds))
            pd.DataFrame(rows).to_csv(options.out / "vendor.csv", index=False)  # so that an interruption loses nothing
            progress("Tasks", len(rows), len(names))
    table = pd.DataFrame(rows)
    show_table(table, f"Microseconds on {target.device.name} after {trials} trials")
    summarise(table)
    speed_ups = table.set_index("task")[["speed-up"]].rename(columns={"speed-up": "over the fastest library"})
    plot_speed_ups(speed_ups, f"{target.device.name}, {trials} trials", options.out / "vendor.png")


if __name__ == "__main__":
    main()
