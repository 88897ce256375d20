"""A file that may be a log, and where it was found."""

from dataclasses import dataclass
from functools import cached_property
from io import BufferedReader
from pathlib import Path, PurePosixPath

HEAD_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class LogFile:
    stream: BufferedReader  # at its start, with a buffer of HEAD_BYTES
    place: str  # as messages and `origin` name it: from the source's own name down, through any archives
    location: PurePosixPath  # its absolute path, were every archive unpacked into a folder of the archive's name
    archive: PurePosixPath | None  # the location of the innermost archive that holds it
    disk_path: Path  # the file on disk that is it, or holds it

    @cached_property
    def head(self) -> bytes:
        """Its first bytes, by which formats recognise it. Looking at them does not move the stream."""
        return self.stream.peek(HEAD_BYTES)


def printable(text: str) -> str:
    """Escapes lone surrogates, which file names and JSON strings may hold but Parquet cannot store."""
    return text.encode(errors="backslashreplace").decode()
