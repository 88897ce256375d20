"""Trains each model without the test networks, then scores it on them: unmeasured, and leading a replayed search."""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd

from costmodel.cli.display import progress_bars, show_table
from costmodel.data.replay import ReplayRunner
from costmodel.models.experiments import Evaluation, evaluate, train
from costmodel.models.metrics import top_k
from costmodel.models.registry import CLASSES, model_class
from costmodel.search.tuning import Tuner

TRIALS = (5, 16)


def searched(evaluation: Evaluation, runner: ReplayRunner, tuner: Tuner) -> float:
    """The top-k score of what the search ends with."""

    def found_us(scored):
        schedule = tuner.tune(scored.group.task, runner).schedule
        times = dict(zip(scored.group.schedules, scored.group.latency_us, strict=True))
        return times.get(schedule, scored.group.latency_us.max())  # a program with only flagged timings

    return top_k(evaluation.scored, found_us)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="of one device, such as h100 or cpu")
    parser.add_argument("--models", nargs="+", default=list(CLASSES))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("runs/models"))
    options, rows = parser.parse_args(), []
    with progress_bars() as progress:
        for kind in options.models:
            for seed in range(options.seeds):
                model, start = model_class(kind)(), time.perf_counter()
                split = train(model, options.dataset, seed=seed, progress=progress)
                train_s = time.perf_counter() - start
                model.save(options.out / f"{Path(options.dataset).name}-{kind}-{seed}")
                evaluation = evaluate(model, options.dataset, test=split.test)
                metrics, runner = (
                    evaluation.metrics(),
                    ReplayRunner(evaluation.scored[0].group.device.name, options.dataset),
                )
                row = {
                    name: metrics[name] for name in ("top_1", "top_5", "top_16", "latency_error", "rank_correlation")
                }
                row |= {
                    f"search_{n}": searched(evaluation, runner, Tuner(trials=n, model=model, seed=seed)) for n in TRIALS
                }
                rows.append({"model": kind, **row, "train_s": train_s})
    table = pd.DataFrame(rows).groupby("model", sort=False)
    show_table(table.mean().reset_index(), f"{evaluation.title}, mean of {options.seeds} seeds")
    if options.seeds > 1:
        show_table(table.std().reset_index(), "Standard deviation")
    print("Random picks, expected:", {k: float(np.round(metrics[f"random_top_{k}"], 3)) for k in (1, 5, 16)})


if __name__ == "__main__":
    main()
