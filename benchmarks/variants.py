"""Shapes that vary: 16 kernels chosen on two GPUs, replayed on the third and on unseen tasks. And a dispatch's cost."""

import argparse
import itertools
import statistics
import tempfile
import timeit
from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import pandas as pd

import costmodel
from costmodel.cli.display import progress_bars, show_table
from costmodel.data.groups import Group, load_groups, task_index
from costmodel.data.splits import split_tasks
from costmodel.dispatch.portfolio import choose_portfolio
from costmodel.models.interface import CostModel, Run, fit_model
from costmodel.models.metrics import Scored, top_k
from costmodel.models.mlp import Mlp
from costmodel.programs import catalog

GPUS = ("h100", "h200", "h200-32sm")
VARIANTS = 16
CALLS = 20_000  # in one timing
REPEATS = 5


def scores_on_unseen_gpu(gpu: str, groups: list[Group], test_tasks: Collection[str], run: Run) -> dict[str, object]:
    training = [group for group in groups if group.device.name != gpu and group.task.name not in test_tasks]
    test = [group for group in groups if group.device.name == gpu and group.task.name in test_tasks]
    portfolio = set(choose_portfolio(training))

    def picked_us(model: CostModel | None, item: Scored) -> float:
        """The time of the model's pick within the portfolio, or without a model the best there."""
        rows = np.flatnonzero([catalog.kernel_of(schedule) in portfolio for schedule in item.group.schedules])
        offered = item.group.only(rows)
        if model is None:
            return offered.latency_us.min()
        return Scored(offered, model.predict(offered.task, offered.device, offered.schedules)).picked_us(1)

    choosers = {
        "mlp": fit_model(Mlp(epochs=3), training, run),
        "analytic": costmodel.load_model("analytic"),
        "best of the 16": None,
    }
    scored = [Scored(group, group.latency_us) for group in test]
    scores = {name: top_k(scored, partial(picked_us, model), weighted=False) for name, model in choosers.items()}
    return {"left out": gpu} | scores


def call_us(call: Callable[[], object]) -> float:
    return 1e6 * statistics.median(timeit.repeat(call, number=CALLS, repeat=REPEATS)) / CALLS


def time_variants() -> None:
    with tempfile.TemporaryDirectory() as records:
        function = costmodel.Variants("idle", lambda n: None, lambda n: [n, n % 7], records=records, device="cpu")
        for number in range(VARIANTS - 1):
            function.add(lambda n: None, name=f"variant{number}", when=lambda n: True)
        function.measure(range(0, 10**6, 10**4))
        new_inputs = itertools.count()
        seen_us = call_us(lambda: function(5))
        new_us = call_us(lambda: function(next(new_inputs)))
    print(f"Dispatch among {VARIANTS} variants: {seen_us:.1f} µs for a known input, {new_us:.1f} µs for a new one")


def time_dynamic_kernel() -> None:
    linear = costmodel.DynamicKernel("linear", device="cpu")
    small = np.ones((8, 8), np.float32)
    linear(small, small)
    print(f"A DynamicKernel's whole call at 8x8x8: {call_us(lambda: linear(small, small)):.1f} µs")
    inputs = [np.ones((rows, 768), np.float32) for rows in range(1, 120, 7)]
    weights = inputs[-1]
    first_calls_s = [timeit.timeit(partial(linear, x, weights), number=1) for x in inputs]
    print(f"Its first call at a new shape: {statistics.median(first_calls_s):.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["dispatch", "kernels"], help="dispatch, kernels or both")
    parts = parser.parse_args().parts
    if "dispatch" in parts:
        time_variants()
        time_dynamic_kernel()
    if "kernels" in parts:
        groups = load_groups("hopper")
        test_tasks = split_tasks(task_index("hopper")).test
        with progress_bars() as progress:
            rows = [scores_on_unseen_gpu(gpu, groups, test_tasks, Run(0, progress)) for gpu in GPUS]
        show_table(pd.DataFrame(rows), "Share of the exhaustive best")


if __name__ == "__main__":
    main()
