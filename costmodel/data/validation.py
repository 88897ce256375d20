"""Checks every row of a dataset, in one streaming pass."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from collectors.device import Device
from collectors.measurement import CacheMode, Status
from collectors.platforms import PLATFORMS
from collectors.progress import Progress, silent
from collectors.schema import KEY, UNKNOWN
from collectors.shards import DamagedShard
from costmodel.data.groups import LABEL_COLUMNS, labelled
from costmodel.data.reading import Dataset, scan
from costmodel.data.summary import summarise
from costmodel.data.tally import Tally, row_hashes

MEDIAN_TOLERANCE = 1e-4  # relative; latencies and raw timings are stored as float32
PROBE_BINS_PER_DOUBLING = 32  # the probe's times are counted in a logarithmic histogram
USUAL_PROBE_QUANTILE = 0.25


@dataclass(frozen=True)
class Findings:
    rows: int
    faults: list[str]  # the dataset is unsound
    notes: list[str]  # it is sound, but take care


def validate(dataset: Dataset, progress: Progress = silent) -> Findings:
    """Checks the shards' checksums and every row. Only a dataset without faults gets notes."""
    damaged: list[DamagedShard] = []
    violations: Counter[str] = Counter()
    key_hashes = [np.empty(0, np.uint64)]
    probes = Tally(["device", "bin"])
    for table in scan(dataset, damaged=damaged, coded=True, progress=progress):
        for rule, violated in _violations(table):
            violations[rule] += int(np.sum(violated))
        key_hashes.append(row_hashes(table, KEY))
        probes.add(_probe_bins(table))
    keys = np.concatenate(key_hashes)
    keys.sort()
    violations["repeat the program and repeat number of another row"] = int((keys[1:] == keys[:-1]).sum())

    faults = [str(damage) for damage in damaged]
    faults += [f"{count:,} rows {rule}" for rule, count in violations.items() if count]
    if faults:
        return Findings(len(keys), faults, notes=[])
    summary = summarise(dataset)
    return Findings(len(keys), faults=[], notes=[*summary.mixtures(), *_drift_notes(probes.frame(), summary.devices)])


def _violations(table: pa.Table) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each way in which a row can be wrong, with a mask of the rows that are."""

    def among(column: str, values: Sequence[str]) -> np.ndarray:
        return pc.is_in(table[column], pa.array([str(value) for value in values])).to_numpy()

    for column in (*KEY, "device_spec"):
        yield f"have no {column}", table[column].is_null().to_numpy()
    yield "have an unknown status", ~among("status", list(Status))
    yield "have an unknown cache mode", ~among("cache", [*CacheMode, UNKNOWN])

    ok = among("status", [Status.OK])
    latency_us = table["latency_us"].to_numpy()
    timed = np.isfinite(latency_us) & (latency_us > 0)
    yield "failed, yet have a latency", ~ok & table["latency_us"].is_valid().to_numpy()
    yield "are ok, yet have no positive, finite latency", ok & ~timed

    timed_by_us = ok & timed & ~among("timing", ["imported"]) & table["origin"].is_null().to_numpy()
    is_median = np.isclose(latency_us, _medians(table["runs_us"]), rtol=MEDIAN_TOLERANCE, atol=0)
    yield "have a latency that is not the median of their raw timings", timed_by_us & ~is_median


def _medians(lists: pa.ChunkedArray) -> np.ndarray:
    """Returns the median of each list, or NaN for an empty one. Lists of one length are taken together."""
    values = pc.list_flatten(lists).to_numpy()
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    starts = np.cumsum(lengths) - lengths
    medians = np.full(len(lengths), np.nan)
    for length in np.unique(lengths[lengths > 0]):
        rows = lengths == length
        medians[rows] = np.median(values[starts[rows, None] + np.arange(length)], axis=1)
    return medians


def _probe_bins(table: pa.Table) -> pa.Table:
    """Returns the labelled rows that have a probe time, with that time's histogram bin in the column `bin`."""
    rows = labelled(table.select(["device", "probe_us", *LABEL_COLUMNS])).filter(pc.field("probe_us") > 0)
    bins = pc.round(pc.multiply(pc.log2(rows["probe_us"]), PROBE_BINS_PER_DOUBLING))
    return rows.append_column("bin", bins)


def _drift_notes(probes: pd.DataFrame, devices: Mapping[str, Device]) -> Iterator[str]:
    """Reports rows that were timed on a slowed device and not flagged.

    A job that starts on a busy device takes that for usual, and only the other jobs' probes can tell.
    """
    for name, histogram in probes.groupby("device"):
        counts = histogram["rows"]
        usual_bin = histogram["bin"][counts.cumsum() >= USUAL_PROBE_QUANTILE * counts.sum()].min()
        ratio = PLATFORMS[devices[name].kind].busy_ratio
        slow_rows = counts[histogram["bin"] > usual_bin + PROBE_BINS_PER_DOUBLING * np.log2(ratio)].sum()
        if slow_rows:
            yield f"{slow_rows:,} unflagged rows of {name} were timed while its probe ran over {ratio} times too slow"
