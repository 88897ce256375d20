"""Every way to a new device, by replay: quality against the number of measurements, and Moses's own measures."""

import argparse
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from collectors.files import digest, locked
from costmodel.cli.display import progress_bars, show_table
from costmodel.data.groups import Group, load_groups, task_index
from costmodel.data.identity import task_identity
from costmodel.data.logs.importer import import_logs
from costmodel.data.replay import ReplayRunner
from costmodel.data.splits import fold_of, split_tasks
from costmodel.models.interface import Run, fit_model
from costmodel.models.leaderboard import cached_score
from costmodel.models.metrics import Scored, summarise, top_k
from costmodel.models.registry import load_model, model_class
from costmodel.models.transfer import Transfer
from costmodel.sampling import first_to_measure
from costmodel.search.budget import Budget
from costmodel.search.config import SearchConfig
from costmodel.search.tuner import Tuner

SEEDS, TRIALS = range(5), 32
SETTINGS = {"trees": {}, "mlp": {"epochs": 6}, "transformer": {"epochs": 6}, "gnn": {"epochs": 6}}
METHODS = {
    "scratch": Transfer(method="scratch"),
    "finetune": Transfer(method="finetune"),
    "moses": Transfer(method="moses"),
    "moses, adversarial": Transfer(method="moses", adversarial=0.1),
    "joint": Transfer(method="joint"),
    "finetune, led": Transfer(method="finetune"),
    "moses, led": Transfer(method="moses"),
    "joint, led": Transfer(method="joint"),
    **{f"moses, ratio {ratio}": Transfer(method="moses", ratio=ratio) for ratio in (0.1, 0.3, 0.7)},
    "frozen": Transfer(method="frozen"),
}
CURVES = ("scratch", "finetune", "moses", "joint", "finetune, led")
CONVOLUTION_GPUS = ("A100", "A4000", "MI250X", "W6600", "W7800")


@dataclass(frozen=True, eq=False)
class Fold:
    source: list[Group]
    target: list[Group]  # its training tasks
    test: list[Group]
    records: int  # of the target, over all tasks


class Study:
    def __init__(self, public: Path | None, out: Path) -> None:
        self.public, self.out = public, out
        self.groups, self.folds = cache(self.groups), cache(self.folds)

    def groups(self, name: str) -> list[Group]:
        if name.startswith("h"):
            return load_groups(name)
        logs = (
            f"benchmark_hub/convolution/{name}.json.xz" if name in CONVOLUTION_GPUS else f"roller/ansor_{name}.tar.xz"
        )
        with locked(self.out / f".locks/{name}"):
            if not (folder := self.out / "data" / name).exists():
                import_logs(self.public / logs, folder, device=name)
        return load_groups(folder)

    def folds(self, target: str) -> list[Fold]:
        """A test task is left out of the source too, under every spelling."""
        if target == "h200-32sm":
            source, tests = "h200", [set(split_tasks(task_index("hopper")).test)]
        else:
            v100 = [group.task.name for group in self.groups("v100")]
            twins = {task_identity(name): name for name in v100}
            names = v100 + [group.task.name for group in self.groups("mi50")]
            homes = {name: fold_of(name if name in v100 else twins.get(task_identity(name), name), 4) for name in names}
            source, tests = "k80", [{name for name in homes if homes[name] == fold} for fold in range(4)]
        groups, folds = self.groups(target), []
        for test in tests:
            barred = set(map(task_identity, test))
            train = (
                [g for g in some if task_identity(g.task.name) not in barred] for some in (self.groups(source), groups)
            )
            scored = [group for group in groups if group.task.name in test and len(group.schedules) >= 200]
            folds.append(Fold(*train, scored, sum(len(group.schedules) for group in groups)))
        return folds

    def trained(self, kind: str, groups: list[Group], seed: int = 0):
        key = digest([kind, SETTINGS[kind], seed, [(group.task.name, group.device.name) for group in groups]])
        with locked(self.out / f".locks/{key}"):
            if not (folder := self.out / "models" / key).exists():
                fit_model(model_class(kind)(**SETTINGS[kind]), groups, Run(seed)).save(folder)
        return load_model(folder)

    def offline(self, target: str, kind: str, method: str, share: float, seed: int) -> dict:
        scored = []
        for fold in self.folds(target):
            if share == 1:
                model = self.trained(kind, fold.target)
            else:
                model, random = self.trained(kind, fold.source), np.random.default_rng(seed)
                rate = share * fold.records / sum(len(group.schedules) for group in fold.target)
                few = []
                for group in fold.target:
                    if count := int(rate * len(group.schedules) + random.random()):
                        order = random.permutation(len(group.schedules))
                        if method.endswith("led"):
                            order = first_to_measure(model.predict(group.task, group.device, group.schedules), random)
                        few.append(group.only(order[:count]))
                model = METHODS[method].apply(model, few, fold.source, Run(seed))
            scored += [Scored.of(model, group) for group in fold.test]
        return summarise(scored)

    def online(self, kind: str, search: str, seed: int) -> dict:
        """A search takes the records' compile and launch times, plus its ranking and learning on this host."""
        (fold,), runner = self.folds("h200-32sm"), self.runner("h200-32sm")
        tuner = Tuner(Budget(TRIALS), SearchConfig(model=self.trained(kind, fold.source), search=search, seed=seed))
        for group in fold.test:
            runner.candidates(group.task)
        replayed_s, start_s = runner.clock_s(), time.process_time()
        results = {group.task: tuner.tune(group.task, runner) for group in fold.test}
        seconds = time.process_time() - start_s + runner.clock_s() - replayed_s
        return {
            "quality": top_k([Scored(g, g.latency_us) for g in fold.test], lambda s: results[s.group.task].latency_us),
            "trials": np.mean([len(result.history) for result in results.values()]),
            "seconds": seconds / len(results),
        }

    def convolution(self, search: str, seed: int) -> dict:
        scores = {}
        for gpu in CONVOLUTION_GPUS:
            (group,), others = self.groups(gpu), [self.groups(name)[0] for name in CONVOLUTION_GPUS if name != gpu]
            method = SearchConfig(seed=seed) if search == "no other data" else SearchConfig(search=search, seed=seed)
            method = (
                replace(method, model=self.trained("trees", others, seed)) if search in ("ranked", "guided") else method
            )
            scores[gpu] = (
                group.latency_us.min() / Tuner(Budget(TRIALS), method).tune(group.task, self.runner(gpu)).latency_us
            )
        return {"mean": np.mean(list(scores.values())), **scores}

    @cache  # noqa: B019
    def runner(self, name: str) -> ReplayRunner:
        return ReplayRunner(name.lower(), name if name.startswith("h") else self.out / "data" / name)


def cases(public: bool, roller_seeds: int) -> Iterator[tuple]:
    for seed in SEEDS:
        for kind in ("mlp", "transformer", "gnn"):
            yield "offline", "h200-32sm", kind, "frozen", 0, 0
            methods = list(METHODS)[:-1] if kind == "mlp" else ("finetune", "moses", "joint")
            yield from (("offline", "h200-32sm", kind, method, 0.01, seed) for method in methods)
        yield from (("offline", "h200-32sm", "mlp", m, share, seed) for m in CURVES for share in (0.0025, 0.04))
        yield from (("online", "mlp", search, seed) for search in ("finetune", "moses", "guided", "ranked"))
        if public:
            yield from (("convolution", search, seed) for search in ("random", "no other data", "ranked", "guided"))
    for seed in range(roller_seeds if public else 0):
        for target in ("v100", "mi50"):
            yield from (("offline", target, "mlp", m, share, 0) for m, share in (("frozen", 0), ("scratch", 1)))
            yield from (("offline", target, "mlp", method, 0.01, seed) for method in CURVES)


def report(scores: dict[tuple, dict], out: Path) -> None:
    def table(part: str, names: list[str]) -> pd.DataFrame:
        rows = [dict(zip(names, case[1:-1], strict=True)) | score for case, score in scores.items() if case[0] == part]
        return pd.DataFrame(rows, columns=None if rows else names)

    keys = ["target", "model", "method", "share"]
    runs = table("offline", keys).groupby(keys)
    offline = (
        runs[["top_1", "top_5", "latency_error"]]
        .mean()
        .assign(spread=runs["top_1"].std(), seeds=runs.size())
        .reset_index()
    )
    show_table(offline, "Unseen tasks, by the share of the target's records that was used")
    online = table("online", ["model", "search"]).groupby("search")[["quality", "trials", "seconds"]].mean()
    online["latency gain"] = online["quality"] / online["quality"]["finetune"]
    online["search gain"] = online["seconds"]["finetune"] / online["seconds"]
    online["CMAT %"] = 100 * (online["latency gain"] * online["search gain"] - 1)
    show_table(online.reset_index(), f"Inside tune, H200 to 32 SMs, with a budget of {TRIALS} trials")
    if len(convolution := table("convolution", ["search"])):
        show_table(convolution.groupby("search").mean().reset_index(), f"Convolution, {TRIALS} trials, from four GPUs")
    figure = Figure(figsize=(7.5, 4.6), dpi=110, layout="constrained")
    axes = figure.add_subplot(
        xlabel="measurements on the target", ylabel="top-1", title="H200 to 32 SMs, MLP", xscale="log"
    )
    curves = offline.query("target == 'h200-32sm' and model == 'mlp'").set_index("method")
    records = task_index("h200-32sm")["rows"].sum()
    for method in CURVES:
        axes.plot(records * curves["share"][method], curves["top_1"][method], marker="o", label=method)
    axes.axhline(curves["top_1"]["frozen"], color="black", linestyle=":", label="frozen")
    axes.legend(fontsize=8)
    figure.savefig(out / "transfer.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--public", type=Path, help="a folder with Roller's logs in roller/, and benchmark_hub/")
    parser.add_argument("--out", type=Path, default=Path("runs/transfer"), help="finished runs here are reused")
    parser.add_argument("--roller-seeds", type=int, default=len(SEEDS))
    options, scores = parser.parse_args(), {}
    study, every = (
        Study(options.public, options.out),
        list(dict.fromkeys(cases(bool(options.public), options.roller_seeds))),
    )
    warnings.simplefilter("ignore")
    with progress_bars() as progress:
        for wait in (False, True):
            for case in every:
                run = partial(getattr(study, case[0]), *case[1:])
                if score := cached_score(options.out / "scores", case, run, wait=wait):
                    scores[case] = score
                    progress("Runs", len(scores), len(every))
    report(scores, options.out)


if __name__ == "__main__":
    main()
