"""Logs that have a JSON value on each line. They are streamed, so their size has no limit."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

import orjson

from costmodel.data.logs.log_file import LogFile
from costmodel.data.logs.records import converted
from costmodel.data.logs.report import ImportReport
from costmodel.data.logs.rows import Row

MAX_LINE_BYTES = 4 << 20  # a record takes a few kilobytes
MAX_SKIPPED_IN_A_ROW = 100_000  # further blank lines and comments count as damage, which ends the reading
OPENING_LINES = 21  # in which a log must show its first record
CPP_NAN = re.compile(r"(?<=[\[ ,])-?nan(?=[\] ,])")
CPP_INFINITY = re.compile(r"(?<=[\[ ,-])inf(?=[\] ,])")


def opening_lines(file: LogFile) -> list[bytes]:
    """Returns a file's first lines, without moving its stream."""
    return [line for _, line in itertools.islice(numbered_lines(io.BytesIO(file.head)), OPENING_LINES)]


def line_rows(file: LogFile, convert: Callable[[bytes], Row], report: ImportReport) -> Iterator[Row]:
    """Yields `convert(line)` for each line of a log, and reports the lines that hold no whole record."""
    last_number = 0

    def lines() -> Iterator[tuple[int, bytes]]:
        nonlocal last_number
        for number, line in numbered_lines(file.stream):
            last_number = number
            yield number, line

    def complain(numbers: str) -> None:
        only_the_last = numbers == str(last_number)
        report.complain(file.place, f"has no whole record on line {numbers}{' (a torn tail)' if only_the_last else ''}")

    return converted(lines(), convert, complain, report)


def numbered_lines(stream: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yields each line that is neither blank nor a comment, with its number. An overlong line is cut short."""
    skipped = 0
    for number in itertools.count(1):
        line = stream.readline(MAX_LINE_BYTES)
        if not line:
            return
        rest = line
        while len(rest) == MAX_LINE_BYTES and not rest.endswith(b"\n"):
            rest = stream.readline(MAX_LINE_BYTES)
        line = line.removeprefix(codecs.BOM_UTF8).strip()
        if line and not line.startswith(b"#"):
            skipped = 0
            yield number, line
        elif skipped < MAX_SKIPPED_IN_A_ROW:
            skipped += 1
        else:
            yield number, line


def parse_line(line: bytes) -> Any:
    """Returns the JSON value on a line, or None if there is none."""
    try:
        return orjson.loads(line)
    except ValueError:
        # Strict JSON has no NaN or infinity. Python writes them one way, and TVM's C++ another.
        text = line.decode(errors="replace")
        text = CPP_INFINITY.sub("Infinity", CPP_NAN.sub("NaN", text))
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
