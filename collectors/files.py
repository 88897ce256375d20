"""Where things are kept, and writes and locks that survive a kill."""

import fcntl
import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def typed_path(path: str | os.PathLike[str]) -> Path:
    """Expands `~` as a shell does: `~results` stays as it is unless a user has that name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111, since Path's own method raises there


def cache_folder() -> Path:
    """Returns $COSTMODEL_CACHE, or else costmodel's folder in the user's cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "costmodel"
    return typed_path(os.environ.get("COSTMODEL_CACHE") or default).absolute()


def digest(key: object) -> str:
    """Returns a hash of any JSON value that can serve as a file name."""
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write to, which takes the place of `path` only once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Writes a file atomically, and makes its folder if there is none."""
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


@contextmanager
def locked(path: Path, *, wait: bool = True, shared: bool = False) -> Iterator[bool]:
    """Yields whether the lock is held. The system frees it when its holder dies, however that happens."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o666)  # other users' jobs take the same locks
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    if not wait:
        operation |= fcntl.LOCK_NB
    with path.open("r+b") as file:
        try:
            fcntl.flock(file, operation)
        except BlockingIOError:
            held = False
        else:
            held = True
        yield held
