"""Plots, as PNG files."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from costmodel.search.result import TuneResult

# The height of the plot of speed-ups, in inches: for the title and the axis, for each row's gap, and for each bar.
FRAME_INCHES = 1.2
GAP_INCHES = 0.1
BAR_INCHES = 0.11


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
    axes = figure.add_subplot(title=plain(title))
    ratios[::-1].plot.barh(ax=axes, width=0.8, xlabel="its time over ours", ylabel="", legend="reverse")
    axes.axvline(1, color="black", linewidth=0.8)
    figure.savefig(path)


def new_figure(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6.4, 4.4), dpi=130, layout="constrained")
    axes = figure.add_subplot(title=plain(title), xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    return figure, axes


def plain(text: str) -> str:
    """Matplotlib would read text between dollar signs as mathematics."""
    return text.replace("$", r"\$")
