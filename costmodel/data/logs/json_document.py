"""One JSON object with a long list of records in it, which a tuner that was stopped leaves unfinished."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

RECORD_KEYS = {"cache": "{", "results": "["}
GAP = re.compile(r"[\s,:]*")


@dataclass
class Document:
    header: dict[str, Any] = field(default_factory=dict)
    records_key: str | None = None
    records: list[Any] = field(default_factory=list)
    torn_at: int | None = None  # the character at which the first incomplete part starts


def parse_document(text: str) -> Document:
    document, decoder = Document(), json.JSONDecoder()
    at = whole_until = text.index("{") + 1

    def peek() -> str:
        nonlocal at
        at = GAP.match(text, at).end()  # type: ignore[union-attr]
        return text[at]

    def value() -> Any:
        nonlocal at
        peek()
        parsed, at = decoder.raw_decode(text, at)
        return parsed

    try:
        while peek() != "}":
            key = value()
            if peek() != RECORD_KEYS.get(key):
                document.header[key] = value()
                continue
            document.records_key, keyed, at = key, peek() == "{", at + 1
            while peek() not in "}]":
                whole_until = at
                if keyed:
                    value()
                document.records.append(value())
                whole_until = at
            at += 1
    except (ValueError, IndexError, TypeError, RecursionError):
        document.torn_at = whole_until
    return document
