"""Swaps one set of a dataset's shards for another, so that a kill at any moment loses no row.

The new shards are first written under hidden names. Then a journal lists the old and the new ones, and from that
moment readers see the new ones. Whoever next opens the dataset for writing finishes a swap that was interrupted.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from collectors.errors import DatasetError
from collectors.files import write_text

JOURNAL_FILE = "_replacing.json"
STAGING_LIST = ".locks/staging"  # the staged shards, listed before they are written
STAGED_PREFIX = "_staged-"
SHARD_NAME = re.compile(r"[^._/\0][^/\0]*\.parquet")


@dataclass(frozen=True)
class Swap:
    old: list[str]  # the names of the shards that go
    new: list[str]  # the names that the staged shards will take

    def visible_names(self, present: set[str]) -> set[str]:
        """Returns the files that hold the dataset's rows, given the shards that are present halfway through."""
        still_staged = {STAGED_PREFIX + name for name in self.new if name not in present}
        return (present - set(self.old)) | still_staged


@contextmanager
def swapping(folder: Path, old: Sequence[Path], new_names: Sequence[str]) -> Iterator[list[Path]]:
    """Yields the paths at which to stage the new shards. If the block ends well, they replace the old ones.

    The caller must have the dataset to itself.
    """
    _discard_staged(folder)
    write_text(folder / STAGING_LIST, "\n".join(new_names))
    try:
        yield [folder / (STAGED_PREFIX + name) for name in new_names]
        write_text(folder / JOURNAL_FILE, json.dumps({"old": [path.name for path in old], "new": list(new_names)}))
        finish_swap(folder)
    finally:
        if not (folder / JOURNAL_FILE).exists():  # or else the staged shards are the dataset now
            _discard_staged(folder)


def pending_swap(folder: Path) -> Swap | None:
    """Returns the swap that the folder's journal describes, if it has one. Raises if that cannot be carried out."""
    path = folder / JOURNAL_FILE
    try:
        swap = Swap(**json.loads(path.read_bytes()))
        is_sound = _is_sound(swap, folder)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, TypeError, RecursionError, IsADirectoryError):
        is_sound = False
    if not is_sound:
        raise DatasetError(
            f"{path} is damaged, or is not the journal of a merge. Move it away, take {STAGED_PREFIX} off the name "
            "of any shard that has it, and run `costmodel dataset compact`, which keeps each row once"
        )
    return swap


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


def _is_sound(swap: Swap, folder: Path) -> bool:
    """Whether a swap names only shards, and removes none without having all that replace them."""
    if not isinstance(swap.old, list) or not isinstance(swap.new, list):
        return False
    if not all(SHARD_NAME.fullmatch(name) for name in swap.old + swap.new) or set(swap.old) & set(swap.new):
        return False
    if not swap.new:
        return not swap.old
    # In this order, since a writer may be renaming them.
    return all((folder / (STAGED_PREFIX + name)).exists() or (folder / name).exists() for name in swap.new)


def _discard_staged(folder: Path) -> None:
    """Removes the shards of a swap that never reached its journal. Only the files that it listed are ours."""
    listing = folder / STAGING_LIST
    if not listing.exists():
        return
    for name in listing.read_text(encoding="utf-8", errors="replace").splitlines():
        if SHARD_NAME.fullmatch(name):
            (folder / (STAGED_PREFIX + name)).unlink(missing_ok=True)
    listing.unlink()
