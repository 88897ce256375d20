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

import costmodel
from collectors.builder import Builder
from collectors.collector import Collector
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

TRIALS = {"cpu": 32, "cuda": 16}
PACKED, BEST_LT = "packed", "best of cuBLASLt"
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
    times, best = ({name: pick(each) for name, each in turns.items()} for pick in (median, min))
    if candidates := [times.pop(name) for name in turns if name.startswith("cuBLASLt")]:
        times[BEST_LT] = min(candidates)
    share = task.flops / best[OURS] / 1e3 / roofline_gflops(task, target)
    return {**times, "speed-up": speed_up(times), "best turns": speed_up(best), "of roofline": share}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--trials", type=int, help="default: 32 on a CPU, 16 on a GPU")
    parser.add_argument("--model", help="default: the shipped one")
    parser.add_argument("--out", type=Path, default=Path("runs/vendor"))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--largest-gflop", type=float, default=math.inf, help="leave out larger tasks")
    options = parser.parse_args()
    target = find_targets(options.device)[0]
    tasks = pd.read_csv(Path(__file__).with_name("tasks.csv"))
    if target.device.kind == "cpu":
        tasks = tasks[tasks["network"].str.match("bert-base|qwen") | tasks["task"].str.startswith("conv2d-b1-")]
    tasks = tasks[[costmodel.task(name).flops <= 1e9 * options.largest_gflop for name in tasks["task"]]]
    trials = TRIALS[target.device.kind] if options.trials is None else options.trials
    tuner, rows = Tuner(Budget(trials), SearchConfig(model=options.model), reuse=False), []
    with Collector(target) as collector, progress_bars() as progress:
        for name in tasks["task"]:
            start = time.perf_counter()
            result = tuner.tune(costmodel.task(name), LiveRunner(collector), progress)
            tuning_s, rivals = time.perf_counter() - start, {}
            if target.device.kind == "cpu":
                frozen = tuner.tune(costmodel.task(f"{name}-frozen"), LiveRunner(collector), progress).kernel
                rivals[PACKED] = with_frozen_weights(frozen)
            elif name.startswith("linear"):
                rivals = cublas_lt.candidates(result.task, f"cuda:{target.ordinal}")
            turns = in_turns(result, target, options.rounds, rivals)
            rows.append({"task": name, **figures(turns, result.task, target), "tuning s": tuning_s})
            progress("Tasks", len(rows), len(tasks))
    table = pd.DataFrame(rows)
    show_table(table, f"Microseconds on {target.device.name} after {trials} trials")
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
        total = sum(theirs) / sum(ours)
        print(f"{BEST_LT}: geometric mean {geometric_mean(theirs / ours):.3f}, by total time {total:.3f}")
    large = table[[name.startswith("linear") and costmodel.task(name).flops >= LARGE_FLOPS for name in table["task"]]]
    print(f"{len(large)} large linear tasks: median share of the roofline {large['of roofline'].median():.3f}")
    options.out.mkdir(parents=True, exist_ok=True)
    table.to_csv(options.out / "vendor.csv", index=False)
    speed_ups = table.set_index("task")[["speed-up"]].rename(columns={"speed-up": "over the fastest library"})
    plot_speed_ups(speed_ups, f"{target.device.name}, {trials} trials", options.out / "vendor.png")


if __name__ == "__main__":
    main()
