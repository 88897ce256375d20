"""The leaderboard's tables of whole networks."""

from pathlib import Path
from typing import Any

import pandas as pd

from collectors.errors import UserError
from collectors.files import write_text
from collectors.progress import Progress
from costmodel.cli.kernel_boards import COVERAGE_HEADING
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
    return {
        f"{config.get('title', source)}, {name}: {(board['model'] == 'roofline').sum():,} timings, one seed": _table(
            board
        )
        for name, board in boards.items()
        if len(board)
    }


def _table(board: pd.DataFrame) -> pd.DataFrame:
    """The mean relative error of all timings and of each GPU's, and the share inside their intervals."""
    rows = []
    for name, own in board.groupby("model", sort=False):
        errors = (own["predicted_us"] / own["measured_us"] - 1).abs()
        by_gpu = errors.groupby(own["gpu"]).mean().map("{:.1%}".format)
        row = {"Model": str(name), "Mean error": f"{errors.mean():.1%}", **by_gpu}
        if own["low_us"].notna().all():
            inside = own["measured_us"].between(own["low_us"], own["high_us"])
            coverage = inside.groupby(own["gpu"]).mean()
            row[COVERAGE_HEADING] = f"{inside.mean():.1%} ({coverage.min():.0%} to {coverage.max():.0%})"
        rows.append(row)
    return pd.DataFrame(rows).fillna("")
