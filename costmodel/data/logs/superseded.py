"""Finds the rows of a dataset that an import brings again, so that it can replace them.

A merge keeps a measurement once only if its names and status agree. They may not if an earlier release imported it,
if the logs have moved, or if the user has since given `device=`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from collectors.shards import list_shards
from costmodel.data.identity import TwinIndex
from costmodel.data.logs.device_names import DeviceNames
from costmodel.data.merging import RowMask
from costmodel.data.reading import scan
from costmodel.data.tally import Tally, row_hashes

CONTENT_COLUMNS = ["family", "schedule", "latency_us", "measured_at"]  # which every release reads alike
NAME_COLUMNS = ["task", "device"]
PLACE_COLUMNS = [*NAME_COLUMNS, "origin"]


class Names(NamedTuple):
    task: str
    device: str


def superseded_rows(fresh: Path, dataset: Path, devices: DeviceNames) -> RowMask | None:
    """Returns a function that marks the dataset's rows which the fresh ones replace, or None if there are none."""
    stored_shards = list_shards(dataset)
    fresh_shards = list_shards(fresh)
    pairs = list(_pairs_of_names(fresh_shards, stored_shards, devices)) if stored_shards else []
    if not pairs:
        return None
    fresh_rows = _hashed_rows(fresh_shards, (new.task for new, _ in pairs))
    stored_rows = _hashed_rows(stored_shards, (old.task for _, old in pairs))
    replaced = np.concatenate(
        [
            _same_measurements(fresh_rows[new], stored_file)
            for new, old in pairs
            for _, stored_file in stored_rows[old].groupby("origin", dropna=False)
        ]
    )
    if not len(replaced):
        return None
    return lambda table: np.isin(_row_ids(table, row_hashes(table, CONTENT_COLUMNS)), replaced)


def _pairs_of_names(fresh: list[Path], stored: list[Path], devices: DeviceNames) -> Iterator[tuple[Names, Names]]:
    """Yields each pair of fresh and stored names under which one log could be."""
    stored_devices = defaultdict(list)
    for task, device in _imported_names(stored):
        stored_devices[task].append(device)
    index = TwinIndex(stored_devices)
    for new in _imported_names(fresh):
        for task in index.twins_of(new.task):
            for device in stored_devices[task]:
                if devices.may_be_same(new.device, device):
                    yield new, Names(task, device)


def _same_measurements(fresh: pd.DataFrame, stored: pd.DataFrame) -> np.ndarray:
    """Returns the ids of the stored rows that the fresh ones repeat, if both are of one log."""
    # A row that is stored more often than it comes again stays, since replacing it would lose a repeat.
    times_fresh = stored["content"].map(fresh["content"].value_counts())
    times_stored = stored["content"].map(stored["content"].value_counts())
    repeated = stored[times_stored <= times_fresh]
    # Different logs can hold the same failure, but not the same timing.
    is_one_log = repeated["timed"].any() or len(repeated) == min(len(fresh), len(stored))
    return repeated["id"].to_numpy() if is_one_log else np.empty(0, np.uint64)


def _imported_names(shards: list[Path]) -> list[Names]:
    tally = Tally(NAME_COLUMNS)
    for table in scan(shards, [*NAME_COLUMNS, "timing"], coded=True):
        tally.add(table.filter(pc.field("timing") == "imported"))
    return [Names(row.task, row.device) for row in tally.frame().itertuples()]


def _hashed_rows(shards: list[Path], tasks: Iterable[str]) -> dict[Names, pd.DataFrame]:
    """Returns, for each task and device, its rows' hashes: `content` of the measurement, and `id` of its place too."""
    chunks = []
    for table in scan(shards, [*PLACE_COLUMNS, *CONTENT_COLUMNS], sorted(set(tasks))):
        content = row_hashes(table, CONTENT_COLUMNS)
        timed = table["latency_us"].is_valid().to_numpy()
        places = table.select(PLACE_COLUMNS).to_pandas()
        chunks.append(places.assign(content=content, id=_row_ids(table, content), timed=timed))
    groups = pd.concat(chunks, ignore_index=True).groupby(NAME_COLUMNS)
    return {Names(*names): rows for names, rows in groups}


def _row_ids(table: pa.Table, content: np.ndarray) -> np.ndarray:
    return row_hashes(table, PLACE_COLUMNS, seed=content)
