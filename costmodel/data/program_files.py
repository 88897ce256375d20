"""Tables of programs on disk: Parquet, or CSV as people and spreadsheets save it."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from collectors.errors import DatasetError
from collectors.files import replacing
from costmodel.data.reading import is_parquet
from costmodel.tasks.tables import MAX_TITLE_LINES, SEPARATORS, Line, split_lines

LINE_INDEX = "line of the file"  # the name of a CSV table's index, which messages cite
MAX_CSV_BYTES = 256 << 20
SEPARATOR_OF_SUFFIX = {".csv": ",", ".tsv": "\t"}
FOREIGN_SUFFIXES = (".xlsx", ".xls", ".ods", ".json", ".jsonl", ".txt", ".html", ".md")
NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
FORMULA = re.compile(r"[=@]|[-+](?![0-9.,eE+\- ]*$)")  # the start of text that a spreadsheet would run


def read_programs(path: Path) -> pd.DataFrame:
    """Reads Parquet, a folder of it, or CSV. The cells of a CSV file stay text, and empty ones become None."""
    if not path.exists():
        raise DatasetError(f"there is no file {path}")
    if path.is_file() and not is_parquet(path):
        return read_csv(path, ("task", "family"))
    try:
        return pd.read_parquet(path)
    except pa.ArrowException as error:
        raise DatasetError(f"{path} is not a Parquet file: {error}") from None


def require_known_format(path: Path) -> None:
    """Raises if the name promises a format that `write_programs` would not give it."""
    suffixes = [suffix.lower() for suffix in path.suffixes]
    is_packed_csv = len(suffixes) > 1 and suffixes[-2] in SEPARATOR_OF_SUFFIX and suffixes[-1] in (".gz", ".zip", ".xz")
    if is_packed_csv or path.suffix.lower() in FOREIGN_SUFFIXES:
        raise DatasetError(f"cannot write {path.name} in the format that it names; end it in .parquet, .csv or .tsv")


def write_programs(table: pd.DataFrame, path: Path) -> None:
    """Writes CSV if the name says so, and otherwise Parquet."""
    from_csv = table.index.name == LINE_INDEX
    if from_csv:
        table = table.reset_index(drop=True)
    separator = SEPARATOR_OF_SUFFIX.get(path.suffix.lower())
    with replacing(path) as temporary:
        if separator:
            cells = table.astype(object).map(_csv_cell).rename(columns=_csv_cell, index=_csv_cell)
            cells.to_csv(temporary, sep=separator, index=any(table.index.names))
        elif from_csv:
            table.apply(_as_numbers).to_parquet(temporary)
        else:
            table.to_parquet(temporary)


def read_csv(path: Path, required: Sequence[str]) -> pd.DataFrame:
    """Reads the table under the first line that has the `required` headings. Its index has the lines' numbers."""
    if path.stat().st_size > MAX_CSV_BYTES:
        raise DatasetError(f"{path} is larger than the {MAX_CSV_BYTES >> 20} MiB that CSV may be; use Parquet")
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text or "\ufffd" in text:
        raise DatasetError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'")
    header, separator = _header(text, path, required)
    lines = [line for line in split_lines(text, separator, path) if line.number > header.number]
    lines = [line for line in lines if line.cells != header.cells]
    width = len(header.cells)
    for line in lines:
        if any(line.cells[width:]):
            raise DatasetError(f"{path}, line {line.number} has {len(line.cells)} cells, but the header has {width}")
    columns = {}
    for position, heading in enumerate(header.cells):
        cells = ["".join(line.cells[position : position + 1]) or None for line in lines]
        if heading in columns:
            raise DatasetError(f"{path}, line {header.number}: two columns are called {heading!r}; keep one")
        if heading or any(cells):
            columns[heading or f"column {position + 1}"] = cells
    return pd.DataFrame(columns, index=pd.Index([line.number for line in lines], name=LINE_INDEX), dtype=object)


def _header(text: str, path: Path, required: Sequence[str]) -> tuple[Line, str]:
    """The first line that has the required columns, and the separator under which it has them."""
    first_lines = "\n".join(text.split("\n", MAX_TITLE_LINES)[:MAX_TITLE_LINES])
    for separator in SEPARATORS:
        for line in split_lines(first_lines, separator, path):
            if set(required) <= set(line.headings):
                return line, separator
    raise DatasetError(f"{path} is not CSV with a header that has the columns {' and '.join(map(repr, required))}")


def _csv_cell(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return json.dumps(value.tolist(), default=str)
    if isinstance(value, str) and FORMULA.match(value):
        return f"'{value}"
    return value


def _as_numbers(column: pd.Series) -> pd.Series:
    """A column of text as numbers, if that is what each of its cells plainly is."""
    if column.dtype == object and all(map(NUMBER.fullmatch, column.dropna())):
        return pd.to_numeric(column, dtype_backend="numpy_nullable")
    return column
