"""Adds new measurements to a dataset without losing them when its folder cannot be written."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from collectors.cache import write_or_divert
from collectors.shards import list_shards
from costmodel.data.merging import adding_to


@dataclass
class NewRecords:
    staging: Path  # an empty dataset, to write them in
    folder: Path  # where they are once the block has ended


@contextmanager
def recording_to(folder: Path) -> Iterator[NewRecords]:
    """However the block ends, its records are added to `folder`, or with a warning to a temporary one."""
    with tempfile.TemporaryDirectory() as staging:

        def add(dataset: Path) -> None:
            with adding_to(dataset) as fresh:
                shutil.copytree(staging, fresh, dirs_exist_ok=True)

        records = NewRecords(Path(staging), folder)
        try:
            yield records
        finally:
            if list_shards(records.staging):
                records.folder = write_or_divert(folder, add)
