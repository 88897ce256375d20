"""Which compilers a cache's binaries came from, so that a host without one can still find them.

A note says that a host of this architecture and C library had that version. Such a host took the version's binaries for
its own, so another like it can.
"""

import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

from collectors import compilers
from collectors.errors import DeviceError
from collectors.files import digest, write_text


def usable_versions(binaries: Path, language: str) -> list[str]:
    """The compiler versions whose binaries in this folder may be used, in a fixed order.

    If the host has a compiler that is its version alone, which is noted for others.
    """
    compiler = compilers.command(language)
    notes = binaries / "compilers" / digest([compiler, _host_kind()])
    try:
        version = compilers.version(compiler)
    except DeviceError:
        return _noted_versions(notes)
    note = notes / f"{digest(version)}.txt"
    with suppress(OSError):  # storing a binary warns of a folder that cannot be written
        if not note.exists():
            write_text(note, version)
    return [version]


def _noted_versions(notes: Path) -> list[str]:
    versions = []
    for note in notes.glob("*.txt"):
        with suppress(OSError, ValueError):
            versions.append(note.read_text(encoding="utf-8"))
    return sorted(versions, reverse=True)


@cache
def _host_kind() -> tuple[str, ...]:
    return platform.machine(), *platform.libc_ver()
