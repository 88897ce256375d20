"""Plots, as PNG files."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from costmodel.models.experiments import Evaluation
from costmodel.models.metrics import Scored, top_k
from costmodel.search.result import TuneResult

MAX_POINTS = 20_000  # of each device in a scatter plot
PICK_COUNTS = (1, 2, 3, 5, 8, 16, 32)  # the values of k in the top-k plot
# The height of the plot of speed-ups, in inches: for the title and the axis, for each row's gap, and for each bar.
FRAME_INCHES = 1.2
GAP_INCHES = 0.1
BAR_INCHES = 0.11


def plot_predictions(evaluation: Evaluation, path: Path) -> None:
    """Each program's predicted time against its measured one."""
    figure, axes = new_figure(evaluation.title, "measured (µs)", "predicted (µs)")
    for device, scored in evaluation.by_device().items():
        measured_us = np.concatenate([item.group.latency_us for item in scored])
        predicted_us = np.concatenate([item.predicted_us for item in scored])
        step = math.ceil(len(measured_us) / MAX_POINTS)
        axes.scatter(measured_us[::step], predicted_us[::step], s=4, alpha=0.4, linewidths=0, label=_plain(device))
    axes.set(xscale="log", yscale="log")
    diagonal = axes.get_xlim()
    axes.plot(diagonal, diagonal, color="black", linewidth=0.6, scalex=False, scaley=False)
    axes.legend(markerscale=4)
    figure.savefig(path)


def plot_top_k(evaluation: Evaluation, path: Path) -> None:
    """The top-k score of the model and of random picks, as k grows."""
    figure, axes = new_figure(evaluation.title, "programs measured, in the order picked (k)", "top-k score")
    for label, picked_us in (("the model", Scored.picked_us), ("random picks", Scored.random_us)):
        scores = [top_k(evaluation.scored, partial(picked_us, k=k)) for k in PICK_COUNTS]
        axes.plot(PICK_COUNTS, scores, marker="o", label=label)
    axes.set_xscale("log")
    axes.set_xticks(PICK_COUNTS, map(str, PICK_COUNTS))
    axes.minorticks_off()
    axes.legend()
    figure.savefig(path)


def plot_search(result: TuneResult, path: Path) -> None:
    """Each trial's latency, and the best so far."""
    title = f"{result.task.name} on {result.device}"
    if result.predicted:
        figure, axes = new_figure(f"{title} (predicted)", "schedules, in the model's order", "predicted (µs)")
        axes.loglog(range(1, len(result.times_us) + 1), list(result.times_us.values()), marker=".")
        figure.savefig(path)
        return
    if result.replayed:
        title += " (replayed)"
    figure, axes = new_figure(title, "trial", "latency (µs)")
    times = np.array([trial.latency_us or np.nan for trial in result.history])
    trials = np.arange(1, len(times) + 1)
    axes.scatter(trials, times, s=14, color="grey", label="each trial")
    axes.step(trials, np.fmin.accumulate(times), where="post", label="best so far")
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    figure.savefig(path)


def plot_speed_ups(ratios: pd.DataFrame, title: str, path: Path) -> None:
    """A bar for each column of each row."""
    height_inches = FRAME_INCHES + GAP_INCHES * len(ratios) + BAR_INCHES * ratios.size
    figure = Figure(figsize=(7, height_inches), dpi=110, layout="constrained")
    axes = figure.add_subplot(title=_plain(title))
    ratios[::-1].plot.barh(ax=axes, width=0.8, xlabel="its time over ours", ylabel="", legend="reverse")
    axes.axvline(1, color="black", linewidth=0.8)
    figure.savefig(path)


def new_figure(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6.4, 4.4), dpi=130, layout="constrained")
    axes = figure.add_subplot(title=_plain(title), xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    return figure, axes


def _plain(text: str) -> str:
    """Matplotlib would read text between dollar signs as mathematics."""
    return text.replace("$", r"\$")
