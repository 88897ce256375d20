"""`costmodel leaderboard`: trains and scores each model on each board, and writes the page."""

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
from costmodel.cli.kernel_boards import kernel_tables
from costmodel.cli.model_settings import new_model
from costmodel.cli.network_boards import network_tables
from costmodel.cli.options import Options, as_list, whole
from costmodel.data.logs.importer import import_logs
from costmodel.models.leaderboard import Board, cached_score
from costmodel.models.novelty import FarFromTraining

# Each metric's heading and format.
COLUMNS = {
    "top_1": ("Weighted top-1", "{:.3f}"),
    "unweighted_top_1": ("Unweighted top-1", "{:.3f}"),
    "unweighted_top_5": ("Unweighted top-5", "{:.3f}"),
    "latency_error": ("Latency error", "{:.1%}"),
    "rank_correlation": ("Rank correlation", "{:.3f}"),
    "coverage": ("In the 90% interval", "{:.1%}"),
}
NEURAL_KINDS = ("mlp", "transformer", "gnn", "blend")
OPENING = """# Leaderboard

`costmodel leaderboard` wrote this page from recorded timings. Each model is trained without a board's test tasks and
scored on them. A cell is the mean of {seeds} seeds and their standard deviation. Scores cover only the programs
that a dataset has timings of, and its card says which are missing. The `h100` dataset lacks the slowest 5%.
"""

Config = dict[str, Any]  # a part of conf/leaderboard/config.yaml


def run(options: Options) -> None:
    out = options.output()
    seeds = options.whole("seeds", 1)
    page_path = options.output("page", is_file=True) if options.given("page") else out / "leaderboard.md"
    boards = _chosen_boards(options)
    for model_config in options.raw("models").values():
        new_model(model_config)  # a mistake should show before hours of training
    warnings.simplefilter("ignore", FarFromTraining)

    page = OPENING.format(seeds=seeds)
    for name, config in boards.items():
        if not (config.get("dataset") or config.get("logs")):
            warnings.warn(f"the {name} board has no data, and is left out", stacklevel=1)
            continue
        with progress_bars() as progress:
            tables = _tables(name, config, options, out, seeds, progress)
        for title, table in tables.items():
            show_table(table, title)
            page += f"\n## {_escaped(title)}\n\n{_markdown(table)}"
    write_text(page_path, page)
    print(f"Wrote {page_path}")


def _tables(
    name: str, config: Config, options: Options, out: Path, seeds: int, progress: Progress
) -> dict[str, pd.DataFrame]:
    """A board's tables, by their titles."""
    if config.get("networks"):
        return network_tables(config, options, out, progress)
    models = _models_of(config, options)
    if config.get("runtime") == "pytorch":
        return kernel_tables(options.located(config["dataset"]), config, models, out / "scores", progress)
    board = _open_board(config, options, out / "data" / name, out / "models", progress)
    scores = _scores(board, models, seeds, out / "scores", progress)
    title = f"{config.get('title', name)}: {scores['tasks'][0]} tasks, {scores['programs'][0]:,} programs"
    return {title: _table(scores)}


def _chosen_boards(options: Options) -> dict[str, Config]:
    boards = options.raw("boards")
    names = list(map(str, options.items("only"))) if options.given("only") else list(boards)
    for name in names:
        if name not in boards:
            raise UserError(f"there is no board {name!r}; the boards are {', '.join(boards)}")
    return {name: boards[name] for name in names}


def _models_of(board_config: Config, options: Options) -> dict[str, Config]:
    """The settings of each model on this board. A model's own `epochs` comes before the board's."""
    models = dict(options.raw("models"))
    if board_config.get("runtime") != "pytorch":
        models |= _blends(models, options.items("blends") if options.given("blends") else [])
    if options.switch("baselines"):
        models |= board_config.get("baselines", {})
    if board_config.get("ablate"):
        models |= options.raw("ablations")
    models |= board_config.get("models", {})
    if "epochs" in board_config:
        for name, config in models.items():
            if config.get("kind") in NEURAL_KINDS:
                models[name] = {"epochs": board_config["epochs"], **config}
    return models


def _blends(models: dict[str, Config], names: list[Any]) -> dict[str, Config]:
    """A blend of the trees with each of the named models that the board has."""
    if "trees" not in models:
        return {}
    count = {name: value for name, value in models["trees"].items() if name == "trees"}
    return {
        f"{name}+trees": {**models[name], "kind": "blend", "network": models[name].get("kind"), **count}
        for name in names
        if name in models
    }


def _open_board(config: Config, options: Options, import_folder: Path, store: Path, progress: Progress) -> Board:
    logs = config.get("logs")
    test = config.get("test")
    board = Board(
        dataset=import_folder if logs else options.located(config["dataset"]),
        test=None if test is None else [str(name) for name in as_list(test)],
        folds=whole("folds", config.get("folds", 0), 0),
        min_programs=whole("fewest_programs", config.get("fewest_programs", 1), 1),
        scored_on=str(config["scored_on"]) if config.get("scored_on") else None,
        store=store,
    )
    if logs:
        device = str(config["device"]) if config.get("device") else None
        with locked(import_folder.with_suffix(".lock")):
            import_logs(options.resolve(logs), import_folder, device=device, progress=progress)
            board.identity()  # reads the shards now, before another process's import rewrites them
    return board


def _scores(board: Board, models: dict[str, Config], seeds: int, cache: Path, progress: Progress) -> pd.DataFrame:
    """A row of metrics for each model and seed."""
    runs = [(name, seed) for seed in range(seeds) for name in models]
    identity = board.identity()
    rows = {}
    # Processes that share the cache share the work: each first passes over what another has begun, and then waits.
    for wait in (False, True):
        for name, seed in runs:
            score = partial(board.score, partial(new_model, models[name]), seed, progress)
            metrics = cached_score(cache, [identity, models[name], seed], score, wait=wait)
            if metrics is not None:
                rows[name, seed] = {"model": name, **metrics}
                progress("Models and seeds", len(rows), len(runs))
    return pd.DataFrame([rows[run] for run in runs])


def _table(scores: pd.DataFrame) -> pd.DataFrame:
    """A row of text for random picks, and one for each model."""
    random_row = {"Model": "random picks"}
    for metric, (heading, template) in COLUMNS.items():
        if "top_" in metric:
            random_row[heading] = template.format(scores[metric.replace("top_", "random_top_")][0])
    rows = [random_row]
    for name, runs in scores.groupby("model", sort=False):
        row = {"Model": str(name)}
        for metric, (heading, template) in COLUMNS.items():
            values = runs[metric].dropna().astype(float)
            if len(values):
                row[heading] = _mean_and_deviation(values, template)
        rows.append(row)
    return pd.DataFrame(rows).fillna("")


def _mean_and_deviation(values: pd.Series, template: str) -> str:
    mean = template.format(values.mean())
    return f"{mean} ± {template.format(values.std())}" if values.nunique() > 1 else mean


def _markdown(table: pd.DataFrame) -> str:
    rule = ["---"] * len(table.columns)
    lines = [table.columns, rule, *table.map(_escaped).to_numpy()]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _escaped(text: str) -> str:
    """The text on one line, with nothing in it that Markdown would act on."""
    return re.sub(r"([\\`*_|<>\[\]&])", r"\\\1", " ".join(text.split()))
