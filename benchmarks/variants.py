"""Shapes that vary: 16 kernels chosen on two GPUs, replayed on the third and on unseen tasks. And a dispatch's cost."""

import argparse
import statistics
import tempfile
import timeit

import numpy as np
import pandas as pd

import costmodel
from costmodel.cli.display import progress_bars, show_table
from costmodel.data.groups import Group, load_groups, task_index
from costmodel.data.splits import split_tasks
from costmodel.dispatch.portfolio import choose_portfolio
from costmodel.models.interface import Run, fit_model
from costmodel.models.metrics import Scored, top_k
from costmodel.models.mlp import Mlp
from costmodel.programs import catalog

CALLS = 20_000


def left_out(device: str, groups: list[Group], test: tuple[str, ...], run: Run) -> dict:
    train = [group for group in groups if group.device.name != device and group.task.name not in test]
    kernels = set(choose_portfolio(train))
    models = {"mlp": fit_model(Mlp(epochs=3), train, run), "analytic": costmodel.load_model("analytic")}
    scored = [Scored(g, g.latency_us) for g in groups if g.device.name == device and g.task.name in test]

    def picked_us(item: Scored, model=None) -> float:
        few = item.group.only(np.flatnonzero([catalog.kernel_of(s) in kernels for s in item.group.schedules]))
        return Scored(few, model.predict(few.task, few.device, few.schedules) if model else few.latency_us).picked_us(1)

    choosers = {**models, "best of the 16": None}
    return {"left out": device} | {n: top_k(scored, lambda s, m=m: picked_us(s, m)) for n, m in choosers.items()}


def dispatch() -> None:
    def microseconds(call) -> float:
        return 1e6 * statistics.median(timeit.repeat(call, number=CALLS, repeat=5)) / CALLS

    with tempfile.TemporaryDirectory() as records:
        function = costmodel.Variants("idle", lambda n: None, lambda n: [n, n % 7], records=records, device="cpu")
        for number in range(15):
            function.add(lambda n: None, name=f"variant{number}", when=lambda n: True)
        function.measure(range(0, 10**6, 10**4))
        fresh = iter(range(10**7))
        print(
            f"Dispatch among 16 variants: {microseconds(lambda: function(5)):.1f} µs for an input seen before,", end=" "
        )
        print(f"{microseconds(lambda: function(next(fresh))):.1f} µs for a new one")
    linear, x = costmodel.DynamicKernel("linear", device="cpu"), np.ones((8, 8), np.float32)
    linear(x, x)
    print(f"A DynamicKernel's whole call at 8x8x8: {microseconds(lambda: linear(x, x)):.1f} µs")
    shapes = [np.ones((rows, 768), np.float32) for rows in range(1, 120, 7)]
    first_calls = [timeit.timeit(lambda x=x: linear(x, shapes[-1]), number=1) for x in shapes]
    print(f"Its first call at a new shape: {statistics.median(first_calls):.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["dispatch", "kernels"], help="dispatch, kernels or both")
    parts = parser.parse_args().parts
    if "dispatch" in parts:
        dispatch()
    if "kernels" in parts:
        groups, test = load_groups("hopper"), split_tasks(task_index("hopper")).test
        with progress_bars() as progress:
            rows = [left_out(name, groups, test, Run(0, progress)) for name in ("h100", "h200", "h200-32sm")]
        show_table(pd.DataFrame(rows), "Share of the exhaustive best")


if __name__ == "__main__":
    main()
