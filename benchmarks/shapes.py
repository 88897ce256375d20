"""The Triton pruner's search, replayed on the H100's linear tasks with only knobs, sizes and grids known."""

import argparse
import os
import tempfile
import uuid

import numpy as np
import pandas as pd

from costmodel.backends.cuda.grid import Grid
from costmodel.cli.display import progress_bars, show_table
from costmodel.data.groups import Group, load_groups
from costmodel.models.metrics import Scored
from costmodel.search.shapes import Problem, ShapeSearch
from costmodel.tasks.operators import Linear

TRIALS, GOAL = 16, 0.95
SEEN = [-1, 0, 3, 15, 31, 99]


def speeds(memory: ShapeSearch, group: Group, seed: int) -> np.ndarray:
    """The best so far after each trial, as a share of the best there is."""
    times = dict(zip(group.schedules, map(float, group.latency_us), strict=True))
    blocks = {schedule: Grid.of(group.task, schedule).tiles * schedule["splits"] for schedule in times}
    problem = Problem(dict(zip("MNK", group.task.mnk, strict=True)), blocks, group.device.units)
    tried = memory.search(problem, TRIALS, times.get, np.random.default_rng(seed))
    return group.latency_us.min() / np.minimum.accumulate([times[schedule] for schedule in tried])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--orders", type=int, default=2, help="random orders in which the shapes arrive")
    orders, rows = parser.parse_args().orders, []
    groups = [group for group in load_groups("h100") if isinstance(group.task, Linear)]
    with tempfile.TemporaryDirectory() as cache, progress_bars() as progress:
        os.environ["COSTMODEL_CACHE"] = cache
        for order in range(orders):
            memory = ShapeSearch(order)
            for seen, at in enumerate(np.random.default_rng(order).permutation(len(groups))):
                group = groups[at]
                runs = [(seen, speeds(memory, group, order))] if seen else []
                # Every shape is also searched as if it were the first.
                runs += [(0, speeds(ShapeSearch(uuid.uuid4().hex) if seen else memory, group, order))]
                for earlier, curve in runs:
                    level = curve[7]
                    at_random = (len(group.schedules) + 1) / (
                        1 + (group.latency_us.min() / group.latency_us >= level - 1e-9).sum()
                    )
                    rows.append([earlier, *curve[[0, 3, 7, 15]], curve[7] >= GOAL, np.log(at_random)])
                progress("Shapes", order * len(groups) + seen + 1, orders * len(groups))
    table = pd.DataFrame(
        rows, columns=["seen", "1 trial", "4", "8", "16", f"at {GOAL} after 8", "random trials for as much"]
    )
    summary = table.groupby(pd.cut(table.pop("seen"), SEEN).rename("shapes seen")).mean()
    summary.iloc[:, -1] = np.exp(summary.iloc[:, -1])
    size = np.mean([len(group.schedules) for group in groups])
    show_table(summary.reset_index(), f"Replayed: {len(groups)} shapes of {size:,.0f} configs, in {orders} orders")
    scored = [Scored(group, group.latency_us) for group in groups]
    print(
        "Random picks:",
        {k: round(np.mean([s.group.latency_us.min() / s.random_us(k) for s in scored]), 3) for k in (1, 4, 8, 16)},
    )


if __name__ == "__main__":
    main()
