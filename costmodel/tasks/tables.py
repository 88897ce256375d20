"""Task lists from CSV files, as people and spreadsheets save them."""

import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

from costmodel.tasks.errors import TaskError

MAX_FILE_BYTES = 8 << 20
MAX_TITLE_LINES = 100  # the header is among so many first lines
SIZE_HEADINGS = ("m", "n", "k")
SEPARATORS = ",;\t|"
TASK_HEADINGS = ("task", "tasks", "taskname", "name")
GROUPED_NUMBER = re.compile(r"[1-9][0-9]{0,2}[.,'\s][0-9]{3}([.,'\s][0-9]{3})*")
COMMENT = re.compile(r"#(\s|$|[a-z0-9]+-b?[0-9])")  # not "#1" or a spreadsheet's "#REF!"
TOTAL = re.compile(r"(grand |sub)?(totals?|sum|mean|average):?", re.IGNORECASE)
WHOLE_NUMBER = re.compile(r"([0-9]+)([.,]0{1,2})?")


class ListedTask(NamedTuple):
    name: str
    network: str | None
    dtype: str | None
    place: str  # for messages
    sizes: str | None = None  # of an expression, as records have them


class Line(NamedTuple):
    number: int
    cells: list[str]

    @property
    def headings(self) -> list[str]:
        return [re.sub(r"[\W_]", "", cell.lower()) for cell in self.cells]

    @property
    def is_header(self) -> bool:
        headings = set(self.headings)
        return not headings.isdisjoint(TASK_HEADINGS) or headings.issuperset(SIZE_HEADINGS)

    @property
    def is_comment(self) -> bool:
        return COMMENT.match(self.cells[0]) is not None and not self.is_header


def read_task_list(path: Path) -> list[ListedTask]:
    """Reads a CSV file that has a `task` column, or `m`, `n` and `k` for linear tasks, or nothing but names."""
    if not path.is_file():
        raise TaskError(f"there is no file {path}")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise TaskError(f"{path} is larger than the {MAX_FILE_BYTES >> 20} MiB that a task list may be")
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise TaskError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'")
    header, lines = _table(text, path)
    tasks = [_listed(header, line, f"{path}, line {line.number}") for line in lines]
    if not tasks:
        raise TaskError(f"{path} lists no tasks")
    return tasks


def _table(text: str, path: Path) -> tuple[list[str], list[Line]]:
    """The headings, and the lines under them. The separator is the one that gives the header the most columns."""
    readings = [split_lines(text, separator, path) for separator in SEPARATORS]
    headers = [(line, lines) for lines in readings for line in lines[:MAX_TITLE_LINES] if line.is_header]
    if not headers:
        if any(_filled(line.cells) > 1 for lines in readings for line in lines):
            raise TaskError(f"{path} has no header; name a column 'task', or three 'm', 'n' and 'k'")
        return ["task"], min(readings, key=lambda lines: sum(len(line.cells[0]) for line in lines))
    header, lines = max(headers, key=lambda pair: _filled(pair[0].headings))
    for heading in (*TASK_HEADINGS, *SIZE_HEADINGS, "network", "dtype"):
        if header.headings.count(heading) > 1:
            raise TaskError(f"{path}, line {header.number}: two columns are called {heading!r}; keep one")
    return header.headings, [line for line in lines if line.number > header.number and line.headings != header.headings]


def _filled(cells: list[str]) -> int:
    return len([cell for cell in cells if cell])


def split_lines(text: str, separator: str, path: Path) -> list[Line]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        lines = [Line(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise TaskError(f"{path}, line {reader.line_num}: {error}") from None
    return [line for line in lines if any(line.cells) and not line.is_comment]


def _listed(header: list[str], line: Line, place: str) -> ListedTask:
    if any(line.cells[len(header) :]):
        raise TaskError(f"{place} has {len(line.cells)} cells, but the header has {len(header)}")
    cells = dict(zip(header, line.cells, strict=False))
    has_sizes = set(header).issuperset(SIZE_HEADINGS)
    # Beside sizes, a column called "name" is a layer's own label.
    task_headings = [heading for heading in TASK_HEADINGS if heading != "name" or not has_sizes]
    name = next((cells[heading] for heading in task_headings if cells.get(heading)), None)
    if name is None:
        if not has_sizes or cells.get("op", "linear").lower() not in ("", "linear"):
            raise TaskError(f"{place} names no task; only a linear one can be given by m, n and k alone")
        if TOTAL.fullmatch(label := next(filter(None, line.cells))):
            raise TaskError(f"{place} looks like a {label!r} row, not a layer; delete it or rename it")
        name = "linear-" + "x".join(
            whole_number(cells.get(axis, ""), f"{place}, column {axis}") for axis in SIZE_HEADINGS
        )
    network = cells.get("network", "").lower()
    if "\ufffd" in network:
        raise TaskError(f"{place}: the network's name is not UTF-8 text; save the file as 'CSV UTF-8'")
    return ListedTask(name, network or None, cells.get("dtype") or None, place, cells.get("sizes") or None)


def whole_number(cell: str, place: str) -> str:
    """A cell's digits, without separators. Sizes are whole, so 1.024 can only be 1024; 1.000 could be either."""
    if re.fullmatch(r"[0-9]{1,3}[.,]000", cell):
        raise TaskError(f"{place}: {cell} could be {cell[:-4]} or {cell[:-4]}000; write it without a separator")
    if re.fullmatch(r"[0-9.,]+[eE]\+?[0-9]+", cell):
        raise TaskError(f"{place}: {cell} may have been rounded by a spreadsheet; format the column as plain numbers")
    if GROUPED_NUMBER.fullmatch(cell):
        return re.sub(r"\D", "", cell)
    if match := WHOLE_NUMBER.fullmatch(cell):
        return match[1]
    raise TaskError(f"{place}: {cell[:40]!r} is not a whole number")
