"""How much of each recorded space the constraints keep, and how good the best kept program is."""

import pandas as pd

from costmodel.cli.display import progress_bars, show_table
from costmodel.data.groups import load_groups, task_index
from costmodel.data.splits import split_tasks
from costmodel.search.constraints import constrained


def main() -> None:
    test, groups, rows = split_tasks(task_index("hopper")).test, load_groups("hopper"), []
    with progress_bars() as progress:
        for group in groups:
            kept = constrained(group.task, group.device, group.schedules).kept
            times = dict(zip(group.schedules, group.latency_us, strict=True))
            rows.append(
                {
                    "device": group.device.name,
                    "networks": "test" if group.task.name in test else "training",
                    "share": len(kept) / len(times),
                    "best": group.latency_us.min() / min(map(times.get, kept)),
                }
            )
            progress("Tasks", len(rows), len(groups))
    summary = {"mean_kept": ("share", "mean"), "most_kept": ("share", "max")}
    summary |= {"mean_best": ("best", "mean"), "worst_best": ("best", "min")}
    show_table(pd.DataFrame(rows).groupby(["device", "networks"]).agg(**summary).reset_index())


if __name__ == "__main__":
    main()
