"""Every way to a new device, by replay: quality against the number of measurements, and Moses's own measures."""

import argparse
import itertools
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from collectors.files import locked
from costmodel.cli.display import progress_bars, show_table
from costmodel.data.groups import Group, load_groups, task_index
from costmodel.data.identity import task_identity
from costmodel.data.logs.importer import import_logs
from costmodel.data.replay import ReplayRunner
from costmodel.data.splits import fold_of, split_tasks
from costmodel.models.interface import CostModel, Run
from costmodel.models.leaderboard import cached_fit, cached_score
from costmodel.models.metrics import Scored, summarise, top_k
from costmodel.models.registry import model_class
from costmodel.models.transfer import Transfer
from costmodel.sampling import first_to_measure
from costmodel.search.budget import Budget
from costmodel.search.config import SearchConfig
from costmodel.search.tuner import Tuner

SEEDS = 5
TRIALS = 32
MODEL_SETTINGS = {"trees": {}, "mlp": {"epochs": 6}, "transformer": {"epochs": 6}, "gnn": {"epochs": 6}}
# In a method that is "led", the source's model chooses what is measured on the target.
METHODS = {
    "scratch": Transfer(method="scratch"),
    "finetune": Transfer(method="finetune"),
    "moses": Transfer(method="moses"),
    "moses, adversarial": Transfer(method="moses", adversarial=0.1),
    "joint": Transfer(method="joint"),
    "auto": Transfer(method="joint"),
    "finetune, led": Transfer(method="finetune"),
    "moses, led": Transfer(method="moses"),
    "joint, led": Transfer(method="joint"),
    **{f"moses, ratio {ratio}": Transfer(method="moses", ratio=ratio) for ratio in (0.1, 0.3, 0.7)},
    "frozen": Transfer(method="frozen"),
}
MAIN_METHODS = ("finetune", "moses", "joint")
PLOTTED_METHODS = ("scratch", *MAIN_METHODS, "finetune, led")
# Shares of the target's records.
USUAL_SHARE = 0.01
OTHER_SHARES = (0.0025, 0.04)

HOPPER_SOURCE = "h200"
HOPPER_TARGET = "h200-32sm"
ROLLER_SOURCE = "k80"
ROLLER_TARGETS = ("v100", "mi50")
ROLLER_FOLDS = 4
MIN_TEST_PROGRAMS = 200  # of a task that is scored
CONVOLUTION_TRIALS = (TRIALS, 96)
CONVOLUTION_GPUS = ("A100", "A4000", "MI250X", "W6600", "W7800")

Case = tuple[Any, ...]  # the name of one of `Study`'s experiments, and its arguments, of which the last is the seed
Scores = dict[str, Any]


@dataclass(frozen=True, eq=False, kw_only=True)
class Fold:
    source: list[Group]
    target: list[Group]  # its training tasks
    test: list[Group]
    records: int  # of the target, over all tasks


class Study:
    """The experiments, and the data and models that they share. Several processes may use one `out` at once."""

    def __init__(self, public: Path | None, out: Path) -> None:
        self._public = public
        self._out = out
        self._groups = cache(self._load_groups)
        self._folds = cache(self._make_folds)
        self._runner = cache(lambda device: ReplayRunner(device.lower(), self._dataset(device)))

    def offline(self, target: str, kind: str, method: str, share: float, seed: int) -> Scores:
        """Scores a model on the target's unseen tasks, after it has been given a share of the target's records."""
        scored = []
        for fold in self._folds(target):
            if share == 1:
                model = self._trained(kind, fold.target)
            else:
                model = self._trained(kind, fold.source)
                leader = model if method.endswith("led") else None
                measured = measured_share(fold, share, leader, np.random.default_rng(seed))
                apply = METHODS[method].apply_unless_it_harms if method == "auto" else METHODS[method].apply
                model = apply(model, measured, fold.source, Run(seed))
            scored += [Scored.of(model, group) for group in fold.test]
        return summarise(scored)

    def online(self, kind: str, search: str, seed: int) -> Scores:
        """A search takes the records' compile and launch times, plus its ranking and learning on this host."""
        (fold,) = self._folds(HOPPER_TARGET)
        runner = self._runner(HOPPER_TARGET)
        tuner = Tuner(Budget(TRIALS), SearchConfig(model=self._trained(kind, fold.source), search=search, seed=seed))
        for group in fold.test:
            runner.candidates(group.task)  # reading the records is no part of a search
        start_s = time.process_time() + runner.clock_s()
        results = {group.task: tuner.tune(group.task, runner) for group in fold.test}
        seconds = time.process_time() + runner.clock_s() - start_s
        scored = [Scored(group, group.latency_us) for group in fold.test]
        return {
            "quality": top_k(scored, lambda item: results[item.group.task].latency_us, weighted=False),
            "trials": np.mean([len(result.history) for result in results.values()]),
            "seconds": seconds / len(results),
        }

    def convolution(self, search: str, trials: int, seed: int) -> Scores:
        """Tunes one kernel on each GPU in turn. A search that has a model has one of the other GPUs."""
        scores = {}
        for gpu in CONVOLUTION_GPUS:
            if search == "no other data":
                config = SearchConfig(seed=seed)
            elif search == "random":
                config = SearchConfig(search=search, seed=seed)
            else:
                others = [self._groups(other)[0] for other in CONVOLUTION_GPUS if other != gpu]
                config = SearchConfig(model=self._trained("trees", others, seed), search=search, seed=seed)
            (group,) = self._groups(gpu)
            result = Tuner(Budget(trials), config).tune(group.task, self._runner(gpu))
            scores[gpu] = group.latency_us.min() / result.latency_us
        return {"mean": np.mean(list(scores.values())), **scores}

    def _dataset(self, device: str) -> Path | str:
        """A shipped dataset's name, or the folder that a device's public logs have been imported to."""
        if device in (HOPPER_SOURCE, HOPPER_TARGET):
            return device
        if device in CONVOLUTION_GPUS:
            logs = f"benchmark_hub/convolution/{device}.json.xz"
        else:
            logs = f"roller/ansor_{device}.tar.xz"
        folder = self._out / "data" / device
        with locked(self._out / ".locks" / device):
            if not folder.exists():
                import_logs(self._public / logs, folder, device=device)
        return folder

    def _load_groups(self, device: str) -> list[Group]:
        return load_groups(self._dataset(device))

    def _make_folds(self, target: str) -> list[Fold]:
        if target == HOPPER_TARGET:
            return [
                make_fold(self._groups(HOPPER_SOURCE), self._groups(target), split_tasks(task_index("hopper")).test)
            ]
        v100_names, mi50_names = ([group.task.name for group in self._groups(device)] for device in ROLLER_TARGETS)
        # A task is in the same fold on both targets, however each spells it.
        v100_spelling = {task_identity(name): name for name in v100_names}
        spelling = {name: v100_spelling.get(task_identity(name), name) for name in mi50_names}
        spelling |= {name: name for name in v100_names}
        folds = []
        for number in range(ROLLER_FOLDS):
            test_names = [name for name in spelling if fold_of(spelling[name], ROLLER_FOLDS) == number]
            folds.append(make_fold(self._groups(ROLLER_SOURCE), self._groups(target), test_names))
        return folds

    def _trained(self, kind: str, groups: list[Group], seed: int = 0) -> CostModel:
        return cached_fit(model_class(kind)(**MODEL_SETTINGS[kind]), groups, Run(seed), self._out / "models")


def make_fold(source: list[Group], target: list[Group], test_names: Collection[str]) -> Fold:
    """A test task is left out of the source too, under every spelling."""
    barred = set(map(task_identity, test_names))
    return Fold(
        source=[group for group in source if task_identity(group.task.name) not in barred],
        target=[group for group in target if task_identity(group.task.name) not in barred],
        test=[group for group in target if group.task.name in test_names and len(group.schedules) >= MIN_TEST_PROGRAMS],
        records=sum(len(group.schedules) for group in target),
    )


def measured_share(fold: Fold, share: float, leader: CostModel | None, random: np.random.Generator) -> list[Group]:
    """That share of all the target's records, taken from its training tasks: at random, or as a model leads."""
    rate = share * fold.records / sum(len(group.schedules) for group in fold.target)
    measured = []
    for group in fold.target:
        count = int(rate * len(group.schedules) + random.random())  # rounded at random, so that the mean is right
        if count == 0:
            continue
        order = random.permutation(len(group.schedules))
        if leader is not None:
            order = first_to_measure(leader.predict(group.task, group.device, group.schedules), random)
        measured.append(group.only(order[:count]))
    return measured


def hopper_cases(seed: int) -> Iterator[Case]:
    learning_methods = [method for method in METHODS if method != "frozen"]
    for kind, methods in (("mlp", learning_methods), ("transformer", MAIN_METHODS), ("gnn", MAIN_METHODS)):
        yield "offline", HOPPER_TARGET, kind, "frozen", 0, 0
        for method in methods:
            yield "offline", HOPPER_TARGET, kind, method, USUAL_SHARE, seed
    for method, share in itertools.product(PLOTTED_METHODS, OTHER_SHARES):
        yield "offline", HOPPER_TARGET, "mlp", method, share, seed
    for search in ("finetune", "moses", "guided", "ranked"):
        yield "online", "mlp", search, seed


def convolution_cases(seed: int) -> Iterator[Case]:
    for search, trials in itertools.product(("random", "no other data", "ranked", "guided"), CONVOLUTION_TRIALS):
        yield "convolution", search, trials, seed


def roller_cases(seed: int) -> Iterator[Case]:
    for target in ROLLER_TARGETS:
        yield "offline", target, "mlp", "frozen", 0, 0
        yield "offline", target, "mlp", "scratch", 1, 0
        for method in (*PLOTTED_METHODS, "auto"):
            yield "offline", target, "mlp", method, USUAL_SHARE, seed


def seeded(cases: Callable[[int], Iterator[Case]], seeds: int) -> list[Case]:
    return list(dict.fromkeys(case for seed in range(seeds) for case in cases(seed)))


def run_all(study: Study, cases: list[Case], folder: Path) -> dict[Case, Scores]:
    """The first round passes over the cases that other processes are running, and the second waits for them."""
    scores = {}
    with progress_bars() as progress:
        for wait, case in itertools.product((False, True), cases):
            experiment, *arguments = case
            if score := cached_score(folder, case, partial(getattr(study, experiment), *arguments), wait=wait):
                scores[case] = score
                progress("Runs", len(scores), len(cases))
    return scores


def table_of(scores: dict[Case, Scores], experiment: str, columns: list[str]) -> pd.DataFrame:
    """A row for each case of an experiment. `columns` names its arguments before the seed."""
    rows = []
    for (name, *arguments, _seed), score in scores.items():
        if name == experiment:
            rows.append(dict(zip(columns, arguments, strict=True)) | score)
    return pd.DataFrame(rows)


def report(scores: dict[Case, Scores], out: Path) -> None:
    keys = ["target", "model", "method", "share"]
    runs = table_of(scores, "offline", keys).groupby(keys)
    offline = runs[["unweighted_top_1", "unweighted_top_5", "latency_error"]].mean()
    offline["spread"] = runs["unweighted_top_1"].std()
    offline["seeds"] = runs.size()
    offline = offline.reset_index()
    show_table(offline, "Unseen tasks, by the share of the target's records that was used")

    online = table_of(scores, "online", ["model", "search"]).groupby("search")[["quality", "trials", "seconds"]].mean()
    online["latency gain"] = online["quality"] / online["quality"]["finetune"]
    online["search gain"] = online["seconds"]["finetune"] / online["seconds"]
    online["CMAT %"] = 100 * (online["latency gain"] * online["search gain"] - 1)
    show_table(online.reset_index(), f"Inside tune, H200 to 32 SMs, with a budget of {TRIALS} trials")

    convolution = table_of(scores, "convolution", ["search", "trials"])
    if not convolution.empty:
        show_table(convolution.groupby(["trials", "search"]).mean().reset_index(), "Convolution, from four GPUs")
    plot(offline, out / "transfer.png")


def plot(offline: pd.DataFrame, path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.6), dpi=110, layout="constrained")
    axes = figure.add_subplot(title="H200 to 32 SMs, MLP", xlabel="measurements on the target", ylabel="top-1")
    axes.set_xscale("log")
    curves = offline[(offline["target"] == HOPPER_TARGET) & (offline["model"] == "mlp")].set_index("method")
    records = task_index(HOPPER_TARGET)["rows"].sum()
    for method in PLOTTED_METHODS:
        axes.plot(records * curves["share"][method], curves["unweighted_top_1"][method], marker="o", label=method)
    axes.axhline(curves["unweighted_top_1"]["frozen"], color="black", linestyle=":", label="frozen")
    axes.legend(fontsize=8)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--public", type=Path, help="a folder with Roller's logs in roller/, and benchmark_hub/")
    parser.add_argument("--out", type=Path, default=Path("runs/transfer"), help="finished runs here are reused")
    parser.add_argument("--roller-seeds", type=int, default=SEEDS)
    options = parser.parse_args()
    cases = seeded(hopper_cases, SEEDS)
    if options.public:
        cases += seeded(convolution_cases, SEEDS) + seeded(roller_cases, options.roller_seeds)
    warnings.simplefilter("ignore")
    report(run_all(Study(options.public, options.out), cases, options.out / "scores"), options.out)


if __name__ == "__main__":
    main()
