"""Swaps one set of a dataset's shards for another, so that a kill at any moment loses no row.

The new shards are first written under hidden names. Then a journal lists the old and the new ones, and from that
moment readers see the new ones. Whoever next opens the dataset for writing finishes a swap that was interrupted.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from collectors.files import write_text

JOURNAL_FILE = "_replacing.json"
STAGED_PREFIX = "_staged-"


@dataclass(frozen=True)
class Swap:
    old: list[str]  # the names of the shards that go
    new: list[str]  # the names that the staged shards will take

    def visible_names(self, present: set[str]) -> set[str]:
        """Returns the files that hold the dataset's rows, given the shards that are present halfway through."""
        still_staged = {STAGED_PREFIX + name for name in self.new if name not in present}
        return (present - set(self.old)) | still_staged


def replace_shards(folder: Path, old: Sequence[Path], staged: Sequence[Path]) -> None:
    """Swaps the old shards for the staged ones. Once the journal is written, a kill cannot undo the swap."""
    journal = {
        "old": [path.name for path in old],
        "new": [path.name.removeprefix(STAGED_PREFIX) for path in staged],
    }
    write_text(folder / JOURNAL_FILE, json.dumps(journal))
    finish_swap(folder)


def pending_swap(folder: Path) -> Swap | None:
    """Returns the swap that the folder's journal describes, if it has one."""
    if not (folder / JOURNAL_FILE).exists():
        return None
    journal = json.loads((folder / JOURNAL_FILE).read_text())
    return Swap(old=[Path(name).name for name in journal["old"]], new=[Path(name).name for name in journal["new"]])


def finish_swap(folder: Path) -> None:
    """Carries out whatever is left of the pending swap."""
    swap = pending_swap(folder)
    if swap is None:
        return
    for name in swap.new:
        staged = folder / (STAGED_PREFIX + name)
        if staged.exists():
            staged.rename(folder / name)
    for name in swap.old:
        (folder / name).unlink(missing_ok=True)
    (folder / JOURNAL_FILE).unlink()
