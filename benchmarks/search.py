"""Every strategy, replayed on the H100's test networks: the best time so far against the trials."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from costmodel.cli.display import progress_bars, show_table
from costmodel.data.groups import load_groups, task_index
from costmodel.data.replay import ReplayRunner
from costmodel.data.splits import split_tasks
from costmodel.models.experiments import train
from costmodel.models.metrics import Scored, top_k
from costmodel.models.transformer import Transformer
from costmodel.search.budget import Budget
from costmodel.search.config import SearchConfig
from costmodel.search.loop import TaskSearch, run_search
from costmodel.search.strategies.knobs import KnobSearch

TRIALS, SHOWN = 32, (1, 5, 16, 32)


def methods(model: Path) -> dict[str, SearchConfig | None]:
    return {
        "guided, transformer": SearchConfig(model=model),
        "guided, transformer, analytic draft": SearchConfig(model=model, draft="analytic"),
        "guided, transformer, constrained": SearchConfig(model=model, space="constrained"),
        "ranked, transformer": SearchConfig(model=model, search="ranked"),
        "evolution, transformer": SearchConfig(model=model, search="evolution"),
        "guided, analytic": SearchConfig(model="analytic"),
        "guided, analytic, constrained": SearchConfig(model="analytic", space="constrained"),
        "random, constrained": SearchConfig(search="random", space="constrained"),
        "knobs alone": None,
        "random": SearchConfig(search="random"),
    }


def pursuit(method: SearchConfig | None, task, runner: ReplayRunner, seed: int) -> TaskSearch:
    if method is None:
        return TaskSearch(task, KnobSearch(runner.candidates(task), np.random.default_rng(seed)))
    method = SearchConfig(**vars(method) | {"seed": seed})
    return TaskSearch(task, method.strategy(task, runner.device, method.space_of(task, runner)))


def score(groups, found_us: dict) -> float:
    return top_k([Scored(group, group.latency_us) for group in groups], lambda item: found_us[item.group.task])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="of the strategies that draw at random")
    parser.add_argument("--out", type=Path, default=Path("runs/search"), help="its model is trained only once")
    options, runner, curves, budgets = parser.parse_args(), ReplayRunner("h100"), {}, []
    groups, model = load_groups("h100", split_tasks(task_index("h100")).test), options.out / "model"
    with progress_bars() as progress:
        if not model.exists():
            train(transformer := Transformer(), "h100", progress=progress)
            transformer.save(model)
        for name, method in methods(model).items():
            scores = []
            by_chance = method is None or method.search in ("random", "evolution")
            for seed in range(options.seeds if by_chance else 1):
                pursuits, by_trials = [pursuit(method, group.task, runner, seed) for group in groups], []
                # A search of five trials is not the start of a longer one, whose batches are larger.
                for trials in (5, TRIALS):
                    for one in pursuits:
                        run_search([one], runner, Budget(trials))
                for trials in range(1, TRIALS + 1):
                    best = {p.task: min(trial.latency_us for trial in p.history[:trials]) for p in pursuits}
                    by_trials.append(score(groups, best))
                scores.append(by_trials)
            curves[name] = np.mean(scores, 0)
            progress("Strategies", len(curves), len(methods(model)))
        for name in ("guided, analytic", "guided, transformer"):
            for each in (2, 4, 8):
                best = {}
                for network in sorted({network for group in groups for network in group.networks}):
                    pursuits = [
                        pursuit(methods(model)[name], g.task, runner, 0) for g in groups if network in g.networks
                    ]
                    run_search(pursuits, runner, Budget(each * len(pursuits)))
                    best |= {p.task: p.best_us for p in pursuits}
                budgets.append([name, each, curves[name][each - 1], score(groups, best)])
    table = pd.DataFrame({f"{n} trials": [curve[n - 1] for curve in curves.values()] for n in SHOWN}, list(curves))
    show_table(table.reset_index(names="strategy"), f"Replayed on {len(groups)} unseen tasks, {options.seeds} seeds")
    show_table(pd.DataFrame(budgets, columns=["strategy", "trials a task", "spread evenly", "shared by gain"]))
    figure = Figure(figsize=(7.5, 4.6), dpi=110, layout="constrained")
    axes = figure.add_subplot(xlabel="trials", ylabel="share of the exhaustive best", title="Replayed on an H100")
    for name, curve in curves.items():
        axes.plot(range(1, TRIALS + 1), curve, label=name)
    axes.legend(fontsize=8)
    figure.savefig(options.out / "search.png")


if __name__ == "__main__":
    main()
