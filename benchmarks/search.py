"""Every strategy, replayed on the H100's test networks: the best time so far against the trials."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from costmodel.cli.display import progress_bars, show_table
from costmodel.data.groups import Group, load_groups, task_index
from costmodel.data.replay import ReplayRunner
from costmodel.data.splits import split_tasks
from costmodel.models.experiments import train
from costmodel.models.metrics import Scored, top_k
from costmodel.models.transformer import Transformer
from costmodel.search.budget import Budget
from costmodel.search.config import SearchConfig
from costmodel.search.loop import TaskSearch, run_search
from costmodel.search.strategies.knobs import KnobSearch
from costmodel.tasks.operators import Task

TRIALS = 32
SHORT_TRIALS = 5
SHOWN_TRIALS = (1, SHORT_TRIALS, 16, TRIALS)
SHARED_STRATEGIES = ("guided, analytic", "guided, transformer")
SHARED_TRIALS = (2, 4, 8)  # for each task, where a network's tasks share a budget

Strategy = SearchConfig | None  # None is the search over knobs, which has no model


def strategies(model: Path) -> dict[str, Strategy]:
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


def new_search(strategy: Strategy, task: Task, runner: ReplayRunner, seed: int) -> TaskSearch:
    if strategy is None:
        return TaskSearch(task, KnobSearch(runner.candidates(task), np.random.default_rng(seed)))
    config = replace(strategy, seed=seed)
    return TaskSearch(task, config.strategy(task, runner.device, config.space_of(task, runner)))


def score(groups: list[Group], found_us: dict[Task, float]) -> float:
    scored = [Scored(group, group.latency_us) for group in groups]
    return top_k(scored, lambda item: found_us[item.group.task], weighted=False)


def score_curve(strategy: Strategy, groups: list[Group], runner: ReplayRunner, seed: int) -> list[float]:
    """The score after each trial, where every task has a budget of its own."""
    searches = [new_search(strategy, group.task, runner, seed) for group in groups]
    # A short search is not the start of a longer one, whose batches are larger. So the short one is run first.
    for trials in (SHORT_TRIALS, TRIALS):
        for search in searches:
            run_search([search], runner, Budget(trials))
    curve = []
    for trials in range(1, TRIALS + 1):
        found_us = {search.task: min(trial.latency_us for trial in search.history[:trials]) for search in searches}
        curve.append(score(groups, found_us))
    return curve


def shared_budget_score(strategy: Strategy, groups: list[Group], runner: ReplayRunner, trials_per_task: int) -> float:
    found_us = {}
    for network in sorted({network for group in groups for network in group.networks}):
        searches = [new_search(strategy, group.task, runner, seed=0) for group in groups if network in group.networks]
        run_search(searches, runner, Budget(trials_per_task * len(searches)))
        found_us |= {search.task: search.best_us for search in searches}
    return score(groups, found_us)


def plot(curves: pd.DataFrame, path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.6), dpi=110, layout="constrained")
    axes = figure.add_subplot(xlabel="trials", ylabel="share of the exhaustive best", title="Replayed on an H100")
    for name, curve in curves.items():
        axes.plot(curve, label=name)
    axes.legend(fontsize=8)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="of the strategies that draw at random")
    parser.add_argument("--every", type=int, default=1, help="take only every n-th task")
    parser.add_argument("--out", type=Path, default=Path("runs/search"), help="its model is trained only once")
    options = parser.parse_args()
    runner = ReplayRunner("h100")
    groups = load_groups("h100", split_tasks(task_index("h100")).test[:: options.every])
    model_folder = options.out / "model"
    named = strategies(model_folder)
    curves = pd.DataFrame(index=range(1, TRIALS + 1))
    with progress_bars() as progress:
        if not model_folder.exists():
            model = Transformer()
            train(model, "h100", progress=progress)
            model.save(model_folder)
        for name, strategy in named.items():
            draws_at_random = strategy is None or strategy.search in ("random", "evolution")
            seeds = range(options.seeds if draws_at_random else 1)
            curves[name] = np.mean([score_curve(strategy, groups, runner, seed) for seed in seeds], axis=0)
            progress("Strategies", len(curves.columns), len(named))
    budgets = [
        {
            "strategy": name,
            "trials a task": trials,
            "spread evenly": curves[name][trials],
            "shared by gain": shared_budget_score(named[name], groups, runner, trials),
        }
        for name in SHARED_STRATEGIES
        for trials in SHARED_TRIALS
    ]
    table = pd.DataFrame({f"{trials} trials": curves.loc[trials] for trials in SHOWN_TRIALS})
    show_table(table.reset_index(names="strategy"), f"Replayed on {len(groups)} unseen tasks, {options.seeds} seeds")
    show_table(pd.DataFrame(budgets))
    plot(curves, options.out / "search.png")


if __name__ == "__main__":
    main()
