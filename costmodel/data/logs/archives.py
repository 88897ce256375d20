"""Every file under a path: through folders, archives and compression. Nothing is extracted to disk."""

import bz2
import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
READ_ERRORS = (EOFError, OSError, lzma.LZMAError, zlib.error, tarfile.TarError, zipfile.BadZipFile)
DEEPEST_NESTING = 4


@dataclass(frozen=True)
class LogFile:
    place: PurePosixPath  # from the source's own name down, archives included
    container: str  # the archive or folder that it came in
    stream: IO[bytes]


Complain = Callable[[object, str], None]  # where, and what is wrong


def log_files(source: Path, complain: Complain) -> Iterator[LogFile]:
    source = source.resolve()
    for path in sorted(source.rglob("*")) if source.is_dir() else [source]:
        place = PurePosixPath(path.relative_to(source.parent))
        if path.is_file() and (path == source or not path.name.startswith(".")):
            with path.open("rb") as stream:
                yield from _unwrapped(LogFile(place, path.parent.name, stream), path.name.lower(), 0, complain)


def _unwrapped(file: LogFile, name: str, depth: int, complain: Complain) -> Iterator[LogFile]:
    """`name` is the file's, less the suffixes that have been undone."""
    stem, suffix = (
        PurePosixPath(name.replace(".tgz", ".tar.gz")).stem,
        PurePosixPath(name.replace(".tgz", ".gz")).suffix,
    )
    if suffix not in (*DECOMPRESSORS, ".tar", ".zip"):
        yield file
    elif depth == DEEPEST_NESTING:
        complain(file.place, f"is packed more than {DEEPEST_NESTING} times over, and was not read")
    elif suffix in DECOMPRESSORS:
        yield from _unwrapped(
            LogFile(file.place, file.container, DECOMPRESSORS[suffix](file.stream)), stem, depth + 1, complain
        )
    else:
        try:
            for member, stream in (_tar_members if suffix == ".tar" else _zip_members)(file.stream):
                inner = LogFile(file.place / member.lstrip("/"), stem, stream)
                if not inner.place.name.startswith("."):
                    yield from _unwrapped(inner, inner.place.name.lower(), depth + 1, complain)
        except READ_ERRORS as error:
            complain(file.place, f"is cut short or damaged ({error}); the files before that were read")


def _tar_members(stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            if member.isfile() and (content := archive.extractfile(member)):
                yield member.name, content


def _zip_members(stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                with archive.open(member) as content:
                    yield member.filename, content
