"""Reads a table in text as people save it: with any usual separator or letter case, empty rows, or a title."""

import codecs
import csv
import io
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from costmodel.data.logs.log_file import LogFile
from costmodel.data.logs.report import ImportReport

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 10
HEADER_BYTES = 1 << 14  # in which the header must end
MAX_LINE_CHARACTERS = 1 << 20

Record = dict[str, str]  # cells by the lower-case names of their columns


@dataclass(frozen=True)
class Header:
    line: int  # from 1
    separator: str
    names: list[str]


def opening_text(file: LogFile) -> str:
    """Returns the part of a file that holds its title and its header. It does not read the stream."""
    return file.head[:HEADER_BYTES].decode(_encoding(file), errors="replace")


def find_header(file: LogFile, required: Collection[str]) -> Header | None:
    """Returns the first line that names all these columns, if it is near the top. It does not read the stream."""
    lines = opening_text(file).splitlines()
    for number, line in enumerate(lines[: MAX_TITLE_LINES + 1], 1):
        for separator in SEPARATORS:
            names = [name.strip().strip('"').strip().lower() for name in line.split(separator)]
            if set(required) <= set(names):
                return Header(number, separator, names)
    return None


def table_records(file: LogFile, header: Header, report: ImportReport) -> Iterator[tuple[int, Record]]:
    """Yields each row's line number and cells. A row of another length than the header has no cells."""
    text = io.TextIOWrapper(file.stream, encoding=_encoding(file), errors="replace", newline="")
    for _ in range(header.line):
        text.readline(HEADER_BYTES)
    reader = csv.reader(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), delimiter=header.separator)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                is_whole = len(cells) >= len(header.names) and not any(cells[len(header.names) :])
                yield header.line + reader.line_num, dict(zip(header.names, cells, strict=False)) if is_whole else {}
    except csv.Error as error:
        report.complain(file.place, f"was read only up to line {header.line + reader.line_num} ({error})")
    finally:
        text.detach()  # the stream is the caller's to close


def decimal(cell: str | float) -> float:
    """Reads a number whose decimal mark is a point or a comma."""
    return float(cell.replace(",", ".") if isinstance(cell, str) else cell)


def whole_number(cell: str | float) -> int:
    """Reads a whole number, which a spreadsheet may have written as `128.0`."""
    number = float(cell)
    if not number.is_integer():
        raise ValueError(f"{cell} is not a whole number")
    return int(number)


def _encoding(file: LogFile) -> str:
    return "utf-16" if file.head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
