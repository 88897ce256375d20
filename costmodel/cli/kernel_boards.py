"""The leaderboard's tables of library kernels."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from collectors.errors import DatasetError
from collectors.progress import Progress
from costmodel.cli.model_settings import new_model
from costmodel.cli.options import whole
from costmodel.data.reading import Dataset
from costmodel.models.interface import Run
from costmodel.models.leaderboard import cached_score
from costmodel.models.library.boards import (
    ATTENTION,
    GEMM,
    MEASUREMENTS,
    TEST_DTYPE,
    TEST_LIBRARY,
    Adaptation,
    KernelBoards,
    Score,
    roofline_scores,
)
from costmodel.models.library.records import load_kernel_groups
from costmodel.models.transfer import Transfer

CREDIT = "aiconfigurator's tables (NVIDIA, Apache-2.0)"

Config = dict[str, Any]  # a part of conf/leaderboard/config.yaml


def kernel_tables(
    dataset: Dataset, config: Config, models: dict[str, Config], cache: Path, progress: Progress
) -> dict[str, pd.DataFrame]:
    """Each board's title and table. A model's settings are those of the board's `general` or `specific`, if any."""
    run = Run(whole("seed", config["seed"], 0), progress)
    max_kernels = whole("max_kernels", config["max_kernels"], 1)
    adaptations = {method: _adaptation(**keywords) for method, keywords in config["adaptations"].items()}
    boards = KernelBoards(load_kernel_groups(dataset, progress=progress), max_kernels, run)
    if not boards.tested(GEMM):
        raise DatasetError(f"the kernel boards need aiconfigurator's {TEST_DTYPE} GEMM tables of {TEST_LIBRARY}")
    labels = hashlib.sha256(b"".join(group.latency_us.tobytes() for group in boards.groups)).hexdigest()

    def scored(name: str, key: list[Any], score: Callable[[], list[Score]]) -> pd.DataFrame:
        metrics = cached_score(cache, [labels, run.seed, *key], lambda: {"scores": score()}, wait=True)
        assert metrics is not None
        return pd.DataFrame(metrics["scores"]).assign(Model=name)

    left_out = [scored("roofline", ["left out"], lambda: roofline_scores(boards.tested(GEMM)))]
    for name, settings in models.items():
        general = settings | config["general"].get(name, {})
        is_adapted = name == config["adapted"]
        score = partial(boards.score_left_out, partial(new_model, general), adaptations if is_adapted else {})
        left_out.append(scored(name, ["left out", general, is_adapted and config["adaptations"]], score))
    by_gpu = pd.concat(left_out)
    adapted = by_gpu[by_gpu["method"] != ""]
    frames = {
        "GEMM, with the GPU's whole generation left out": by_gpu[by_gpu["method"] == ""],
        f"GEMM, after the {config['adapted']} is given {MEASUREMENTS} timings there": adapted.assign(
            Model=adapted["method"]
        ),
    }

    for operator, families in {"GEMM": GEMM, "attention": ATTENTION}.items():
        if test := boards.unseen_shapes(families):
            shapes = [scored("roofline", [families], partial(roofline_scores, test))]
            training = boards.seen_shapes(families)
            for name, settings in models.items():
                specific = settings | config["specific"].get(name, {})
                score = partial(boards.score_known, partial(new_model, specific), training, test)
                shapes.append(scored(name, [families, specific, max_kernels], score))
            frames[f"{operator}, on a known GPU and unseen shapes"] = pd.concat(shapes)
    return {f"{TEST_DTYPE} {title}: {CREDIT}, one seed": _table(rows) for title, rows in frames.items() if len(rows)}


def error_cells(model: str, mean: float, by_gpu: pd.Series) -> dict[str, str]:
    return {"Model": model, "Mean error": f"{mean:.1%}", **by_gpu.map("{:.1%}".format)}


def coverage_cell(mean: float, by_gpu: pd.Series) -> dict[str, str]:
    return {"In the 90% interval": f"{mean:.1%} ({by_gpu.min():.0%} to {by_gpu.max():.0%})"}


def _adaptation(chosen: bool = False, **settings: Any) -> Adaptation:
    return Adaptation(Transfer(**settings), chosen)


def _table(scores: pd.DataFrame) -> pd.DataFrame:
    """The mean relative error on each GPU, their mean, and the mean and range of the GPUs' coverage."""
    rows = []
    for name, own in scores.groupby("Model", sort=False):
        errors = _mean_by_gpu(own, "error")
        row = error_cells(str(name), errors.mean(), errors)
        if "coverage" in own and own["coverage"].notna().all():
            coverage = _mean_by_gpu(own, "coverage")
            row |= coverage_cell(coverage.mean(), coverage)
        rows.append(row)
    return pd.DataFrame(rows).fillna("")


def _mean_by_gpu(scores: pd.DataFrame, metric: str) -> pd.Series:
    """Every kernel of a GPU counts alike, whichever family it is of."""
    totals = scores.assign(weighted=scores[metric] * scores["kernels"]).groupby("gpu")[["weighted", "kernels"]].sum()
    return totals["weighted"] / totals["kernels"]
