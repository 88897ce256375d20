"""`costmodel tune`"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

import pandas as pd

from collectors.progress import Progress
from costmodel.cli.display import progress_bars, show_table
from costmodel.cli.options import Options
from costmodel.cli.outputs import require_no_users_source
from costmodel.cli.plots import plot_search
from costmodel.cli.selection import selected_tasks
from costmodel.search.budget import Budget
from costmodel.search.config import SEARCHES, SPACES, SearchConfig
from costmodel.search.result import TuneResult
from costmodel.search.runners import LiveRunner, Runner, named_task, open_runner, task_on
from costmodel.search.tuner import Tuner
from costmodel.tasks.operators import Operator, Task

MAX_SECONDS = 1e8


def run(options: Options) -> None:
    folders = tune_and_save(options)
    each = ", a folder for each task" if len(folders) > 1 else ""
    print(f"Wrote result.json, the kernel's source and search.png in {options.own_output()}{each}")


def tune_and_save(options: Options, freezing: bool = False) -> list[Path]:
    """Tunes the selected tasks, prints their times, and returns the folder of each one's result.

    `freezing` is as in `selected_tasks`.
    """
    dataset = options.dataset() if options.given("dataset") else None
    out = options.own_output()
    require_no_users_source(out)
    folders = []
    rows: dict[str, list[dict[str, object]]] = defaultdict(list)  # by where their times come from
    explanations = []
    with (
        open_runner(options.device(options.text("device")), options.settings(), dataset) as runner,
        progress_bars() as progress,
    ):
        counts = Counter(task_on(runner, task) for task in _listed(options, runner, freezing))
        for number, result in enumerate(_results(options, counts, runner, progress)):
            folder = out if len(counts) == 1 else out / _folder_name(result, number, counts)
            result.save(folder)
            plot_search(result, folder / "search.png")
            folders.append(folder)
            rows[result.origin].append(_row(result))
            if options.switch("explain") and len(result.times_us) > 1:
                explanations.append(f"{result.task.name}\n{result.explain()}\n")
    if runner.uncounted and options.given("seconds"):
        warnings.warn(f"the records lack the cost of {' and '.join(sorted(runner.uncounted))}", stacklevel=1)
    for origin, table in rows.items():
        show_table(pd.DataFrame(table).dropna(axis=1, how="all"), f"Times {origin}")
    for explanation in explanations:
        print(explanation)
    return folders


def _listed(options: Options, runner: Runner, freezing: bool) -> list[Task]:
    if options.given("dataset"):  # a replay may name a task that another tool recorded
        return [task for task, _ in selected_tasks(options, task_named=partial(named_task, runner))]
    # Records have a module's layers. On a live device, what counts is the kernels that torch.compile will run.
    compiled_for = runner.collector.target if isinstance(runner, LiveRunner) else None
    return [task for task, _ in selected_tasks(options, compiled_for, freezing=freezing)]


def _folder_name(result: TuneResult, number: int, tasks: Collection[Task]) -> str:
    """Another tool's name for a task may be no fit for a folder, so such a task is numbered."""
    name = result.task.name if result.has_source else f"task{number}"
    if sum((task.name, task.dtype) == (result.task.name, result.task.dtype) for task in tasks) > 1:
        name = f"{name}.{number}"  # two of a user's kernels may have one name
    several_dtypes = len({task.dtype for task in tasks}) > 1
    return f"{name}-{result.task.dtype}" if several_dtypes else name


def _results(options: Options, counts: Counter[Task], runner: Runner, progress: Progress) -> Iterator[TuneResult]:
    config = SearchConfig(
        model=options.model() if options.given("model") else None,
        draft=options.model("draft") if options.given("draft") else None,
        search=options.choice("search", SEARCHES),
        space=options.choice("space", SPACES),
        workspace_bytes=options.whole("workspace_bytes") if options.given("workspace_bytes") else None,
        winograd=options.switch("winograd"),
        seed=options.whole("seed"),
    )
    shared = options.choice("budget", ("each", "shared")) == "shared"
    trials = options.whole("trials") if options.given("trials") else None
    seconds = options.number("seconds", 0, MAX_SECONDS) if options.given("seconds") else None
    tuner = Tuner(
        Budget.of(trials, seconds, len(counts) if shared else 1),
        config,
        options.switch("reuse"),
        options.switch("specialize"),
    )
    if shared:
        yield from tuner.tune_together(counts, runner, progress)
        return
    for done, task in enumerate(counts, 1):
        yield tuner.tune(task, runner, progress)
        if len(counts) > 1:
            progress("Tasks", done, len(counts))


def _row(result: TuneResult) -> dict[str, object]:
    return {
        "task": result.task.name,
        "µs": result.latency_us,
        "GFLOP/s": result.task.flops / result.latency_us / 1e3 if isinstance(result.task, Operator) else None,
        "trials": f"{len(result.history)} (reused)" if result.reused else str(len(result.history)),
        "schedule": str(result.schedule),
    }
