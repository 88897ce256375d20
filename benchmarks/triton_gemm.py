"""Picks among the Triton configs of Inductor's GEMM, replayed from AutoHeuristic's logs of an A100 and an H100."""

import argparse
import os
import re
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from costmodel.backends.cuda.triton_gemm import FAMILY, TritonGemm
from costmodel.cli.display import progress_bars, show_table
from costmodel.data.groups import Group, load_groups
from costmodel.data.logs.importer import import_logs
from costmodel.data.splits import fold_of
from costmodel.kernels.plan import ceil_div
from costmodel.models.features import planned
from costmodel.models.interface import CostModel, Run
from costmodel.models.leaderboard import cached_fit
from costmodel.models.metrics import Scored
from costmodel.models.registry import model_class
from costmodel.search.gemm_prior import GemmPrior
from costmodel.search.shapes import Problem, ShapeSearch

GEMM_LOG = re.compile(r".*_mm\.txt(\.xz)?")
FOLDS = 4
TEST_FOLD = 0
VALIDATION_FOLD = 1
TOP_KS = (1, 3)
ALL_ROWS = 10**8

Scores = Iterator[tuple[str, Group, list[float]]]  # a picker's name, a task, and its score for each of TOP_KS


def gemm_of(group: Group) -> TritonGemm:
    return TritonGemm.of_sizes(dict(group.task.sizes))


def fold(group: Group) -> int:
    gemm = gemm_of(group)
    return fold_of(f"{gemm.m}x{gemm.n}x{gemm.k}", FOLDS)


def triton_groups(dataset: Path) -> list[Group]:
    """Each task's Triton configs, without the library's call."""
    groups = load_groups(dataset, max_rows=ALL_ROWS)
    kept = (group.only(np.flatnonzero([each.family == FAMILY for each in group.schedules])) for group in groups)
    return [group for group in kept if group.schedules]


def prior_of(group: Group, model: str | None = None) -> GemmPrior:
    gemm = gemm_of(group)
    return GemmPrior(device=group.device, item_bytes=gemm.item_bytes, tensor_cores=gemm.tensor_cores, model=model)


def predictions_us(model: CostModel, group: Group) -> np.ndarray:
    return model.predict(group.task, group.device, group.schedules)


def ranked_by(name: str, costs: Callable[[Group], np.ndarray], test: list[Group]) -> Scores:
    for group in test:
        scored = Scored(group, costs(group))
        yield name, group, [group.latency_us.min() / scored.picked_us(k) for k in TOP_KS]


def baselines(training: list[Group], test: list[Group]) -> Scores:
    for group in test:
        # `random_us` gives the expected least of k values, which for negated speeds is the expected best speed.
        negated_speeds = replace(group, latency_us=-group.latency_us.min() / group.latency_us)
        yield "A random pick", group, [-Scored(negated_speeds, group.latency_us).random_us(k) for k in TOP_KS]
    speed_sums = defaultdict(float)
    for group in training:
        for config, speed in zip(group.schedules, group.latency_us.min() / group.latency_us, strict=True):
            speed_sums[group.device.name, config] += speed

    def costs(group: Group) -> np.ndarray:
        return -np.array([speed_sums[group.device.name, config] for config in group.schedules])

    yield from ranked_by("The best configs of the training shapes", costs, test)


def priors(test: list[Group]) -> Scores:
    def costs(model: str | None, group: Group) -> np.ndarray:
        return prior_of(group, model)(dict(group.task.sizes), group.schedules)

    yield from ranked_by("The prior, with the analytic model", partial(costs, "analytic"), test)
    yield from ranked_by("The prior", partial(costs, None), test)


def pruner(test: list[Group], shapes: int) -> Scores:
    """The search of `prune(keep=3)`, on a stream of shapes. As there, each dtype is another kernel."""
    shuffled = [test[position] for position in np.random.default_rng(0).permutation(len(test))]
    for name, has_prior in (("The pruner on a stream, without the prior", False), ("The same, with it", True)):
        run = uuid.uuid4().hex
        for device in sorted({group.device.name for group in test}):
            for group in [group for group in shuffled if group.device.name == device][:shapes]:
                gemm = gemm_of(group)
                times_us = dict(zip(group.schedules, map(float, group.latency_us), strict=True))
                blocks = {each: ceil_div(gemm.m, each["bm"]) * ceil_div(gemm.n, each["bn"]) for each in times_us}
                problem = Problem({"M": gemm.m, "N": gemm.n, "K": gemm.k}, blocks, group.device.units)
                kernel = [run, device, group.task.dtype, gemm.tensor_cores]
                search = ShapeSearch(kernel, prior_of(group) if has_prior else None)
                tried = search.search(problem, max(TOP_KS), times_us.get, np.random.default_rng(0))
                yield name, group, [group.latency_us.min() / min(map(times_us.get, tried[:k])) for k in TOP_KS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, help="the folder of a100_mm.txt and the others")
    parser.add_argument("--dataset", type=Path, default=Path("runs/autoheuristic"), help="made if it is missing")
    parser.add_argument("--store", type=Path, default=Path("runs/triton-models"), help="models here are reused")
    parser.add_argument(
        "--models", nargs="*", default=["trees", "mlp", "transformer", "blend"], help="to train on the training shapes"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--stream", type=int, default=60, help="the shapes of each GPU that the pruner meets")
    parser.add_argument("--validate", action="store_true", help="score a third of the training shapes, not the test")
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as cache, progress_bars() as progress:
        os.environ["COSTMODEL_CACHE"] = cache
        if not options.dataset.exists():
            for log in sorted(path for path in options.logs.iterdir() if GEMM_LOG.fullmatch(path.name)):
                import_logs(log, options.dataset, progress=progress)
        groups = triton_groups(options.dataset)
        scored_fold = VALIDATION_FOLD if options.validate else TEST_FOLD
        training = [group for group in groups if fold(group) not in (TEST_FOLD, scored_fold)]
        training = planned(training)
        test = [group for group in groups if fold(group) == scored_fold]

        def add(scores: Scores, seed: int = 0) -> None:
            for done, (name, group, values) in enumerate(scores, 1):
                rows.extend(
                    (name, f"{group.device.name} top-{k}", seed, each) for k, each in zip(TOP_KS, values, strict=True)
                )
                progress("Tasks scored", done, 0)

        add(baselines(training, test))
        add(priors(test))
        add(pruner(test, options.stream))
        for kind in options.models:
            for seed in range(options.seeds):
                model = cached_fit(model_class(kind)(), training, Run(seed, progress), options.store)
                add(ranked_by(f"{kind}, trained on both GPUs", partial(predictions_us, model), test), seed)
    table = pd.DataFrame(rows, columns=["picker", "score", "seed", "value"])
    by_seed = table.pivot_table("value", ["picker", "seed"], "score", sort=False).groupby("picker", sort=False)
    means = by_seed.mean().assign(**{"largest deviation": by_seed.std().max(axis=1)})
    show_table(means.reset_index(), f"Replayed: {len(test):,} tasks; best time over the best of k picks")


if __name__ == "__main__":
    main()
