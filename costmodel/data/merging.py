"""Merges datasets and compacts their shards, a bounded batch of tasks at a time."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from collectors.errors import DatasetError
from collectors.files import locked
from collectors.progress import Progress, silent
from collectors.schema import KEY, SCHEMA
from collectors.shards import (
    STAGED,
    DamagedShard,
    list_shards,
    new_name,
    opened_for_writing,
    replace_shards,
    write_shard,
)
from costmodel.data.reading import Dataset, scan, shards_of
from costmodel.data.tally import Tally, row_hashes

SHARD_ROWS = 500_000
SHARD_BYTES = 128 << 20
COMPRESSION_LEVEL = 3
PROGRAM = [name for name in KEY if name != "repeat"]


def merge(sources: Dataset, out: Path, progress: Progress = silent) -> int:
    """Adds the sources' rows to `out`, whose shards become few and sorted. Returns how many rows it then has.

    A measurement found twice is kept once. Another measurement of the same program becomes a further repeat.
    """
    added = shards_of(sources)
    with opened_for_writing(out, alone=True):
        old = list_shards(out)
        for leftover in (*out.glob(f"{STAGED}*"), *out.glob(".*.tmp")):  # of a merge or a job that was killed
            leftover.unlink()
        shards = [*old, *(shard for shard in added if shard.resolve().parent != out.resolve())]
        batches, staged, rows = list(task_batches(shards)), [], 0
        for shard in old:
            if extra := set(pq.read_schema(shard).names) - set(SCHEMA.names):
                raise DatasetError(
                    f"{shard} has columns of its own ({', '.join(sorted(extra))}), which rewriting would lose"
                )
        for tasks in batches:
            table = _reconciled(pa.concat_tables(_whole(shards, None, tasks)))
            staged.append(out / (STAGED + new_name()))
            write_shard(staged[-1], [table], COMPRESSION_LEVEL)
            rows += len(table)
            progress("Writing shards", len(staged), len(batches))
        replace_shards(out, old, staged)
    return rows


@contextmanager
def adding_to(out: Path) -> Iterator[Path]:
    """Yields an empty dataset, which is merged into `out` however the block ends. Several callers take turns."""
    with tempfile.TemporaryDirectory() as fresh:
        try:
            yield Path(fresh)
        finally:
            if list_shards(Path(fresh)):
                with locked(out / ".locks/adding"):
                    merge(fresh, out)


def _whole(shards: list[Path], columns: list[str] | None, tasks: list[str] | None = None) -> Iterator[pa.Table]:
    damaged: list[DamagedShard] = []
    yield from scan(shards, columns, tasks, damaged=damaged)
    if damaged:
        raise DatasetError(f"{damaged[0]}; nothing was changed. Move it out of the folder, or resume its job")


def task_batches(shards: list[Path]) -> Iterator[list[str]]:
    """The tasks in order, cut into lists whose rows fit in memory together."""
    tally = Tally(["task"])
    for table in _whole(shards, tally.keys):
        tally.add(table)
    counts = tally.frame()
    if counts["task"].isna().any():
        raise DatasetError("some rows have no task, so they cannot be merged; nothing was changed")
    groups = (footer.row_group(0) for footer in map(pq.read_metadata, shards) if footer.num_rows > 1000)
    row_bytes = max((group.total_byte_size / group.num_rows for group in groups), default=1)
    batch_rows = min(SHARD_ROWS, SHARD_BYTES // row_bytes)  # a list of schedule steps takes kilobytes
    for _, batch in counts.groupby((counts["rows"].cumsum() - counts["rows"]) // batch_rows):
        yield list(batch["task"])


def _reconciled(table: pa.Table) -> pa.Table:
    programs = row_hashes(table, PROGRAM)
    rows = pd.DataFrame(
        {
            "program": programs,
            "measurement": row_hashes(table, ["status", "latency_us", "probe_us", "measured_at"], programs),
            "repeat": table["repeat"].to_numpy(),
        }
    ).drop_duplicates()
    clashes = rows.duplicated(["program", "repeat"])
    rows = rows[~(clashes & rows["measurement"].isin(rows["measurement"][~clashes]))]  # renumbered by an earlier merge
    clashes = clashes[rows.index]
    following = rows.groupby("program")["repeat"].transform("max") + clashes.groupby(rows["program"]).cumsum()
    repeats = pa.array(rows["repeat"].where(~clashes, following), pa.int16())
    table = table.take(rows.index.to_numpy()).set_column(
        SCHEMA.get_field_index("repeat"), SCHEMA.field("repeat"), repeats
    )
    return table.sort_by([(name, "ascending") for name in KEY])
