"""Merges datasets and compacts their shards, a bounded batch of tasks at a time."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from collectors.errors import DatasetError
from collectors.files import locked
from collectors.journal import swapping
from collectors.progress import Progress, silent
from collectors.schema import KEY, MAX_REPEAT, SCHEMA
from collectors.shards import DamagedShard, list_shards, new_name, opened_for_writing, write_shard
from costmodel.data.networks import add_networks, read_networks
from costmodel.data.reading import Dataset, enclosing_dataset, locate, scan, shards_of
from costmodel.data.tally import Tally, row_hashes

# A batch of tasks is held in memory and becomes one shard. It ends at the first task past either limit.
SHARD_ROWS = 500_000
SHARD_BYTES = 128 << 20  # before compression
MIN_ROWS_TO_GAUGE = 1000  # in a smaller shard, the dictionaries outweigh the rows
PROGRAM_KEY = [name for name in KEY if name != "repeat"]
MEASUREMENT_COLUMNS = ["status", "latency_us", "probe_us", "measured_at"]  # tell one program's measurements apart

RowMask = Callable[[pa.Table], np.ndarray]


def merge(sources: Dataset, out: Path, progress: Progress = silent, *, superseded: RowMask | None = None) -> int:
    """Adds the sources' rows to `out`, whose shards become few and sorted. Returns how many rows it then has.

    A measurement found twice is kept once. Another measurement of the same program becomes a further repeat.
    `superseded` marks the rows of `out` that the sources replace, which are dropped.
    """
    folder = enclosing_dataset(out, sources)
    if folder and folder != out.resolve():
        raise DatasetError(f"{out} is inside the dataset {folder}, of which pandas would take it for a part")
    added = [shard for shard in shards_of(sources) if shard.resolve().parent != out.resolve()]
    added_by_folder = [list(shards) for _, shards in itertools.groupby(added, lambda shard: shard.parent)]
    with opened_for_writing(out, alone=True):
        old = list_shards(out)
        batches = task_batches(old + added)
        _refuse_extra_columns(old)
        if not batches:
            return 0
        add_networks(out, read_networks([out, *locate(sources)]))
        row_count = 0
        with swapping(out, old, [new_name() for _ in batches]) as staged:
            for done, (tasks, path) in enumerate(zip(batches, staged, strict=True), 1):
                kept = list(_scan_undamaged(old, None, tasks))
                if superseded:
                    kept = [table.filter(~superseded(table)) for table in kept]
                brought = [list(_scan_undamaged(shards, None, tasks)) for shards in added_by_folder]
                table = _deduplicated([kept, *brought])
                write_shard(path, [table])
                row_count += len(table)
                progress("Writing shards", done, len(batches))
    return row_count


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


def task_batches(shards: list[Path]) -> list[list[str]]:
    """Returns the shards' tasks in order, cut into lists whose rows fit in memory together."""
    tally = Tally(["task"])
    for table in _scan_undamaged(shards, tally.keys):
        tally.add(table)
    counts = tally.frame()
    if counts["task"].isna().any():
        raise DatasetError("some rows have no task, so they cannot be merged; nothing was changed")
    batch_rows = min(SHARD_ROWS, SHARD_BYTES // _bytes_per_row(shards))
    rows_before = counts["rows"].cumsum() - counts["rows"]
    return [list(batch["task"]) for _, batch in counts.groupby(rows_before // batch_rows)]


def _bytes_per_row(shards: list[Path]) -> float:
    """Estimates the size of the largest rows. One that holds a list of schedule steps takes kilobytes."""
    footers = [pq.read_metadata(shard) for shard in shards]
    row_groups = [footer.row_group(0) for footer in footers if footer.num_rows > MIN_ROWS_TO_GAUGE]
    return max((group.total_byte_size / group.num_rows for group in row_groups), default=1)


def _scan_undamaged(
    shards: list[Path], columns: list[str] | None, tasks: list[str] | None = None
) -> Iterator[pa.Table]:
    """Scans the shards, and raises if any is damaged, since rewriting would lose what is left in it."""
    damaged: list[DamagedShard] = []
    yield from scan(shards, columns, tasks, damaged=damaged)
    if damaged:
        raise DatasetError(f"{damaged[0]}; nothing was changed. Move it out of the folder, or resume its job")


def _refuse_extra_columns(shards: list[Path]) -> None:
    for shard in shards:
        extra = sorted(set(pq.read_schema(shard).names) - set(SCHEMA.names))
        if extra:
            raise DatasetError(f"{shard} has columns of its own ({', '.join(extra)}), which rewriting would lose")


def _deduplicated(tables_by_source: list[list[pa.Table]]) -> pa.Table:
    """Returns the sources' rows sorted, with each measurement once, and with a repeat number of its own for each."""
    table = pa.concat_tables(itertools.chain.from_iterable(tables_by_source))
    source_sizes = [sum(map(len, tables)) for tables in tables_by_source]
    programs = row_hashes(table, PROGRAM_KEY)
    rows = pd.DataFrame(
        {
            "program": programs,
            "measurement": row_hashes(table, MEASUREMENT_COLUMNS, seed=programs),
            "repeat": table["repeat"].cast(pa.int64()).to_numpy(),
            "source": np.repeat(np.arange(len(source_sizes)), source_sizes),
        }
    ).drop_duplicates(["measurement", "repeat"])

    # Another source may hold a row whose number is taken, under the number that an earlier merge gave it.
    # Equal rows of one source are true repeats, such as two failures that have no timestamp.
    number_taken = rows.duplicated(["program", "repeat"])
    holders = rows[~number_taken].drop_duplicates("measurement").set_index("measurement")["source"]
    holder = rows["measurement"][number_taken].map(holders).reindex(rows.index)
    already_here = holder.notna() & (holder != rows["source"])
    rows = rows[~already_here]
    number_taken = number_taken[~already_here]

    last_number = rows.groupby("program")["repeat"].transform("max")
    next_number = last_number + number_taken.groupby(rows["program"]).cumsum()
    repeats = rows["repeat"].where(~number_taken, next_number)
    if repeats.max() > MAX_REPEAT:
        task = table["task"][repeats.idxmax()]
        raise DatasetError(f"a program of {task} would have more than {MAX_REPEAT + 1:,} repeats; nothing was changed")

    field = SCHEMA.field("repeat")
    table = table.take(rows.index.to_numpy())
    table = table.set_column(SCHEMA.get_field_index("repeat"), field, pa.array(repeats, field.type))
    return table.sort_by([(name, "ascending") for name in KEY])
