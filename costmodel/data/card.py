"""A dataset's card: its owner's notes, then tables counted from the rows."""

import re
from pathlib import Path

import pandas as pd

from collectors.files import write_text
from costmodel.data.summary import Summary

CARD_FILE = "_CARD.md"  # without the underscore, Parquet readers would take it for a shard
MARKER = "<!-- `costmodel dataset card` rewrites what follows. Write notes above this line. -->"


def write_card(folder: Path, summary: Summary) -> Path:
    path = folder / CARD_FILE
    notes = (
        path.read_text(encoding="utf-8").partition(MARKER)[0] if path.exists() else f"# {_text(folder.resolve().name)}"
    )
    sections = [notes.rstrip(), MARKER, f"{summary.rows:,} records in {summary.size_bytes / 1e6:.1f} MB."]
    sections += [f"Note: {_text(mixture)}." for mixture in summary.mixtures()]
    sections += [f"## {title}\n\n{markdown_table(table)}" for title, table in summary.tables().items()]
    write_text(path, "\n\n".join(sections) + "\n")
    return path


def markdown_table(table: pd.DataFrame) -> str:
    lines = [
        map(_text, table.columns),
        ["---"] * table.shape[1],
        *(map(_text, row) for row in table.itertuples(index=False)),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(value: object) -> str:
    """Names come from users, and must not become markup."""
    return "" if pd.isna(value) else re.sub(r"([\\`*|<>\[\]&]|\b_|_\b)", r"\\\1", " ".join(str(value).split()))
