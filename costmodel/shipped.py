"""Finds the folders that ship with the package: inside it once installed, beside it in a checkout."""

from pathlib import Path


def shipped(name: str) -> Path:
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name
