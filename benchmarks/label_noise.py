"""The noise in a dataset's labels, and the top-1 score that it allows, from programs that were measured three times."""

import argparse
from dataclasses import replace

import numpy as np
import pandas as pd

import costmodel
from costmodel.cli.display import show_table
from costmodel.data.groups import load_groups
from costmodel.models.metrics import Scored, summarise

PASSES = 3
GROUP = ["task", "dtype", "device"]


def repeated_times_us(dataset: str) -> pd.DataFrame:
    """A row for each program that has a label in every pass, and a column for each pass."""
    records = costmodel.read(dataset, columns=[*GROUP, "family", "schedule", "repeat", "latency_us", "flags"])
    sound = records[records["flags"].isna() & (records["repeat"] < PASSES)]
    table = sound.pivot_table("latency_us", [*GROUP, "family", "schedule"], "repeat")
    return table.reindex(columns=range(PASSES)).dropna()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", nargs="?", default="cpu-networks")
    dataset = parser.parse_args().dataset
    times_us = repeated_times_us(dataset)
    if times_us.empty:
        parser.error(f"{dataset} has no program with {PASSES} labels; collect some with repeats={PASSES}")
    by_group = dict(list(times_us.groupby(GROUP)))
    groups = load_groups(dataset, sorted({task for task, _, _ in by_group}))
    rows = []
    for scored_pass in range(PASSES):
        scored = []
        for group in groups:
            own = by_group.get((group.task.name, group.task.dtype, group.device.name))
            if own is not None:
                others_us = own.drop(columns=scored_pass).mean(axis=1).to_numpy()
                scored.append(Scored(replace(group, latency_us=own[scored_pass].to_numpy()), others_us))
        metrics = summarise(scored)
        errors = np.concatenate([item.errors for item in scored])
        shown = {name: metrics[name] for name in ("top_1", "unweighted_top_1", "unweighted_top_5", "latency_error")}
        rows.append({"pass": scored_pass, **shown, "median_error": np.median(errors)})
    title = f"Each pass, as the mean of the others predicts it: {len(by_group)} tasks, {len(times_us):,} programs"
    show_table(pd.DataFrame(rows), title)


if __name__ == "__main__":
    main()
