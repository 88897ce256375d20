"""The files that a user's kernel is built from besides its source, so that editing one never leaves a stale binary."""

import os
import re
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)
FOLDER_OPTION = re.compile(r"(?:-I|-isystem|-iquote|--include-path=?)(.*)")
FILE_OPTION = re.compile(r"(?:-include|--pre-include=?)?(.*)")  # a bare path is another source, or a library
MAX_CACHED_FILES = 1024


class IncludedFiles:
    """The files that a source includes or its options name, and those that these include.

    The compiler's own headers are left out, since its version stands for them.
    """

    def __init__(self, source: str, options: Sequence[str]) -> None:
        self._folders = list(_include_folders(options))
        self._named = list(_named_files(options))
        self._names = INCLUDE.findall(source)

    def checksums(self) -> list[int]:
        """Of the files as they are now."""
        waiting = [*self._named, *_found(self._names, self._folders)]
        checksums: dict[Path, int] = {}
        while waiting:
            path = waiting.pop().resolve()
            if path not in checksums:
                status = path.stat()
                checksums[path], names = _scan(path, (status.st_ino, status.st_size, status.st_ctime_ns))
                waiting += _found(names, [path.parent, *self._folders])
        return list(checksums.values())


def _include_folders(options: Sequence[str]) -> Iterator[Path]:
    for option, following in zip(options, [*options[1:], ""], strict=False):
        if match := FOLDER_OPTION.fullmatch(option):
            yield Path(match[1] or following)


def _named_files(options: Sequence[str]) -> Iterator[Path]:
    for option in options:
        match = FILE_OPTION.fullmatch(option)
        if match and os.path.isfile(match[1]):  # noqa: PTH113, since Path's own method raises for a long option
            yield Path(match[1])


def _found(names: Sequence[str], folders: Sequence[Path]) -> Iterator[Path]:
    """Every file that one of these names could mean, whichever the compiler prefers."""
    for name in names:
        candidates = [Path(name)] if Path(name).is_absolute() else [folder / name for folder in folders]
        yield from filter(os.path.isfile, candidates)


@lru_cache(MAX_CACHED_FILES)
def _scan(path: Path, stamp: tuple[int, ...]) -> tuple[int, list[str]]:
    """A file's checksum, and the names that it includes. The stamp changes with the file."""
    contents = path.read_bytes()
    return zlib.crc32(contents), INCLUDE.findall(contents.decode(errors="replace"))
