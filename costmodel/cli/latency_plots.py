"""The plots of `costmodel latency` and `costmodel profile`."""

from pathlib import Path

import pandas as pd

from costmodel.cli.plots import new_figure

SOURCE_LABELS = {
    "model": "learned on this device",
    "extrapolated": "learned on other devices",
    "graph model": "learned from whole networks",
    "analytic": "analytic estimate",
    "roofline": "PyTorch, by roofline",
    "overhead": "the host's time",
}
BOUND_COLOURS = {"compute": "C0", "power": "C3", "memory": "C1", "cache": "C4", "launch": "C2", "host": "C7"}
MAX_DEVICES_AT_USUAL_HEIGHT = 12


def plot_layers(layers: pd.DataFrame, title: str, path: Path) -> None:
    """A line for each layer of a network, coloured by where its prediction comes from."""
    figure, axes = new_figure(title, "layer, in the order run", "predicted (µs)")
    width_points = _line_points(layers)
    for number, (source, rows) in enumerate(layers.groupby("source")):
        label = SOURCE_LABELS[str(source)]
        axes.vlines(rows.index, 0, rows["predicted_us"], f"C{number}", linewidth=width_points, label=label)
    axes.set_ylim(bottom=0)
    for handle in axes.legend().get_lines():
        handle.set_linewidth(4)
    figure.savefig(path)


def plot_profile(layers: pd.DataFrame, title: str, path: Path) -> None:
    """A line for each layer's measured time, with a mark at its predicted one."""
    figure, axes = new_figure(title, "layer, in the order run", "µs")
    axes.vlines(layers.index, 0, layers["measured_us"], "C0", linewidth=_line_points(layers), label="measured")
    axes.scatter(layers.index, layers["predicted_us"], s=8, color="C1", zorder=3, label="predicted")
    axes.set_ylim(bottom=0)
    axes.legend().get_lines()[0].set_linewidth(4)
    figure.savefig(path)


def _line_points(layers: pd.DataFrame) -> float:
    return min(20, max(0.5, 300 / len(layers)))


def plot_devices(layers: pd.DataFrame, title: str, path: Path) -> None:
    """A bar for each device, divided by what bounds its layers, with the interval of the total."""
    totals_ms = layers.groupby("device")[["predicted_us", "low_us", "high_us"]].sum() / 1e3
    totals_ms = totals_ms.sort_values("predicted_us", ascending=False)
    parts_ms = layers.pivot_table("predicted_us", "device", "bound", "sum", fill_value=0).loc[totals_ms.index] / 1e3
    figure, axes = new_figure(title, "", "")
    figure.set_figheight(figure.get_figheight() * max(1, len(totals_ms) / MAX_DEVICES_AT_USUAL_HEIGHT))
    parts_ms.plot.barh(ax=axes, stacked=True, color=BOUND_COLOURS, xlabel="predicted (ms)", ylabel="")
    axes.hlines(range(len(totals_ms)), totals_ms["low_us"], totals_ms["high_us"], "black", linewidth=1)
    axes.set_xlim(0, 1.05 * totals_ms["high_us"].max())
    axes.legend(title="bound by")
    figure.savefig(path)
