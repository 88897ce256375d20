"""`costmodel leaderboard`"""

import re
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from collectors.errors import UserError
from collectors.files import locked, write_text
from collectors.progress import Progress
from costmodel.cli.display import progress_bars, show_table
from costmodel.cli.models import new_model
from costmodel.cli.options import Options, whole
from costmodel.data.logs.importer import import_logs
from costmodel.models.leaderboard import Board, cached_score
from costmodel.models.novelty import FarFromTraining

COLUMNS = {
    "top_1": ("top-1", "{:.3f}"),
    "top_5": ("top-5", "{:.3f}"),
    "latency_error": ("Latency error", "{:.1%}"),
    "rank_correlation": ("Rank correlation", "{:.3f}"),
    "coverage": ("In the 90% interval", "{:.1%}"),
}
NEURAL = ("mlp", "transformer", "gnn")
OPENING = """# Leaderboard

`costmodel leaderboard` wrote this page from recorded timings. Each model is trained without a board's test tasks and
scored on them. A cell is the mean of {seeds} seeds and their standard deviation.
"""


def run(options: Options) -> None:
    out, seeds, boards = options.path("out"), options.whole("seeds", 1), options.raw("boards")
    chosen = options.items("only") if options.given("only") else list(boards)
    if unknown := set(chosen) - set(boards):
        raise UserError(f"there is no board {unknown.pop()!r}; the boards are {', '.join(boards)}")
    for settings in options.raw("models").values():
        new_model(settings)  # a mistake should show before hours of training
    warnings.simplefilter("ignore", FarFromTraining)
    page = OPENING.format(seeds=seeds)
    for name in chosen:
        settings = boards[name]
        if not (settings.get("dataset") or settings.get("logs")):
            warnings.warn(f"the {name} board has no data, and is left out", stacklevel=1)
            continue
        models = options.raw("models") | (options.raw("ablations") if settings.get("ablate") else {})
        if "epochs" in settings:
            models = {
                n: {"epochs": settings["epochs"], **m} if m.get("kind") in NEURAL else m for n, m in models.items()
            }
        with progress_bars() as progress:
            scores = _scores(_board(settings, options, out / "data" / name, progress), models, seeds, out, progress)
        table, first = _table(scores), scores.iloc[0]
        title = f"{settings.get('title', name)}: {first['tasks']} tasks, {first['programs']:,} programs"
        show_table(table, title)
        page += f"\n## {_text(title)}\n\n{_markdown(table)}"
    path = options.path("page") if options.given("page") else out / "leaderboard.md"
    write_text(path, page)
    print(f"Wrote {path}")


def _board(settings: dict[str, Any], options: Options, imported: Path, progress: Progress) -> Board:
    test = settings.get("test")
    board = Board(
        dataset=imported if settings.get("logs") else options.located(settings["dataset"]),
        test=[test] if isinstance(test, str) else test,
        folds=whole("folds", settings.get("folds", 0), 0),
        min_programs=whole("fewest_programs", settings.get("fewest_programs", 1), 1),
    )
    if settings.get("logs"):
        with locked(imported.with_suffix(".lock")):  # an import rewrites the shards, so they are read before the next
            import_logs(options.resolve(settings["logs"]), imported, device=settings.get("device"), progress=progress)
            board.identity()
    return board


def _scores(board: Board, models: dict[str, Any], seeds: int, out: Path, progress: Progress) -> pd.DataFrame:
    runs, identity, scores = [(name, seed) for seed in range(seeds) for name in models], board.identity(), {}
    # Processes that share `out` share the work: each first passes over what another has begun.
    for wait in (False, True):
        for name, seed in runs:
            score = partial(board.score, partial(new_model, models[name]), seed, progress)
            if result := cached_score(out / "scores", [identity, models[name], seed], score, wait=wait):
                scores[name, seed] = {"model": name, **result}
                progress("Models and seeds", len(scores), len(runs))
    return pd.DataFrame([scores[run] for run in runs])


def _table(scores: pd.DataFrame) -> pd.DataFrame:
    rows = [{"Model": "random picks", **{f"top-{k}": f"{scores[f'random_top_{k}'].iloc[0]:.3f}" for k in (1, 5)}}]
    for name, runs in scores.groupby("model", sort=False):
        rows.append({"Model": str(name)})
        for column, (heading, form) in COLUMNS.items():
            if len(values := runs[column].dropna().astype(float)):
                spread = f" ± {form.format(values.std())}" if values.nunique() > 1 else ""
                rows[-1][heading] = form.format(values.mean()) + spread
    return pd.DataFrame(rows).fillna("")


def _markdown(table: pd.DataFrame) -> str:
    lines = [table.columns, ["---"] * len(table.columns), *table.map(_text).to_numpy()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _text(text: str) -> str:
    return re.sub(r"([\\`*_|<>\[\]&])", r"\\\1", " ".join(text.split()))
