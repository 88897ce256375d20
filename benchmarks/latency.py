"""How long things take in a running process: ranking a space, and a short search."""

import argparse
import statistics
import time
import timeit
from functools import partial

import pandas as pd
from suite import add_task_options, chosen_tasks

import costmodel
from collectors.targets import find_targets
from costmodel.cli.display import progress_bars, show_table
from costmodel.data.groups import load_groups

RANKED_TASK = "linear-128x768x3072"
RANKING_REPEATS = 7
TRIALS = 5
CPU_TASKS = "bert-base|conv2d-b1-"  # the others take too long there


def time_ranking() -> None:
    (group,) = load_groups("h100", [RANKED_TASK])
    for kind in ("trees", "mlp", "transformer", "gnn"):
        predict = partial(costmodel.load_model(kind).predict, group.task, group.device, group.schedules)
        seconds = statistics.median(timeit.repeat(predict, number=1, repeat=RANKING_REPEATS))
        print(f"{kind} ranks {len(group.schedules):,} programs in {seconds:.3f} s")


def time_searches(names: list[str], device: str) -> None:
    rows = []
    with progress_bars() as progress:
        for name in names:
            search = partial(costmodel.tune, name, TRIALS, device=device, reuse=False)
            search()  # fills the compile cache
            start_s = time.perf_counter()
            result = search()
            rows.append({"task": name, "µs": result.latency_us, "search s": time.perf_counter() - start_s})
            progress("Tasks", len(rows), len(names))
    table = pd.DataFrame(rows)
    show_table(table, f"{TRIALS} trials on {result.device}")
    print(table["search s"].agg(["median", "mean", "max"]).round(2).to_dict())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_task_options(parser)
    options = parser.parse_args()
    on_gpu = find_targets(options.device)[0].device.kind == "cuda"
    time_ranking()
    time_searches(chosen_tasks(options, "" if on_gpu else CPU_TASKS), options.device)


if __name__ == "__main__":
    main()
