"""Walks every file under a path, through folders, archives and compression, which are known by their first bytes."""

import bz2
import copy
import gzip
import io
import lzma
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import IO, Any

import pyarrow as pa

from costmodel.data.logs.log_file import HEAD_BYTES, LogFile, printable
from costmodel.data.logs.report import ImportReport

MAX_NESTING = 4
# A file may unpack to FREE_BYTES, plus MAX_RATIO times the part of it that has been read. More is taken for a bomb.
FREE_BYTES = 16 << 20
MAX_RATIO = 500
READ_BYTES = 8 << 10  # small, since zipfile unpacks all that this many bytes of LZMA hold

DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"\x5d\x00\x00": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda stream: pa.CompressedInputStream(stream, "zstd"),
    b"\x04\x22\x4d\x18": lambda stream: pa.CompressedInputStream(stream, "lz4"),
}
UNSUPPORTED_PACKINGS = {b"7z\xbc\xaf\x27\x1c": "7-Zip", b"Rar!\x1a": "RAR", b"\x1f\x9d": "compress", b"LZIP": "lzip"}
ZIP_MAGIC = b"PK\x03\x04"
ZIP_ENCRYPTED_FLAG = 1
ZIP_METHODS = {9: "Deflate64", 93: "Zstandard", 95: "xz", 98: "PPMd"}  # names for some that zipfile cannot read
TAR_MAGIC = b"ustar"
TAR_MAGIC_OFFSET = 257
PACKING_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".lzma", ".zst", ".zstd", ".lz4", ".tar", ".zip")
COMPRESSED_TAR_SUFFIXES = (".tgz", ".taz", ".tbz", ".tbz2", ".tb2", ".txz", ".tlz", ".tzst")
# What the standard library and Arrow raise for a damaged archive.
READ_ERRORS = (
    EOFError,
    OSError,
    ValueError,
    OverflowError,
    NotImplementedError,
    RecursionError,
    MemoryError,
    lzma.LZMAError,
    zlib.error,
    tarfile.TarError,
    zipfile.BadZipFile,
)


class Bomb(Exception):
    """A file unpacks to far more than any log does. It is none of READ_ERRORS, so it ends the whole import."""


def log_files(source: Path, report: ImportReport) -> Iterator[LogFile]:
    """Yields each file in or under `source`, unpacked. Its stream can be read until the next is asked for."""
    source = source.resolve()
    paths = sorted(path for path in source.rglob("*") if _is_wanted(path.name)) if source.is_dir() else [source]
    for path in paths:
        yield from _files_in(path, str(path.relative_to(source.parent)), report, open_archives=True)


def files_around(file: LogFile) -> Iterator[LogFile]:
    """Yields anew every file of the archive that holds `file`, or else of its folder."""
    unheard = ImportReport()  # the import reports these files' problems when it reaches them itself
    if file.archive is not None:
        yield from _files_in(file.disk_path, file.disk_path.name, unheard, open_archives=True)
        return
    for path in sorted(file.disk_path.parent.iterdir()):
        if _is_wanted(path.name):
            yield from _files_in(path, path.name, unheard, open_archives=False)


def _is_wanted(name: str) -> bool:
    """Hidden files are not, and neither are a dataset's shards, which may lie among the logs."""
    is_shard = name.endswith(".parquet") and not name.endswith("_perf.parquet")  # as aiconfigurator names its tables
    return not name.startswith(".") and not is_shard


def _files_in(path: Path, place: str, report: ImportReport, *, open_archives: bool) -> Iterator[LogFile]:
    if not path.is_file():
        return
    try:
        stream: io.BufferedReader = io.BufferedReader(io.FileIO(path), HEAD_BYTES)
    except OSError as error:
        report.complain(place, f"cannot be opened ({error.strerror})")
        return
    with stream:
        file = LogFile(
            stream=stream, place=printable(place), location=PurePosixPath(path), archive=None, disk_path=path
        )
        yield from _Unpacker(stream, report, open_archives).files(file, depth=0)


class _Unpacker:
    """Unpacks one file on disk, layer by layer, and counts how much comes out."""

    def __init__(self, on_disk: IO[bytes], report: ImportReport, open_archives: bool) -> None:
        self._on_disk = on_disk
        self._report = report
        self._open_archives = open_archives
        self._bytes_at_depth: Counter[int] = Counter()

    def files(self, file: LogFile, depth: int) -> Iterator[LogFile]:
        """Yields the file itself if it is not packed, or else what it holds."""
        for magic, packing in UNSUPPORTED_PACKINGS.items():
            if file.head.startswith(magic):
                self._report.complain(file.place, f"is packed with {packing}, which cannot be read; unpack it first")
                return
        decompress = next((open_ for magic, open_ in DECOMPRESSORS.items() if file.head.startswith(magic)), None)
        suffix = file.location.suffix.lower()
        is_tar = file.head.startswith(TAR_MAGIC, TAR_MAGIC_OFFSET) or suffix == ".tar"
        is_zip = file.head.startswith(ZIP_MAGIC) or suffix == ".zip"
        if not (decompress or is_tar or is_zip):
            yield file
        elif depth == MAX_NESTING:
            self._report.complain(file.place, f"is packed more than {MAX_NESTING} times over, and was not read")
        elif decompress:
            stream = self._guarded(decompress(file.stream), file.place, depth)
            yield from self.files(replace(file, stream=stream, location=_unpacked(file.location)), depth + 1)
        elif self._open_archives:
            members = self._zip_members(file, depth) if is_zip else _tar_members(file.stream)
            yield from self._files_of_archive(file, members, depth)

    def _files_of_archive(self, archive: LogFile, members: Iterator[tuple[str, Any]], depth: int) -> Iterator[LogFile]:
        folder = _unpacked(archive.location)
        try:
            for name, content in members:
                member = PurePosixPath(name.lstrip("/"))
                if _is_wanted(member.name):
                    place = printable(f"{archive.place}/{member}")
                    stream = self._guarded(content, place, depth)
                    file = replace(archive, stream=stream, place=place, location=folder / member, archive=folder)
                    yield from self.files(file, depth + 1)
        except READ_ERRORS as error:
            self._report.complain(archive.place, f"is cut short or damaged ({error}); the files before that were read")

    def _zip_members(self, file: LogFile, depth: int) -> Iterator[tuple[str, Any]]:
        with tempfile.TemporaryFile() as spool:
            # A zip's index is at its end, and only a file on disk can be read out of order.
            if depth > 0:
                shutil.copyfileobj(file.stream, spool)
            with zipfile.ZipFile(spool if depth > 0 else self._on_disk) as archive:
                for member in sorted(archive.infolist(), key=lambda member: member.header_offset):
                    if member.filename.endswith("/"):
                        continue
                    try:
                        yield member.filename, _open_zip_member(archive, member)
                    except NotImplementedError as cause:
                        self._report.complain(f"{file.place}/{member.filename}", f"{cause}; unpack it first")

    def _guarded(self, unpacked: Any, place: str, depth: int) -> io.BufferedReader:
        def count(size: int) -> None:
            self._bytes_at_depth[depth] += size
            if self._bytes_at_depth[depth] > FREE_BYTES + MAX_RATIO * self._on_disk.tell():
                raise Bomb(f"{place} unpacks to over {MAX_RATIO} times its size")

        return io.BufferedReader(_GuardedStream(unpacked, place, count, self._report), HEAD_BYTES)


class _GuardedStream(io.RawIOBase):
    """Passes on unpacked bytes and has them counted. At any damage it complains, and ends as a cut file does."""

    def __init__(self, unpacked: Any, place: str, count: Callable[[int], None], report: ImportReport) -> None:
        self._unpacked = unpacked
        self._place = place
        self._count = count
        self._report = report
        self._position = 0
        self._damaged = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer) and (piece := self._next_piece(min(READ_BYTES, len(buffer) - filled))):
            buffer[filled : filled + len(piece)] = piece
            filled += len(piece)
        return filled

    def _next_piece(self, size: int) -> bytes:
        if self._damaged:
            return b""
        try:
            piece = self._unpacked.read1(size)
        except READ_ERRORS as error:
            self._report.complain(self._place, f"is cut short or damaged after {self._position:,} bytes ({error})")
            self._damaged = True
            return b""
        self._position += len(piece)
        self._count(len(piece))
        return piece


def _tar_members(stream: IO[bytes]) -> Iterator[tuple[str, Any]]:
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            if member.isfile():
                yield member.name, archive.extractfile(member)


def _open_zip_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    """Opens a member, or raises NotImplementedError with words that follow its name."""
    if member.flag_bits & ZIP_ENCRYPTED_FLAG:
        raise NotImplementedError("is encrypted")
    if member.compress_type == zipfile.ZIP_BZIP2:
        # zipfile would unpack gigabytes of bzip2 in one step, so it is asked for the packed bytes.
        packed = copy.copy(member)
        packed.compress_type = zipfile.ZIP_STORED
        packed.file_size = member.compress_size
        del packed.CRC  # which is that of the unpacked bytes; bzip2 has checksums of its own
        return bz2.open(archive.open(packed))
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA):
        method = ZIP_METHODS.get(member.compress_type, f"method {member.compress_type}")
        raise NotImplementedError(f"is compressed with {method}, which cannot be read")
    return archive.open(member)


def _unpacked(location: PurePosixPath) -> PurePosixPath:
    """Returns a file's location without the suffix of its outermost packing."""
    suffix = location.suffix.lower()
    if suffix in COMPRESSED_TAR_SUFFIXES:
        return location.with_suffix(".tar")
    if suffix in PACKING_SUFFIXES:
        return location.with_suffix("")
    return location
