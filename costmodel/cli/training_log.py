"""What a training run leaves beside its model: its curves, its resolved configuration and its dataset's identity."""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from collectors.errors import UserError
from collectors.files import write_text
from costmodel.cli.options import Options
from costmodel.cli.plots import new_figure
from costmodel.data.groups import Group, groups_digest
from costmodel.models.curves import CurvePoint

FOLDER = "training"
DATASET_FILE = "dataset.json"
CONFIG_FILE = "config.yaml"
CURVES_FILE = "curves.csv"
PLOT_FILE = "curves.png"
CURVES = {"loss": "loss", "validation_loss": "validation loss", "validation_top_1": "validation top-1"}


class TrainingLog:
    """Prints each point of the curves, and keeps the files current, so that an interrupted run has them too."""

    def __init__(self, options: Options, model_folder: Path) -> None:
        self._options = options
        self._folder = model_folder / FOLDER
        self._points: list[dict[str, Any]] = []
        self._require_no_users_files()
        self._writer_class = _tensorboard_writer_class() if options.switch("tensorboard") else None

    def begin(self, groups: Sequence[Group]) -> None:
        """Takes the measurements that the run learns from."""
        identity = {
            "dataset": list(map(str, self._options.dataset())),
            "sha256": groups_digest(groups),
            "programs": sum(len(group.schedules) for group in groups),
            "tasks": len({group.task.name for group in groups}),
            "devices": sorted({group.device.name for group in groups}),
        }
        with suppress(OSError, ValueError):  # a resumed run goes on from these
            self._points = pd.read_csv(self._folder / CURVES_FILE).to_dict("records")
        write_text(self._folder / DATASET_FILE, json.dumps(identity, indent=1) + "\n")
        write_text(self._folder / CONFIG_FILE, yaml.safe_dump(self._options.resolved, sort_keys=False))

    def __call__(self, point: CurvePoint) -> None:
        figures = {name: value for name, value in asdict(point).items() if name in CURVES and value is not None}
        shown = ", ".join(f"{CURVES[name]} {value:.4f}" for name, value in figures.items())
        print(f"{point.unit.capitalize()} {point.done}/{point.total}: {shown}", file=sys.stderr)
        self._points = [earlier for earlier in self._points if earlier.get(point.unit, point.done) < point.done]
        self._points.append({point.unit: point.done, **figures})
        write_text(self._folder / CURVES_FILE, pd.DataFrame(self._points).to_csv(index=False))
        if self._writer_class:
            with self._writer_class(str(self._folder), purge_step=point.done) as writer:
                for name, value in figures.items():
                    writer.add_scalar(name, value, point.done)

    def finish(self, title: str) -> None:
        """Plots the curves. A model that tells of none, such as a user's own, has no such files."""
        if not self._points:
            return
        table = pd.DataFrame(self._points)
        unit = table.columns[0]
        figure, axes = new_figure(title, unit, "loss")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        lines: list[Line2D] = []
        for name in table.columns[1:]:
            own_axes = axes
            if name == "validation_top_1":
                own_axes = axes.twinx()
                own_axes.set_ylabel("top-1")
            lines += own_axes.plot(table[unit], table[name], marker=".", color=f"C{len(lines)}", label=CURVES[name])
        axes.legend(handles=lines, loc="center right")
        figure.savefig(self._folder / PLOT_FILE)

    def _require_no_users_files(self) -> None:
        with suppress(OSError, ValueError, TypeError):
            if "sha256" in json.loads((self._folder / DATASET_FILE).read_bytes()):
                return
        at_risk = [self._folder / name for name in (DATASET_FILE, CONFIG_FILE, CURVES_FILE, PLOT_FILE)]
        for path in [self._folder] if self._folder.is_file() else at_risk:
            if path.exists():
                raise UserError(f"{path} is of no training run, and could be lost; set out= to another folder")


def _tensorboard_writer_class() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise UserError("tensorboard=true needs TensorBoard; install costmodel with its tensorboard extra") from None
    return SummaryWriter
