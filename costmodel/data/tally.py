"""Counts by key over a stream of tables, in memory that grows with the keys and not with the rows."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

MOST_PARTS = 64


class Tally:
    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = list(keys)
        self._parts: list[pa.Table] = []

    def add(self, table: pa.Table) -> None:
        counted = table.select(self.keys).unify_dictionaries().group_by(self.keys).aggregate([([], "count_all")])
        # Each table has its own dictionaries, so the keys are spelt out before parts meet.
        columns = [c.cast(c.type.value_type) if pa.types.is_dictionary(c.type) else c for c in counted.columns]
        self._parts.append(pa.table(columns, [*self.keys, "rows"]))
        if len(self._parts) > MOST_PARTS:
            self._merge()

    def frame(self) -> pd.DataFrame:
        """A row for each key, with its count in `rows`."""
        if not self._parts:
            return pd.DataFrame(columns=[*self.keys, "rows"])
        self._merge()
        return self._parts[0].sort_by([(key, "ascending") for key in self.keys]).to_pandas()

    def _merge(self) -> None:
        summed = pa.concat_tables(self._parts).group_by(self.keys).aggregate([("rows", "sum")])
        self._parts = [summed.rename_columns([*self.keys, "rows"])]


def row_hashes(table: pa.Table, columns: Sequence[str], seed: int | np.ndarray = 0) -> np.ndarray:
    """64 bits for each row, which depend only on the seed (or its own seed) and its values in these columns."""
    hashes = np.full(len(table), seed, np.uint64)
    for name in columns:
        coded = table[name].combine_chunks().dictionary_encode()
        values = coded.dictionary.cast(pa.int64()) if pa.types.is_timestamp(coded.type.value_type) else coded.dictionary
        of_value = np.append(pd.util.hash_array(values.to_numpy(zero_copy_only=False), categorize=False), np.uint64(1))
        hashes = pd.util.hash_array(hashes) ^ of_value[coded.indices.fill_null(-1).to_numpy()]
    return pd.util.hash_array(hashes)
