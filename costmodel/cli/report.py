"""An evaluation as one HTML file that needs nothing else."""

import base64
import html
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from collectors.files import write_text
from costmodel.models.comparison import CONFIDENCE, Comparison
from costmodel.models.metrics import Scored, top_k

MAX_LISTED = 10  # cautions, and misses of each kind
# Each metric's heading and format.
COLUMNS = {
    "programs": ("programs", "{:,}"),
    "top_1": ("top-1", "{:.3f}"),
    "top_5": ("top-5", "{:.3f}"),
    "top_16": ("top-16", "{:.3f}"),
    "unweighted_top_1": ("unweighted top-1", "{:.3f}"),
    "random_top_1": ("random top-1", "{:.3f}"),
    "rank_correlation": ("rank correlation", "{:.3f}"),
    "latency_error": ("latency error", "{:.1%}"),
    "coverage": ("in the 90% interval", "{:.1%}"),
}
COMPARED_METRICS = ("top_1", "top_5", "unweighted_top_1", "rank_correlation", "latency_error")
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2127; max-width: 78rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.2rem } p { max-width: 50rem } .table { overflow-x: auto }
table { border-collapse: collapse; font-size: 13.5px; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #dde1e6; text-align: right; vertical-align: top }
th:first-child, td:first-child, .wide td:last-child, .wide th:last-child { text-align: left }
td:first-child { min-width: 15rem } td { overflow-wrap: break-word } tbody tr:hover { background: #f3f6f9 }
img { width: 37rem; max-width: 100% } .warning { background: #fff4d6; padding: .6rem 1rem; border-radius: 4px }
"""


def write_report(comparison: Comparison, plots: dict[str, Path], path: Path) -> None:
    """Writes the metrics, the plots and the first model's worst misses. `plots` maps a description to each PNG file."""
    evaluation = comparison.first
    metrics = evaluation.metrics
    title = html.escape(f"{comparison.first_name} on {evaluation.title}")
    by_device = [{"device": name, **_formatted(own)} for name, own in metrics["by_device"].items()]
    worst_first = sorted(metrics["by_task"], key=lambda own: own["top_1"])
    by_task = [{"task": own["task"], "device": own["device"], **_formatted(own)} for own in worst_first]
    parts = [
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{title}</title>',
        f'<meta name="viewport" content="width=device-width"><style>{STYLE}</style><h1>{title}</h1>',
        *map(_warning, _cautions(comparison)[:MAX_LISTED]),
        _table(by_device),
        "<p>Top-k is a network's best possible time over its time with the best of each task's first k picks. A task "
        "counts as often as the network runs it. Latency error is the mean of |predicted / measured &minus; 1|.</p>",
    ]
    if comparison.has_rivals:
        parts += [
            "<h2>On the same tasks</h2><p>A cell is the mean of a model's seeds and their standard deviation. The last "
            "column is its top-1 less the first model's, with a paired bootstrap interval over tasks and seeds.</p>",
            _table(comparison_rows(comparison)),
        ]
    parts += [_image(description, plot) for description, plot in plots.items()]
    if metrics["by_network"]:
        parts += ["<h2>Top-1 by network</h2>", _table(_network_rows(comparison))]
    parts += ["<h2>Worst first picks</h2>", _table(_worst_picks(evaluation.scored), "wide")]
    if evaluation.is_latency:
        parts += [
            "<h2>Worst predicted times</h2><p>At most one for each task.</p>",
            _table(_worst_times(evaluation.scored), "wide"),
        ]
    parts += ["<h2>By task</h2><p>The lowest top-1 comes first.</p>", _table(by_task)]
    write_text(path, "\n".join(parts) + "\n</html>\n")


def comparison_rows(comparison: Comparison) -> list[dict[str, str]]:
    """A row of text for each model."""
    rows = []
    for row in comparison.rows:
        name = row["model"] if row["is_test"] else f"{row['model']} (no test: trained on some of them)"
        cells = {"model": name, "seeds": str(row["seeds"])}
        for metric in COMPARED_METRICS:
            heading, template = COLUMNS[metric]
            figures = (row["mean"][metric], row["std"][metric])
            cells[heading] = " ± ".join(template.format(figure) for figure in figures if figure is not None)
        rows.append(cells | {f"top-1 gain ({CONFIDENCE:.0%})": _gain(row)})
    return rows


def _gain(row: dict[str, Any]) -> str:
    if "top_1_gain" not in row:
        return ""
    interval = row["top_1_gain_interval"]
    ends = "{:+.3f} to {:+.3f}".format(*interval) if interval else "too few tasks"
    return f"{row['top_1_gain']:+.3f} ({ends})"


def _cautions(comparison: Comparison) -> list[str]:
    """Those of the first model, and then those of the others under their names."""
    cautions = []
    for name, runs in comparison.runs.items():
        prefix = "" if name == comparison.first_name else f"for {name}, "
        cautions += [prefix + caution for run in runs for caution in run.cautions]
    return list(dict.fromkeys(cautions))


def _network_rows(comparison: Comparison) -> list[dict[str, str]]:
    rows = []
    for network, metrics in comparison.first.metrics["by_network"].items():
        row = {"network": network, "tasks": str(metrics["tasks"])}
        for name, runs in comparison.runs.items():
            scores = [top_k(run.by_network[network], partial(Scored.picked_us, k=1)) for run in runs]
            row[f"{name} top-1"] = f"{np.mean(scores):.3f}"
        rows.append(row | {"random top-1": f"{metrics['random_top_1']:.3f}"})
    return rows


def _formatted(metrics: dict[str, Any]) -> dict[str, str]:
    cells = {}
    for name, (heading, template) in COLUMNS.items():
        cells[heading] = "" if metrics[name] is None else template.format(metrics[name])
    return cells


def _warning(caution: str) -> str:
    return f'<p class="warning">{html.escape(caution[0].upper() + caution[1:])}.</p>'


def _image(description: str, png: Path) -> str:
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(png.read_bytes()).decode()}">'


def _worst_picks(scored: list[Scored]) -> list[dict[str, str]]:
    """The first picks that are slowest against their task's best."""
    worst = sorted(scored, key=lambda item: item.group.latency_us.min() / item.picked_us(1))[:MAX_LISTED]
    return [_miss(item, item.picks(1)[0]) for item in worst]


def _worst_times(scored: list[Scored]) -> list[dict[str, str]]:
    """The predictions that are furthest off, at most one for each task."""
    worst = sorted(scored, key=lambda item: -_log_errors(item).max())[:MAX_LISTED]
    return [_miss(item, int(_log_errors(item).argmax())) for item in worst]


def _log_errors(item: Scored) -> np.ndarray:
    return np.abs(np.log(item.predicted_us / item.group.latency_us))


def _miss(item: Scored, row: int) -> dict[str, str]:
    return {
        "task": item.group.task.name,
        "device": item.group.device.name,
        **({"predicted µs": f"{item.predicted_us[row]:,.1f}"} if item.is_latency else {}),
        "measured µs": f"{item.group.latency_us[row]:,.1f}",
        "task's best µs": f"{item.group.latency_us.min():,.1f}",
        "program": str(item.group.schedules[row]),
    }


def _table(rows: list[dict[str, str]], style: str = "") -> str:
    return f'<div class="table {style}">{pd.DataFrame(rows).to_html(index=False, border=0, justify="inherit")}</div>'
