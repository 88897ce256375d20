"""The leaderboard's tables of library kernels."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from collectors.progress import Progress
from costmodel.cli.model_settings import new_model
from costmodel.cli.options import whole
from costmodel.data.reading import Dataset
from costmodel.models.interface import Run
from costmodel.models.leaderboard import cached_score
from costmodel.models.library.boards import GEMM, MEASUREMENTS, Adaptation, KernelBoards, Score, roofline_scores
from costmodel.models.library.records import load_kernel_groups
from costmodel.models.transfer import Transfer

CREDIT = "aiconfigurator's tables (NVIDIA, Apache-2.0)"
COVERAGE_HEADING = "In the 90% interval"

Config = dict[str, Any]  # a part of conf/leaderboard/config.yaml


def kernel_tables(
    dataset: Dataset, config: Config, models: dict[str, Config], cache: Path, progress: Progress
) -> dict[str, pd.DataFrame]:
    """Each board's title and table. A model's settings are those of the board's `general` or `specific`, if any."""
    run = Run(whole("seed", config["seed"], 0), progress)
    boards = KernelBoards(
        load_kernel_groups(dataset, progress=progress), whole("max_kernels", config["max_kernels"], 1)
    )
    labels = hashlib.sha256(b"".join(group.latency_us.tobytes() for group in boards.groups)).hexdigest()

    def scored(name: str, key: list[Any], score: Callable[[], list[Score]]) -> list[Score]:
        metrics = cached_score(cache, [labels, run.seed, *key], lambda: {"scores": score()}, wait=True)
        assert metrics is not None
        return [each | {"Model": name} for each in metrics["scores"]]

    left_out = scored("roofline", ["left out"], lambda: roofline_scores(boards.tested(GEMM)))
    for name, settings in models.items():
        general = settings | config["general"].get(name, {})
        methods = config["adaptations"] if name == config["adapted"] else {}
        adaptations = {method: _adaptation(**keywords) for method, keywords in methods.items()}
        score = partial(boards.score_left_out, partial(new_model, general), adaptations, run)
        left_out += scored(name, ["left out", general, methods], score)
    shapes = scored("roofline", ["shapes"], lambda: roofline_scores(boards.shape_split[1]))
    for name, settings in models.items():
        specific = settings | config["specific"].get(name, {})
        score = partial(boards.score_unseen_shapes, partial(new_model, specific), run)
        shapes += scored(name, ["shapes", specific, boards.max_kernels], score)

    by_gpu = pd.DataFrame(left_out)
    by_shape = pd.DataFrame(shapes)
    adapted = by_gpu[by_gpu["Model"] == config["adapted"]]
    adapted = adapted.assign(Model=adapted["method"].replace("", "frozen"))
    frames = {
        "bfloat16 GEMM, with the GPU's whole generation left out": by_gpu[by_gpu["method"] == ""],
        f"The same for the {config['adapted']}, after {MEASUREMENTS} measurements there": adapted,
        "bfloat16 GEMM, on a known GPU and unseen shapes": by_shape[by_shape["family"] == GEMM],
        "bfloat16 attention, on a known GPU and unseen shapes": by_shape[by_shape["family"] != GEMM],
    }
    return {f"{title}: {CREDIT}, one seed": _table(scores) for title, scores in frames.items() if len(scores)}


def _adaptation(chosen: bool = False, **settings: Any) -> Adaptation:
    return Adaptation(Transfer(**settings), chosen)


def _table(scores: pd.DataFrame) -> pd.DataFrame:
    """The mean relative error on each GPU, their mean, and the mean and range of the GPUs' coverage."""
    rows = []
    for name, own in scores.groupby("Model", sort=False):
        errors = own.groupby("gpu")["error"].mean()
        row = {"Model": str(name), "Mean error": f"{errors.mean():.1%}", **errors.map("{:.1%}".format)}
        if "coverage" in own and own["coverage"].notna().all():
            coverage = own.groupby("gpu")["coverage"].mean()
            row[COVERAGE_HEADING] = f"{coverage.mean():.1%} ({coverage.min():.0%} to {coverage.max():.0%})"
        rows.append(row)
    return pd.DataFrame(rows).fillna("")
