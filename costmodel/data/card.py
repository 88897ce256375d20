"""A dataset's card: its owner's notes, then tables counted from the rows."""

import re
from pathlib import Path

import pandas as pd

from collectors.errors import DatasetError
from collectors.files import write_text
from costmodel.data.summary import Summary

CARD_FILE = "_CARD.md"  # without the underscore, Parquet readers would take it for a shard
MARKER = "<!-- `costmodel dataset card` rewrites what follows. Write notes above this line. -->"
MARKUP = re.compile(r"([\\`*|<>\[\]&]|\b_|_\b)")


def write_card(folder: Path, summary: Summary) -> Path:
    """Writes the card into the dataset's folder, keeping the notes above the marker. Returns its path."""
    path = folder / CARD_FILE
    if path.exists():
        try:
            notes = path.read_text(encoding="utf-8").partition(MARKER)[0]
        except UnicodeDecodeError:
            raise DatasetError(f"{path} is not UTF-8, so its notes cannot be kept; save it as UTF-8") from None
    else:
        notes = f"# {_escaped(folder.resolve().name)}"
    sections = [notes.rstrip(), MARKER, f"{summary.rows:,} records in {summary.size_bytes / 1e6:.1f} MB."]
    sections += [f"Note: {_escaped(mixture)}." for mixture in summary.mixtures()]
    sections += [f"## {title}\n\n{markdown_table(table)}" for title, table in summary.tables().items()]
    write_text(path, "\n\n".join(sections) + "\n")
    return path


def markdown_table(table: pd.DataFrame) -> str:
    """Formats a table as Markdown, with its cells escaped."""
    rule = ["---"] * len(table.columns)
    lines = [table.columns, rule, *table.itertuples(index=False)]
    return "\n".join(f"| {' | '.join(map(_escaped, cells))} |" for cells in lines)


def _escaped(value: object) -> str:
    """Returns a value as one line of text. Names come from users, and must not become markup."""
    if pd.isna(value):
        return ""
    one_line = " ".join(str(value).split())
    return MARKUP.sub(r"\\\1", one_line)
