"""`costmodel evaluate`: scores a model on a dataset, and writes the metrics, plots and a report."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from collectors.errors import UserError
from collectors.files import write_text
from costmodel.cli.display import progress_bars, show_table
from costmodel.cli.options import Options
from costmodel.cli.plots import plot_predictions, plot_top_k
from costmodel.cli.report import write_report
from costmodel.models.experiments import evaluate

WRITTEN_FILES = ("report.html", "metrics.json", "predictions.png", "top_k.png")
SHOWN_METRICS = {
    "tasks": "tasks",
    "programs": "programs",
    "top_1": "top-1",
    "top_5": "top-5",
    "top_16": "top-16",
    "random_top_1": "random top-1",
    "latency_error": "latency error",
    "rank_correlation": "rank correlation",
    "coverage": "coverage",
}


def run(options: Options) -> None:
    out = options.own_output()
    _require_no_users_report(out)
    with progress_bars() as progress:
        evaluation = evaluate(
            options.model(),
            options.dataset(),
            test=options.test(),
            cache=options.cache_filter(),
            max_rows=options.whole("max_rows", 1),
            progress=progress,
        )
    metrics = evaluation.metrics()
    write_text(out / "metrics.json", json.dumps(metrics, indent=1) + "\n")
    plot_predictions(evaluation, out / "predictions.png")
    plot_top_k(evaluation, out / "top_k.png")
    plots = {"Predicted against measured times": out / "predictions.png", "Top-k scores": out / "top_k.png"}
    write_report(evaluation, options.text("model"), plots, out / "report.html")
    show_table(_device_table(metrics["by_device"]), evaluation.title)
    print(f"Wrote report.html, metrics.json, predictions.png and top_k.png in {out}")


def _require_no_users_report(out: Path) -> None:
    """These names are common, so files that have them are replaced only if an earlier evaluation wrote them."""
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        if {"by_device", "by_task"} <= json.loads((out / "metrics.json").read_bytes()).keys():
            return
    for name in WRITTEN_FILES:
        if (out / name).exists():
            raise UserError(f"{out / name} is of no evaluation, and could be lost; set out= to another folder")


def _device_table(by_device: dict[str, dict[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame.from_dict(by_device, orient="index")[list(SHOWN_METRICS)]
    return table.rename(columns=SHOWN_METRICS).rename_axis("device").reset_index()
