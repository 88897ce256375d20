"""How much of each recorded space the constraints keep, and how good the best kept program is."""

import argparse

import pandas as pd

from costmodel.cli.display import progress_bars, show_table
from costmodel.data.groups import load_groups, task_index
from costmodel.data.splits import split_tasks
from costmodel.search.constraints import constrained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", help="names, in place of all that are recorded")
    options = parser.parse_args()
    test_tasks = split_tasks(task_index("hopper")).test
    groups = load_groups("hopper", options.tasks)
    rows = []
    with progress_bars() as progress:
        for group in groups:
            kept = constrained(group.task, group.device, group.schedules).kept
            times_us = dict(zip(group.schedules, group.latency_us, strict=True))
            rows.append(
                {
                    "device": group.device.name,
                    "networks": "test" if group.task.name in test_tasks else "training",
                    "share": len(kept) / len(times_us),
                    "best": group.latency_us.min() / min(times_us[schedule] for schedule in kept),
                }
            )
            progress("Tasks", len(rows), len(groups))
    by_device = pd.DataFrame(rows).groupby(["device", "networks"])
    summary = by_device.agg(
        mean_kept=("share", "mean"),
        most_kept=("share", "max"),
        mean_best=("best", "mean"),
        worst_best=("best", "min"),
    )
    show_table(summary.reset_index())


if __name__ == "__main__":
    main()
