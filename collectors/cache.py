"""Keeps the cache folder within its size limit, and work going when the folder cannot be written."""

import atexit
import math
import os
import re
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

LIMIT_VARIABLE = "COSTMODEL_CACHE_GB"
DEFAULT_LIMIT_GB = 4.0
# The folders whose entries can be made again, the cheapest first. Adapted models and records are never removed.
EVICTABLE = ("binaries", "choices", "comparisons", "shapes", "results", "winners")
ENTRY_NAME = re.compile(r"[0-9a-f]{24,32}(-\w+-\d+)?\.(so|cubin|json)|\.[0-9a-f]{32}\.tmp")
MIN_AGE_S = 600  # an entry that was used more recently may be about to be loaded by another process
TRIM_INTERVAL_S = 600
TRIM_STAMP = ".trimmed"


class CacheWarning(UserWarning):
    """Something could not be stored, so it will have to be computed again."""


def warn_unwritable(folder: Path, error: OSError, consequence: str) -> None:
    warnings.warn(
        f"cannot write to {folder} ({error.strerror or error}), so {consequence}; free some space there, or set "
        "COSTMODEL_CACHE to a folder that can be written",
        CacheWarning,
        stacklevel=1,
    )


def write_or_divert(folder: Path, write: Callable[[Path], None]) -> Path:
    """Writes the result of long work in the folder, or in a new temporary one if that fails. Returns which."""
    try:
        write(folder)
    except OSError as error:
        spare = Path(tempfile.mkdtemp(prefix="costmodel-"))
        write(spare)
        warn_unwritable(folder, error, f"what belongs there is in {spare}")
        return spare
    return folder


@cache
def process_folder() -> Path:
    """A temporary folder that lasts as long as this process."""
    folder = tempfile.mkdtemp(prefix="costmodel-")
    owner = os.getpid()

    def remove() -> None:
        if os.getpid() == owner:  # a forked child shares it
            shutil.rmtree(folder, ignore_errors=True)

    atexit.register(remove)
    return Path(folder)


def has_process_folder() -> bool:
    return process_folder.cache_info().currsize > 0


def mark_used(path: Path) -> None:
    """Entries are evicted by the time of their last use."""
    with suppress(OSError):
        os.utime(path)


def trim_cache(folder: Path) -> None:
    """Removes the least recently used entries beyond the size limit. It looks only every few minutes."""
    limit_bytes = _limit_bytes()
    now = time.time()
    stamp = folder / TRIM_STAMP
    with suppress(OSError):
        if now - stamp.stat().st_mtime < TRIM_INTERVAL_S:
            return
    try:
        stamp.touch()
    except OSError:
        return
    entries = [entry for table in EVICTABLE for entry in sorted(_entries(folder / table))]
    excess_bytes = sum(size for _, size, _ in entries) - limit_bytes
    for used_at, size, path in entries:
        if excess_bytes <= 0:
            break
        if now - used_at >= MIN_AGE_S:
            with suppress(OSError):
                path.unlink()
            excess_bytes -= size


def _entries(table: Path) -> Iterator[tuple[float, int, Path]]:
    """The time of last use, the size and the path of each file that costmodel wrote there."""
    for parent, _, names in os.walk(table):
        for name in filter(ENTRY_NAME.fullmatch, names):
            with suppress(OSError):  # another process has just removed it
                path = Path(parent, name)
                status = path.stat()
                yield status.st_mtime, status.st_size, path


def _limit_bytes() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GB)
    try:
        limit_gb = float(text)
    except ValueError:
        limit_gb = math.nan
    if not limit_gb >= 0:
        warnings.warn(f"{LIMIT_VARIABLE} is {text!r}, which is no size, so the cache has no limit", stacklevel=1)
        return math.inf
    return limit_gb * 1e9
