"""How long things take in a running process: ranking a space, and a short search."""

import argparse
import statistics
import time
import timeit
from pathlib import Path

import pandas as pd

import costmodel
from collectors.targets import find_targets
from costmodel.cli.display import progress_bars, show_table
from costmodel.data.groups import load_groups

TRIALS = 5


def ranking() -> None:
    (group,) = load_groups("h100", ["linear-128x768x3072"])
    for kind in ("trees", "mlp", "transformer", "gnn"):
        model = costmodel.load_model(kind)
        seconds = timeit.repeat(
            lambda m=model: m.predict(group.task, group.device, group.schedules), number=1, repeat=7
        )
        print(f"{kind} ranks {len(group.schedules):,} programs in {statistics.median(seconds):.3f} s")


def searching(device: str, on_gpu: bool) -> None:
    tasks, rows = pd.read_csv(Path(__file__).with_name("tasks.csv")), []
    if not on_gpu:
        tasks = tasks[(tasks["network"] == "bert-base") | tasks["task"].str.startswith("conv2d-b1-")]
    with progress_bars() as progress:
        for name in tasks["task"]:
            for _ in ("to fill the compile cache", "timed"):
                start = time.perf_counter()
                result = costmodel.tune(name, TRIALS, device=device, reuse=False)
            rows.append({"task": name, "µs": result.latency_us, "search s": time.perf_counter() - start})
            progress("Tasks", len(rows), len(tasks))
    table = pd.DataFrame(rows)
    show_table(table, f"{TRIALS} trials on {result.device}")
    print(table["search s"].agg(["median", "mean", "max"]).round(2).to_dict())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    device = parser.parse_args().device
    on_gpu = find_targets(device)[0].device.kind == "cuda"
    ranking()
    searching(device, on_gpu)


if __name__ == "__main__":
    main()
