"""Progress bars and tables on the terminal."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import pandas as pd
import rich.progress
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from collectors.progress import Progress

REDRAW_INTERVAL_S = 0.15  # on a terminal
LOG_INTERVAL_S = 15  # between lines, when the output goes to a file or a pipe
PIPED_WIDTH = 200  # characters


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """Yields a `Progress` that draws bars on a terminal, and writes a line now and then to a log."""
    bars = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        auto_refresh=False,  # its timer thread would take a core from the kernel that is being timed
    )
    with bars:
        yield _BarReporter(bars)


class _BarReporter:
    """Keeps a bar for each label, and draws only when it is told of progress. Any thread may call it."""

    def __init__(self, bars: rich.progress.Progress) -> None:
        self._bars = bars
        self._bar_of: dict[str, rich.progress.TaskID] = {}
        self._interval_s = REDRAW_INTERVAL_S if bars.console.is_terminal else LOG_INTERVAL_S
        self._drawn_s = time.monotonic()
        self._lock = threading.Lock()

    def __call__(self, label: str, done: int, total: int) -> None:
        with self._lock:
            if label not in self._bar_of:
                self._remove_finished_bars()
                self._bar_of[label] = self._bars.add_task(label, total=total or None)
            self._bars.update(self._bar_of[label], completed=done, total=total or None)
            if time.monotonic() - self._drawn_s > self._interval_s:
                self._drawn_s = time.monotonic()
                self._draw()

    def _remove_finished_bars(self) -> None:
        for bar in self._bars.tasks:
            if bar.finished:
                self._bars.remove_task(self._bar_of.pop(bar.description))

    def _draw(self) -> None:
        if self._bars.console.is_terminal:
            self._bars.refresh()
        else:
            counts = [f"{bar.description} {bar.completed}/{bar.total or '?'}" for bar in self._bars.tasks]
            self._bars.console.print(", ".join(counts), markup=False)


def show_table(table: pd.DataFrame, title: str | None = None) -> None:
    """Prints a table, with numbers aligned right. No text in it is read as markup."""
    view = Table(title=Text(title) if title else None, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for name, dtype in table.dtypes.items():
        is_numeric = dtype.kind in "iuf"
        view.add_column(Text(str(name)), justify="right" if is_numeric else "left", overflow="fold")
    for row in table.itertuples(index=False):
        view.add_row(*(Text(_cell(value)) for value in row))
    console = Console()
    if not console.is_terminal:
        console = Console(width=PIPED_WIDTH)
    console.print(view)


def _cell(value: object) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) < 10 else f"{value:,.1f}"
    if isinstance(value, int):
        return f"{value:,}"
    return str(value)
