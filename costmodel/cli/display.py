"""Progress bars and tables."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import pandas as pd
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars
from rich.table import Table
from rich.text import Text

from collectors.progress import Progress

REDRAW_S = 0.15
LOG_LINE_S = 15
PIPED_WIDTH = 200


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """Bars on a terminal, and a line now and then in a log.

    Drawing happens only inside a report: a timer thread would take a core from the kernel being timed.
    """
    console, lock = Console(stderr=True), threading.Lock()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bars = Bars(*columns, console=console, auto_refresh=False)
    shown: dict[str, TaskID] = {}
    drawn = time.monotonic()

    def report(label: str, done: int, total: int) -> None:
        nonlocal drawn
        with lock:
            if label not in shown:
                for finished in [task for task in bars.tasks if task.finished]:
                    bars.remove_task(shown.pop(finished.description))
                shown[label] = bars.add_task(label, total=total or None)
            bars.update(shown[label], completed=done, total=total or None)
            if time.monotonic() - drawn > (REDRAW_S if console.is_terminal else LOG_LINE_S):
                drawn = time.monotonic()
                if console.is_terminal:
                    bars.refresh()
                else:
                    console.print(
                        ", ".join(f"{t.description} {t.completed}/{t.total or '?'}" for t in bars.tasks), markup=False
                    )

    with bars:
        yield report


def show_table(table: pd.DataFrame, title: str | None = None) -> None:
    view = Table(title=title and Text(title), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for name, dtype in table.dtypes.items():
        view.add_column(Text(str(name)), justify="right" if dtype.kind in "iuf" else "left", overflow="fold")
    for row in table.itertuples(index=False):
        view.add_row(*(Text(_cell(value)) for value in row))
    console = Console()
    (console if console.is_terminal else Console(width=PIPED_WIDTH)).print(view)


def _cell(value: object) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) < 10 else f"{value:,.1f}"
    return f"{value:,}" if isinstance(value, int) else str(value)
