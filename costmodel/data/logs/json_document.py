"""Logs that are one JSON object: a header, and a long list of records that a stopped tuner leaves unfinished."""

import codecs
import json
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from costmodel.data.logs.log_file import LogFile
from costmodel.data.logs.records import converted
from costmodel.data.logs.report import ImportReport
from costmodel.data.logs.rows import Row

# The header may follow the records, so a document is held in memory.
MAX_DOCUMENT_BYTES = 512 << 20
MAX_ENTRIES = 2_000_000  # which bounds the time and memory that a document of tiny values takes
# An empty list takes 3 characters and 60 bytes of memory, so a large document must have text between its brackets.
MIN_CHARACTERS_PER_BRACKET = 8
COPY_BYTES = 1 << 20
SEPARATORS = re.compile(r"[\s,:]*")


@dataclass
class Document:
    header: dict[str, Any] = field(default_factory=dict)
    records: list[Any] = field(default_factory=list)


def opens_with(file: LogFile, pattern: re.Pattern[bytes]) -> bool:
    """Whether a file starts as a JSON object does, and has the pattern near its start."""
    is_object = file.head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")
    return is_object and pattern.search(file.head) is not None


def read_document(file: LogFile, records_key: str, report: ImportReport) -> Document:
    """Reads the records under `records_key`, and all else as the header. A cut file gives what is whole in it."""
    text = _text(file)
    if text is None:
        report.complain(file.place, f"is larger than {MAX_DOCUMENT_BYTES >> 20} MiB, and was not read")
        return Document()
    brackets = text.count("[") + text.count("{")
    if brackets > max(MAX_ENTRIES, len(text) // MIN_CHARACTERS_PER_BRACKET):
        report.complain(file.place, "holds little but brackets, and was not read")
        return Document()
    parser = _Parser(text)
    document = Document()
    try:
        parser.parse_into(document, records_key)
    except _TooManyEntries:
        report.complain(file.place, f"has more than {MAX_ENTRIES:,} records, and was not read")
        return Document()
    except (ValueError, IndexError, TypeError, RecursionError):
        line = text.count("\n", 0, parser.whole_until) + 1
        kept = f"the {len(document.records):,} whole records were kept"
        report.complain(file.place, f"has a torn tail from line {line}, character {parser.whole_until:,}; {kept}")
    else:
        if not document.records:
            report.complain(file.place, f"has no records under `{records_key}`")
        if not parser.at_end():
            report.complain(file.place, "has more text after its first JSON object, which was not read")
    return document


def document_rows(file: LogFile, document: Document, convert: Callable[[Any], Row], report: ImportReport) -> list[Row]:
    """Returns `convert(record)` for each record of a document, and reports those that lack what it needs."""

    def complain(numbers: str) -> None:
        report.complain(file.place, f"lacks needed fields in record {numbers}")

    return list(converted(enumerate(document.records, 1), convert, complain, report))


def _text(file: LogFile) -> str | None:
    """Returns a file's text, or None if it is too large. It waits on disk until its size is known."""
    with tempfile.TemporaryFile() as spool:
        while piece := file.stream.read(COPY_BYTES):
            spool.write(piece)
            if spool.tell() > MAX_DOCUMENT_BYTES:
                return None
        spool.seek(0)
        return spool.read().decode(errors="replace")


class _TooManyEntries(Exception):
    pass


class _Parser:
    """Steps through the outer object and its records, and leaves each value to Python's decoder."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._decoder = json.JSONDecoder()
        self._position = text.index("{") + 1
        self._entries = 0
        self.whole_until = self._position  # where the first record that is not whole starts

    def parse_into(self, document: Document, records_key: str) -> None:
        """Fills in the document as it goes, so that it keeps what came before an error."""
        while self._peek() != "}":
            self._count_entry()
            key = self._value()
            if key == records_key and self._peek() in "{[":
                self._parse_records(document.records)
            else:
                document.header[key] = self._value()
        self._position += 1

    def at_end(self) -> bool:
        return SEPARATORS.fullmatch(self._text, self._position) is not None

    def _parse_records(self, records: list[Any]) -> None:
        has_keys = self._peek() == "{"
        self._position += 1
        while self._peek() not in "}]":
            self._count_entry()
            self.whole_until = self._position
            if has_keys:
                self._value()
            records.append(self._value())
            self.whole_until = self._position
        self._position += 1

    def _count_entry(self) -> None:
        self._entries += 1
        if self._entries > MAX_ENTRIES:
            raise _TooManyEntries

    def _peek(self) -> str:
        """Skips separators and returns the next character. Raises IndexError at the end of the text."""
        separators = SEPARATORS.match(self._text, self._position)
        assert separators is not None  # the pattern matches nothing, too
        self._position = separators.end()
        return self._text[self._position]

    def _value(self) -> Any:
        self._peek()
        value, self._position = self._decoder.raw_decode(self._text, self._position)
        return value
