"""The leaderboard's tables of whole networks."""

from pathlib import Path
from typing import Any

import pandas as pd

from collectors.errors import UserError
from collectors.files import write_text
from collectors.progress import Progress
from costmodel.cli.kernel_boards import coverage_cell, error_cells
from costmodel.cli.options import Options, whole
from costmodel.latency.timed.boards import neusight_boards, timm_boards
from costmodel.latency.timed.timm_tables import timm_timings


def network_tables(config: dict[str, Any], options: Options, out: Path, progress: Progress) -> dict[str, pd.DataFrame]:
    """Each board's title and table. Every prediction is written to a CSV file in `out`."""
    source = config["networks"]
    folder = options.resolve(config["dataset"])
    if source == "neusight":
        models = {str(name): options.resolve(path) for name, path in config.get("kernel_models", {}).items()}
        boards = neusight_boards(folder, models)
    elif source == "timm":
        boards = timm_boards(timm_timings(folder, progress), whole("seed", config.get("seed", 0), 0), progress)
    else:
        raise UserError(f"a board's networks are {source!r}, but must be neusight or timm")
    predictions = pd.concat(board.assign(board=name) for name, board in boards.items())
    write_text(out / f"{source}.csv", predictions.to_csv(index=False))
    tables = {}
    for name, board in boards.items():
        if len(board):
            timings = (board["model"] == "roofline").sum()  # which predicts each of them once
            tables[f"{config.get('title', source)}, {name}: {timings:,} timings, one seed"] = _table(board)
    return tables


def _table(board: pd.DataFrame) -> pd.DataFrame:
    """The mean relative error of all timings and of each GPU's, and the share inside their intervals."""
    rows = []
    for name, own in board.groupby("model", sort=False):
        errors = (own["predicted_us"] / own["measured_us"] - 1).abs()
        row = error_cells(str(name), errors.mean(), errors.groupby(own["gpu"]).mean())
        if own["low_us"].notna().all():
            inside = own["measured_us"].between(own["low_us"], own["high_us"])
            row |= coverage_cell(inside.mean(), inside.groupby(own["gpu"]).mean())
        rows.append(row)
    return pd.DataFrame(rows).fillna("")
