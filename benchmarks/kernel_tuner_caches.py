"""Our strategy beside Kernel Tuner's own, in its simulation mode: the trials until a run has 0.95 of the optimum."""

import argparse
import json
import lzma
import random
import tempfile
import warnings
from contextlib import redirect_stdout, suppress
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
from constraint import FunctionConstraint
from kernel_tuner import interface, util
from matplotlib.figure import Figure

from costmodel.cli.display import progress_bars, show_table
from costmodel.integrations.kernel_tuner import Strategy

GOAL, MOST_TRIALS = 0.95, 400
THEIRS = (
    "random_sample", "genetic_algorithm", "diff_evo", "pso", "firefly_algorithm", "simulated_annealing",
    "dual_annealing", "basinhopping", "greedy_ils", "greedy_mls", "ordered_greedy_mls", "mls", "hybrid_vndx",
    "adaptive_tabu_greywolf", "bayes_opt",
)  # fmt: skip
# Our strategy's settings were chosen on these, so they are not scored.
DEVELOPMENT = ("convolution/A6000_original", "dedispersion/A6000", "gemm/RTX_3060_laptop")
MOST_CALLS = 20_000  # of a strategy that keeps proposing what it has already tried


class EveryRun:
    """Stands in for a strategy, so that a cache is read and its space built only once."""

    def __init__(self, runs, report):
        self.runs, self.report = runs, report

    def tune(self, searchspace, runner, options):
        times = [entry["time"] for entry in options.cache.values() if "__error__" not in entry]
        goal, run = min(times) / GOAL, runner.run

        def watched(configs, tuning_options):
            results = []
            for config in configs:
                results += run([config], tuning_options)
                state["calls"] += 1
                if results[-1] and "__error__" not in results[-1] and results[-1]["time"] <= goal:
                    state.setdefault("trials", options.budget.num_fevals)
                if "trials" in state or state["calls"] > MOST_CALLS:
                    options.budget.max_fevals = options.budget.num_fevals
            return results

        runner.run = watched
        for name, seed in self.runs:
            random.seed(seed)
            np.random.seed(seed)
            state, runner.visited_results = {"calls": 0}, set()
            options["budget"] = util.TuningBudget(None, MOST_TRIALS)
            options.strategy_options = interface.Options(max_fevals=MOST_TRIALS)
            strategy = Strategy(seed) if name == "costmodel" else interface.strategy_map[name]
            with (
                warnings.catch_warnings(action="ignore"),
                redirect_stdout(StringIO()),
                suppress(util.StopCriterionReached),
            ):
                strategy.tune(searchspace, runner, options)
            self.report(name, seed, state.get("trials"))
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
            strategy_options={"max_fevals": MOST_TRIALS},
            cache=plain,
            simulation_mode=True,
            quiet=True,
            lang="CUDA",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hub", type=Path, help="a folder with convolution, dedispersion and gemm, of .json.xz caches")
    parser.add_argument("--strategies", nargs="+", default=["costmodel", *THEIRS])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path("runs/kernel-tuner"), help="finished runs here are reused")
    options = parser.parse_args()
    log = options.out / "runs.jsonl"
    options.out.mkdir(parents=True, exist_ok=True)
    rows = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    kernels = ("convolution", "dedispersion", "gemm")
    caches = {f"{k}/{p.name.split('.')[0]}": p for k in kernels for p in sorted((options.hub / k).glob("*.json.xz"))}
    caches = {name: path for name, path in caches.items() if name not in DEVELOPMENT}
    with progress_bars() as progress, log.open("a", buffering=1) as file:
        for cache, path in caches.items():

            def report(strategy, seed, trials, cache=cache):
                rows.append([cache, strategy, seed, trials])
                print(json.dumps(rows[-1]), file=file)
                progress("Runs", len(rows), len(caches) * len(options.strategies) * options.seeds)

            done = {(strategy, seed) for name, strategy, seed, _ in rows if name == cache}
            if runs := [
                (s, seed) for s in options.strategies for seed in range(options.seeds) if (s, seed) not in done
            ]:
                simulate(path, EveryRun(runs, report))
    table = pd.DataFrame(rows, columns=["cache", "strategy", "seed", "trials"])
    table["reached"], table["trials"] = table["trials"].notna(), table["trials"].fillna(MOST_TRIALS)
    medians = np.log(table.groupby(["strategy", "cache"])["trials"].median()).unstack()
    summary = pd.DataFrame({k: medians.filter(like=k).mean(axis=1) for k in kernels} | {"all": medians.mean(axis=1)})
    summary = np.exp(summary).assign(reached=table.groupby("strategy")["reached"].mean()).sort_values("all")
    show_table(summary.reset_index(), f"Geometric mean over caches of the median trials; a miss counts {MOST_TRIALS}")
    figure = Figure(figsize=(7.5, 4.6), dpi=110, layout="constrained")
    axes = figure.add_subplot(xlabel="trials", ylabel=f"share of runs at {GOAL} of the optimum", xscale="log")
    for place, name in enumerate(summary.index):
        runs, counts = table[table["strategy"] == name], np.arange(1, MOST_TRIALS + 1)
        shares = [(runs["reached"] & (runs["trials"] <= count)).mean() for count in counts]
        axes.plot(counts, shares, "-" if place < 10 else ":", label=name, linewidth=2.5 if name == "costmodel" else 1)
    axes.legend(fontsize=8)
    figure.savefig(options.out / "kernel-tuner.png")


if __name__ == "__main__":
    main()
