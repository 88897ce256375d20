"""The plots of an evaluation, as PNG files."""

import math
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.ticker import FuncFormatter

from costmodel.cli.plots import new_figure, plain
from costmodel.models.comparison import Comparison
from costmodel.models.interface import scores_of
from costmodel.models.metrics import Scored, top_k

MAX_POINTS = 20_000  # of each series in a scatter plot
PICK_COUNTS = (1, 2, 3, 5, 8, 16, 32)  # the values of k in the top-k plot
MAX_LABEL_LENGTH = 44


def plot_predictions(comparison: Comparison, path: Path) -> None:
    """Each program's predicted time, or its score, against its measured time."""
    evaluation = comparison.first
    figure, axes = new_figure(evaluation.title, "measured (µs)", "predicted (µs)" if evaluation.is_latency else "score")
    for device, scored in evaluation.by_device().items():
        measured_us = np.concatenate([item.group.latency_us for item in scored])
        predicted_us = np.concatenate([item.predicted_us for item in scored])
        shown = predicted_us if evaluation.is_latency else scores_of(predicted_us)
        step = math.ceil(len(measured_us) / MAX_POINTS)
        axes.scatter(measured_us[::step], shown[::step], s=4, alpha=0.4, linewidths=0, label=plain(device))
    axes.set_xscale("log")
    if evaluation.is_latency:
        axes.set_yscale("log")
        diagonal = axes.get_xlim()
        axes.plot(diagonal, diagonal, color="black", linewidth=0.6, scalex=False, scaley=False)
    axes.legend(markerscale=4)
    figure.savefig(path)


def plot_top_k(comparison: Comparison, path: Path) -> None:
    """The top-k score of each model, as the mean of its seeds, and of random picks, as k grows."""
    figure, axes = new_figure(comparison.first.title, "programs measured, in the order picked (k)", "top-k score")
    for name, runs in comparison.runs.items():
        scores = [[top_k(run.scored, partial(Scored.picked_us, k=k)) for k in PICK_COUNTS] for run in runs]
        note = "" if all(run.is_test for run in runs) else " (no test)"
        axes.plot(PICK_COUNTS, np.mean(scores, 0), marker="o", label=_label(name) + note)
    random_scores = [top_k(comparison.first.scored, partial(Scored.random_us, k=k)) for k in PICK_COUNTS]
    axes.plot(PICK_COUNTS, random_scores, color="grey", linestyle=":", label="random picks")
    axes.set_xscale("log")
    axes.set_xticks(PICK_COUNTS, map(str, PICK_COUNTS))
    axes.minorticks_off()
    axes.legend()
    figure.savefig(path)


def plot_within_tasks(comparison: Comparison, path: Path) -> None:
    """The programs of two tasks in the model's order. A search needs this order, and not the times across tasks."""
    by_top_1 = sorted(comparison.first.scored, key=lambda item: item.group.latency_us.min() / item.picked_us(1))
    shown = {"worst": by_top_1[0]}
    if len(by_top_1) > 1:
        shown["median"] = by_top_1[len(by_top_1) // 2]
    title = "Within the tasks of the worst and the median top-1"
    figure, axes = new_figure(title, "programs, in the model's order", "measured time over the task's best")
    for label, item in shown.items():
        latency_us = item.group.latency_us
        slowdowns = latency_us[item.picks(MAX_POINTS)] / latency_us.min()
        places = range(1, len(slowdowns) + 1)
        axes.scatter(places, slowdowns, s=9, alpha=0.6, linewidths=0, label=f"{label}: {_label(item.group.task.name)}")
    axes.set(xscale="log", yscale="log")
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.legend(markerscale=2)
    figure.savefig(path)


def _label(name: str) -> str:
    """A long name keeps its end, where paths and shapes differ."""
    return plain(name if len(name) <= MAX_LABEL_LENGTH else f"…{name[-MAX_LABEL_LENGTH:]}")
