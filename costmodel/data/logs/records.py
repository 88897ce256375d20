"""Turns a file's records into rows, and reports the records that cannot be turned."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from costmodel.data.logs.log_file import LogFile
from costmodel.data.logs.report import ImportReport
from costmodel.data.logs.rows import MALFORMED, Row, Unsupported

MAX_MALFORMED_IN_A_ROW = 10_000  # after which the rest of a file is taken to be no log
MAX_LISTED = 5


def converted(
    numbered_records: Iterable[tuple[int, Any]],
    convert: Callable[[Any], Row],
    complain: Callable[[str], None],
    report: ImportReport,
) -> Iterator[Row]:
    """Yields `convert(record)` for each record. Unsupported records are counted in the report.

    If any are malformed, `complain` is called at the end with their numbers, as text.
    """
    listed: list[int] = []
    malformed = 0
    in_a_row = 0
    for number, record in numbered_records:
        try:
            row = convert(record)
        except Unsupported as version:
            report.count_unsupported(str(version))
        except MALFORMED:
            malformed += 1
            in_a_row += 1
            if len(listed) < MAX_LISTED:
                listed.append(number)
            if in_a_row == MAX_MALFORMED_IN_A_ROW:
                break
        else:
            in_a_row = 0
            yield row
    if malformed:
        numbers = ", ".join(map(str, listed))
        if malformed > len(listed):
            numbers += f" and {malformed - len(listed):,} more"
        if in_a_row == MAX_MALFORMED_IN_A_ROW:
            numbers += ", and was read no further"
        complain(numbers)


def table_rows(
    file: LogFile, numbered_records: Iterable[tuple[int, Any]], convert: Callable[[Any], Row], report: ImportReport
) -> Iterator[Row]:
    """As `converted`, for the records of a table. The report is told the numbers of those that are malformed."""

    def complain(numbers: str) -> None:
        report.complain(file.place, f"has malformed rows: {numbers}")

    return converted(numbered_records, convert, complain, report)
