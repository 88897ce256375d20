"""Our strategy beside Kernel Tuner's own, in its simulation mode: the trials until a run has 0.95 of the optimum."""

import argparse
import itertools
import json
import lzma
import random
import tempfile
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from constraint import FunctionConstraint
from kernel_tuner import interface, util
from matplotlib.figure import Figure

from costmodel.cli.display import progress_bars, show_table
from costmodel.integrations.kernel_tuner import Strategy

GOAL = 0.95  # of the optimum's speed
MAX_TRIALS = 400
MAX_PROPOSALS = 20_000  # of a strategy that keeps proposing what it has already tried
KERNELS = ("convolution", "dedispersion", "gemm")
THEIR_STRATEGIES = (
    "random_sample", "genetic_algorithm", "diff_evo", "pso", "firefly_algorithm", "simulated_annealing",
    "dual_annealing", "basinhopping", "greedy_ils", "greedy_mls", "ordered_greedy_mls", "mls", "hybrid_vndx",
    "adaptive_tabu_greywolf", "bayes_opt",
)  # fmt: skip
# Our strategy's settings were chosen on these, so they are not scored.
DEVELOPMENT_CACHES = ("convolution/A6000_original", "dedispersion/A6000", "gemm/RTX_3060_laptop")
PLOT_COLOURS = 10  # after so many curves, the colours repeat


class RunOutcome(NamedTuple):
    cache: str
    strategy: str
    seed: int
    trials: int | None  # None if it never reached the goal


@dataclass
class GoalWatcher:
    """Stands in for a runner's `run`, and ends the budget at the first result that is fast enough."""

    run: Callable[..., list[Any]]
    goal_ms: float
    budget: Any
    proposals: int = 0
    trials_to_goal: int | None = None

    def __call__(self, configs: list[Any], tuning_options: Any) -> list[Any]:
        results = []
        for config in configs:
            results += self.run([config], tuning_options)
            self.proposals += 1
            result = results[-1]
            succeeded = result and "__error__" not in result
            if self.trials_to_goal is None and succeeded and result["time"] <= self.goal_ms:
                self.trials_to_goal = self.budget.num_fevals
            if self.trials_to_goal is not None or self.proposals > MAX_PROPOSALS:
                self.budget.max_fevals = self.budget.num_fevals
        return results


@dataclass(eq=False)  # Kernel Tuner hashes a strategy
class EveryRun:
    """Stands in for a strategy and makes all the runs, so that a cache is read and its space built only once."""

    runs: list[tuple[str, int]]  # strategies and seeds
    report: Callable[[str, int, int | None], None]

    def tune(self, searchspace: Any, runner: Any, options: Any) -> list[Any]:
        best_ms = min(entry["time"] for entry in options.cache.values() if "__error__" not in entry)
        simulated_run = runner.run
        for name, seed in self.runs:
            random.seed(seed)
            np.random.seed(seed)
            options["budget"] = util.TuningBudget(None, MAX_TRIALS)
            options.strategy_options = interface.Options(max_fevals=MAX_TRIALS)
            watcher = GoalWatcher(simulated_run, best_ms / GOAL, options.budget)
            runner.run = watcher
            runner.visited_results = set()
            strategy = Strategy(seed) if name == "costmodel" else interface.strategy_map[name]
            with (
                warnings.catch_warnings(action="ignore"),
                redirect_stdout(StringIO()),
                suppress(util.StopCriterionReached),
            ):
                strategy.tune(searchspace, runner, options)
            self.report(name, seed, watcher.trials_to_goal)
        return []


def simulate(path: Path, strategy: EveryRun) -> None:
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, "cache.json")
        plain.write_bytes(lzma.decompress(path.read_bytes()))
        cache = json.loads(plain.read_bytes())
        # Failed configurations stay in the space, and cost a trial.
        recorded = {tuple(entry[name] for name in cache["tune_params_keys"]) for entry in cache["cache"].values()}
        interface.tune_kernel(
            **util.infer_args_from_cache(cache),
            restrictions=[FunctionConstraint(lambda *config: config in recorded)],
            strategy=strategy,
            strategy_options={"max_fevals": MAX_TRIALS},
            cache=plain,
            simulation_mode=True,
            quiet=True,
            lang="CUDA",
        )


def scored_caches(hub: Path) -> dict[str, Path]:
    paths = [path for kernel in KERNELS for path in sorted((hub / kernel).glob("*.json.xz"))]
    caches = {f"{path.parent.name}/{path.name.removesuffix('.json.xz')}": path for path in paths}
    return {name: path for name, path in caches.items() if name not in DEVELOPMENT_CACHES}


def run_all(caches: dict[str, Path], runs: list[tuple[str, int]], log: Path) -> list[RunOutcome]:
    """Makes the runs that the log lacks, and adds each to it as it ends."""
    lines = log.read_text().splitlines() if log.exists() else []
    outcomes = [RunOutcome(*json.loads(line)) for line in lines]
    with progress_bars() as progress, log.open("a", buffering=1) as file:

        def report(cache: str, strategy: str, seed: int, trials: int | None) -> None:
            outcomes.append(RunOutcome(cache, strategy, seed, trials))
            print(json.dumps(outcomes[-1]), file=file)
            progress("Runs", len(outcomes), len(caches) * len(runs))

        for cache, path in caches.items():
            done = {(outcome.strategy, outcome.seed) for outcome in outcomes if outcome.cache == cache}
            if missing := [run for run in runs if run not in done]:
                simulate(path, EveryRun(missing, partial(report, cache)))
    return outcomes


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each strategy, the best first."""
    log_medians = np.log(table.groupby(["strategy", "cache"])["trials"].median()).unstack()
    summary = pd.DataFrame({kernel: np.exp(log_medians.filter(like=kernel).mean(axis=1)) for kernel in KERNELS})
    summary["all"] = np.exp(log_medians.mean(axis=1))
    summary["reached"] = table.groupby("strategy")["reached"].mean()
    return summary.sort_values("all")


def plot(table: pd.DataFrame, strategies: pd.Index, path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.6), dpi=110, layout="constrained")
    axes = figure.add_subplot(xlabel="trials", ylabel=f"share of runs at {GOAL} of the optimum", xscale="log")
    counts = np.arange(1, MAX_TRIALS + 1)
    for rank, name in enumerate(strategies):
        runs = table[table["strategy"] == name]
        shares = [(runs["reached"] & (runs["trials"] <= count)).mean() for count in counts]
        style = "-" if rank < PLOT_COLOURS else ":"
        axes.plot(counts, shares, style, label=name, linewidth=2.5 if name == "costmodel" else 1)
    axes.legend(fontsize=8)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hub", type=Path, help="a folder with convolution, dedispersion and gemm, of .json.xz caches")
    parser.add_argument("--strategies", nargs="+", default=["costmodel", *THEIR_STRATEGIES])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path("runs/kernel-tuner"), help="finished runs here are reused")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    runs = list(itertools.product(options.strategies, range(options.seeds)))
    table = pd.DataFrame(run_all(scored_caches(options.hub), runs, options.out / "runs.jsonl"))
    table["reached"] = table["trials"].notna()
    table["trials"] = table["trials"].astype(float).fillna(MAX_TRIALS)
    summary = summarise(table)
    show_table(summary.reset_index(), f"Geometric mean over caches of the median trials; a miss counts {MAX_TRIALS}")
    plot(table, summary.index, options.out / "kernel-tuner.png")


if __name__ == "__main__":
    main()
