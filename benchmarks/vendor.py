"""Tuned kernels beside NumPy and PyTorch on a CPU, or cuBLAS and cuDNN on a GPU."""

import argparse
import time
from pathlib import Path
from statistics import geometric_mean

import pandas as pd
from matplotlib.figure import Figure

import costmodel
from collectors.collector import Collector
from collectors.targets import find_targets
from costmodel.cli.display import progress_bars, show_table
from costmodel.search.loop import Budget
from costmodel.search.method import Method
from costmodel.search.runners import LiveRunner
from costmodel.search.tuning import Tuner
from costmodel.search.vendor import OURS, compare, speed_up

TRIALS = {"cpu": 32, "cuda": 16}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--trials", type=int, help="default: 32 on a CPU, 16 on a GPU")
    parser.add_argument("--model", help="default: the shipped one")
    parser.add_argument("--out", type=Path, default=Path("runs/vendor"))
    options = parser.parse_args()
    target = find_targets(options.device)[0]
    tasks = pd.read_csv(Path(__file__).with_name("tasks.csv"))
    if target.device.kind == "cpu":
        tasks = tasks[(tasks["network"] == "bert-base") | tasks["task"].str.startswith("conv2d-b1-")]
    trials = TRIALS[target.device.kind] if options.trials is None else options.trials
    tuner, rows = Tuner(Budget(trials), Method(model=options.model), reuse=False), []
    with Collector(target) as collector, progress_bars() as progress:
        for name in tasks["task"]:
            start = time.perf_counter()
            result = tuner.tune(costmodel.task(name), LiveRunner(collector), progress)
            tuning_s, times = time.perf_counter() - start, compare(result, target)
            rows.append({"task": name, **times, "speed-up": speed_up(times), "tuning s": tuning_s})
            progress("Tasks", len(rows), len(tasks))
    table = pd.DataFrame(rows)
    show_table(table, f"Microseconds on {target.device.name} after {trials} trials")
    for label, part in (("all", table), *table.groupby(table["task"].str.split("-").str[0])):
        total = (part[OURS] * part["speed-up"]).sum() / part[OURS].sum()
        print(
            f"{label}: geometric mean {geometric_mean(part['speed-up']):.3f}, "
            f"worst {part['speed-up'].min():.3f}, by total time {total:.3f}"
        )
    options.out.mkdir(parents=True, exist_ok=True)
    table.to_csv(options.out / "vendor.csv", index=False)
    figure = Figure(figsize=(7, 1 + 0.22 * len(table)), dpi=110, layout="constrained")
    axes = figure.add_subplot(xlabel="fastest library's time over ours", title=f"{target.device.name}, {trials} trials")
    axes.barh(table["task"], table["speed-up"])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_ylim(len(table) - 0.4, -0.6)
    figure.savefig(options.out / "vendor.png")


if __name__ == "__main__":
    main()
