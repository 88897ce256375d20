"""The Triton pruner's search, replayed on the H100's linear tasks with only knobs, sizes and grids known."""

import argparse
import os
import statistics
import tempfile
import uuid
from collections.abc import Iterator

import numpy as np
import pandas as pd

from costmodel.backends.cuda.grid import Grid
from costmodel.cli.display import progress_bars, show_table
from costmodel.data.groups import Group, load_groups
from costmodel.kernels.family import gemm_of
from costmodel.kernels.lowering.fusion import fuses_whole
from costmodel.models.metrics import Scored
from costmodel.search.shapes import Problem, ShapeSearch
from costmodel.tasks.operators import Linear

SHOWN_TRIALS = (1, 4, 8, 16)
DEFAULT_TRIALS = 8  # of the pruner
GOAL = 0.95  # of the best speed
SEEN_BINS = (-1, 0, 3, 15, 31, 99)  # the table's rows, by how many shapes came before
RANDOM_TRIALS = "random trials for as much"
ROUNDING = 1e-9


def search_scores(search: ShapeSearch, group: Group, seed: int) -> dict[str, float]:
    """The best speed after some numbers of trials, as a share of the best there is."""
    times_us = dict(zip(group.schedules, map(float, group.latency_us), strict=True))
    gemm = gemm_of(fuses_whole(group.task.formula))
    blocks = {schedule: Grid.of(gemm, schedule).tiles * schedule["splits"] for schedule in times_us}
    problem = Problem(dict(zip("MNK", group.task.mnk, strict=True)), blocks, group.device.units)
    tried = search.search(problem, max(SHOWN_TRIALS), times_us.get, np.random.default_rng(seed))
    speeds = group.latency_us.min() / np.minimum.accumulate([times_us[schedule] for schedule in tried])
    return {
        **{f"after {trials}": speeds[trials - 1] for trials in SHOWN_TRIALS},
        f"at {GOAL} after {DEFAULT_TRIALS}": speeds[DEFAULT_TRIALS - 1] >= GOAL,
        RANDOM_TRIALS: random_trials_to_reach(speeds[DEFAULT_TRIALS - 1], group),
    }


def random_trials_to_reach(speed: float, group: Group) -> float:
    """The expected number of draws, without replacement, until one is that fast."""
    fast_enough = np.sum(group.latency_us.min() / group.latency_us >= speed - ROUNDING)
    return (len(group.schedules) + 1) / (fast_enough + 1)


def rows_of_one_order(groups: list[Group], seed: int) -> Iterator[list[dict[str, float]]]:
    """Yields the rows of each shape: after the shapes before it, and as if it were the first."""
    search = ShapeSearch(seed)
    for seen, position in enumerate(np.random.default_rng(seed).permutation(len(groups))):
        rows = [{"seen": seen, **search_scores(search, groups[position], seed)}]
        if seen:
            unused_kernel = uuid.uuid4().hex
            rows.append({"seen": 0, **search_scores(ShapeSearch(unused_kernel), groups[position], seed)})
        yield rows


def report(rows: list[dict[str, float]], groups: list[Group], orders: int) -> None:
    table = pd.DataFrame(rows)
    by_seen = table.groupby(pd.cut(table.pop("seen"), SEEN_BINS).rename("shapes seen"), observed=True)
    summary = by_seen.mean()
    summary[RANDOM_TRIALS] = by_seen[RANDOM_TRIALS].agg(statistics.geometric_mean)
    size = np.mean([len(group.schedules) for group in groups])
    show_table(summary.reset_index(), f"Replayed: {len(groups)} shapes of {size:,.0f} configs, in {orders} orders")
    for trials in SHOWN_TRIALS:
        speeds = [group.latency_us.min() / Scored(group, group.latency_us).random_us(trials) for group in groups]
        print(f"Random picks after {trials}: {np.mean(speeds):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--orders", type=int, default=2, help="random orders in which the shapes arrive")
    parser.add_argument("--tasks", nargs="+", help="names, in place of all that are recorded")
    options = parser.parse_args()
    groups = [group for group in load_groups("h100", options.tasks) if isinstance(group.task, Linear)]
    rows = []
    with tempfile.TemporaryDirectory() as cache, progress_bars() as progress:
        os.environ["COSTMODEL_CACHE"] = cache
        for order in range(options.orders):
            for done, shape_rows in enumerate(rows_of_one_order(groups, seed=order), 1):
                rows += shape_rows
                progress("Shapes", order * len(groups) + done, options.orders * len(groups))
    report(rows, groups, options.orders)


if __name__ == "__main__":
    main()
