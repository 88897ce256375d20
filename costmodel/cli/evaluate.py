"""`costmodel evaluate`: scores models on a dataset, and writes the metrics, the predictions, plots and a report."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from collectors.errors import UserError
from collectors.files import write_text
from costmodel.cli.display import progress_bars, show_table
from costmodel.cli.evaluation_plots import plot_predictions, plot_top_k, plot_within_tasks
from costmodel.cli.options import Options
from costmodel.cli.report import comparison_rows, write_report
from costmodel.data.program_files import write_programs
from costmodel.models.analytic import Analytic
from costmodel.models.comparison import Comparison, compare, seeds_in
from costmodel.models.registry import ModelLike

METRICS_FILE = "metrics.json"
REPORT_FILE = "report.html"
PREDICTIONS_FILE = "predictions.parquet"
PLOTS = {
    "predictions.png": ("Predicted against measured times", plot_predictions),
    "top_k.png": ("Top-k scores", plot_top_k),
    "within_tasks.png": ("Measured times in the model's order", plot_within_tasks),
}
WRITTEN_FILES = (REPORT_FILE, METRICS_FILE, PREDICTIONS_FILE, *PLOTS)
FIRST_RELEASE_FILES = (REPORT_FILE, METRICS_FILE, "predictions.png", "top_k.png")  # its metrics list no files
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
    _require_no_users_files(out)
    with progress_bars() as progress:
        comparison = compare(
            _named_models(options),
            options.dataset(),
            test=options.test(),
            cache=options.cache_filter(),
            max_rows=options.whole("max_rows", 1),
            progress=progress,
        )
    _write_files(comparison, out)
    first = comparison.first
    show_table(_device_table(first.metrics["by_device"]), f"{comparison.first_name} on {first.title}")
    if comparison.has_rivals:
        show_table(pd.DataFrame(comparison_rows(comparison)), "On the same tasks")
    print(f"Wrote {', '.join(WRITTEN_FILES)} in {out}")


def _named_models(options: Options) -> dict[str, list[ModelLike]]:
    """Each model with its seeds. The analytic baseline is always among them."""
    models: dict[str, list[ModelLike]] = {}
    for name in map(str, options.items("model")):
        model = options.located_model(name)
        several = seeds_in(model) if isinstance(model, Path) else {}
        if several:
            models |= {f"{name}: {label}": list(folders) for label, folders in several.items()}
        else:
            models[name] = [model]
    if not models:
        raise UserError("model is an empty list; name at least one")
    models.setdefault(Analytic.kind, [Analytic()])
    return models


def _write_files(comparison: Comparison, out: Path) -> None:
    metrics = comparison.first.metrics | {"comparison": comparison.rows, "files": WRITTEN_FILES}
    write_text(out / METRICS_FILE, json.dumps(metrics, indent=1) + "\n")
    write_programs(comparison.predictions(), out / PREDICTIONS_FILE)
    for name, (_, plot) in PLOTS.items():
        plot(comparison, out / name)
    write_report(comparison, {description: out / name for name, (description, _) in PLOTS.items()}, out / REPORT_FILE)


def _require_no_users_files(out: Path) -> None:
    """These names are common, so a file that has one is replaced only if an earlier evaluation wrote it."""
    ours = []
    with suppress(OSError, ValueError, TypeError, AttributeError, RecursionError):
        earlier = json.loads((out / METRICS_FILE).read_bytes())
        if {"by_device", "by_task"} <= earlier.keys():
            ours = list(earlier.get("files", FIRST_RELEASE_FILES))
    for name in WRITTEN_FILES:
        if name not in ours and (out / name).exists():
            raise UserError(f"{out / name} is of no evaluation, and could be lost; set out= to another folder")


def _device_table(by_device: dict[str, dict[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame.from_dict(by_device, orient="index")[list(SHOWN_METRICS)]
    return table.rename(columns=SHOWN_METRICS).rename_axis("device").reset_index()
