"""`costmodel tune`"""

import pandas as pd

from costmodel.cli.display import progress_bars, show_table
from costmodel.cli.options import Options
from costmodel.cli.plots import plot_search
from costmodel.cli.selection import selected_tasks
from costmodel.kernels import catalog
from costmodel.search.result import TuneResult
from costmodel.search.runners import open_runner
from costmodel.search.tuning import SEARCHES, Tuner
from costmodel.tasks.operators import Operator


def run(options: Options) -> None:
    listed, out = selected_tasks(options), options.own_output()
    tuner = Tuner(
        trials=options.whole("trials"),
        model=options.model() if options.given("model") else None,
        search=options.choice("search", SEARCHES),
        seed=options.whole("seed"),
        reuse=options.switch("reuse"),
    )
    dataset = options.dataset() if options.given("dataset") else None
    rows: list[dict[str, object]] = []
    with open_runner(options.text("device"), options.settings(), dataset) as runner, progress_bars() as progress:
        tasks = list(dict.fromkeys(catalog.on_device(task, runner.device) for task, _ in listed))
        several_dtypes = len({task.dtype for task in tasks}) > 1
        for task in tasks:
            if len(tasks) > 1:
                progress("Tasks", len(rows), len(tasks))
            result = tuner.tune(task, runner, progress)
            folder = out if len(tasks) == 1 else out / (f"{task.name}-{task.dtype}" if several_dtypes else task.name)
            result.save(folder)
            plot_search(result, folder / "search.png")
            rows.append(_row(result))
        if len(tasks) > 1:
            progress("Tasks", len(tasks), len(tasks))
    how = "replayed from records of" if runner.replayed else "measured on"
    show_table(pd.DataFrame(rows).dropna(axis=1, how="all"), f"Times {how} {runner.device.name}")
    print(
        f"Wrote result.json, the kernel's source and search.png in {out}{', a folder for each task' * (len(tasks) > 1)}"
    )


def _row(result: TuneResult) -> dict[str, object]:
    return {
        "task": result.task.name,
        "µs": result.latency_us,
        "GFLOP/s": result.task.flops / result.latency_us / 1e3 if isinstance(result.task, Operator) else None,
        "trials": f"{len(result.history)}{' (kept)' * result.reused}",
        "schedule": str(result.schedule),
    }
