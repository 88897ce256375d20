"""Counts and hashes the rows of Arrow tables, for datasets that are too large to hold in memory."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

MAX_PARTIAL_COUNTS = 64  # tables of counts that are held before they are added up
NULL_HASH = np.uint64(1)


class Tally:
    """Counts rows by key over a stream of tables. Its memory grows with the keys, and not with the rows."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = list(keys)
        self._partial_counts: list[pa.Table] = []

    def add(self, table: pa.Table) -> None:
        counts = table.select(self.keys).unify_dictionaries().group_by(self.keys).aggregate([([], "count_all")])
        # Each table has its own dictionaries, so the keys are decoded before counts meet.
        columns = [_decoded(column) for column in counts.columns]
        self._partial_counts.append(pa.table(columns, [*self.keys, "rows"]))
        if len(self._partial_counts) > MAX_PARTIAL_COUNTS:
            self._partial_counts = [self._total()]

    def frame(self) -> pd.DataFrame:
        """Returns a row for each key, in order, with its count in the column `rows`."""
        if not self._partial_counts:
            return pd.DataFrame(columns=[*self.keys, "rows"])
        return self._total().sort_by([(key, "ascending") for key in self.keys]).to_pandas()

    def _total(self) -> pa.Table:
        summed = pa.concat_tables(self._partial_counts).group_by(self.keys).aggregate([("rows", "sum")])
        return summed.rename_columns([*self.keys, "rows"])


def row_hashes(table: pa.Table, columns: Sequence[str], seed: int | np.ndarray = 0) -> np.ndarray:
    """Returns 64 bits for each row, which depend only on its values in these columns and on the seed.

    The seed is one number, or one for each row, such as the hashes of other columns.
    """
    hashes = np.full(len(table), seed, np.uint64)
    for name in columns:
        hashes = pd.util.hash_array(hashes) ^ _value_hashes(table[name])
    return pd.util.hash_array(hashes)


def _value_hashes(column: pa.ChunkedArray) -> np.ndarray:
    """Hashes each distinct value once, since most columns repeat a few long strings."""
    encoded = column.combine_chunks().dictionary_encode()
    values = encoded.dictionary
    if pa.types.is_timestamp(values.type):
        values = values.cast(pa.int64())
    distinct_hashes = pd.util.hash_array(values.to_numpy(zero_copy_only=False), categorize=False)
    null_position = len(distinct_hashes)
    return np.append(distinct_hashes, NULL_HASH)[encoded.indices.fill_null(null_position).to_numpy()]


def _decoded(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
