"""Checks every row of a dataset, in one streaming pass."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from collectors.measurement import CacheMode, Status
from collectors.platforms import PLATFORMS
from collectors.progress import Progress, silent
from collectors.schema import KEY, UNKNOWN
from collectors.shards import DamagedShard
from costmodel.data.groups import labelled
from costmodel.data.reading import Dataset, scan
from costmodel.data.summary import summarise
from costmodel.data.tally import Tally, row_hashes

PROBE_BINS_PER_DOUBLING = 32


@dataclass(frozen=True)
class Findings:
    rows: int
    faults: list[str]  # the dataset is unsound
    notes: list[str]  # it is sound, but take care


def validate(dataset: Dataset, progress: Progress = silent) -> Findings:
    damaged: list[DamagedShard] = []
    broken: Counter[str] = Counter()
    hashes, probes = [np.empty(0, np.uint64)], Tally(["device", "bin"])
    for table in scan(dataset, damaged=damaged, coded=True, progress=progress):
        for rule, breaks in _rules(table):
            broken[rule] += int(np.sum(breaks))
        hashes.append(row_hashes(table, KEY))
        timed = labelled(table.select(["device", "probe_us", "status", "latency_us", "flags"])).filter(
            pc.field("probe_us") > 0
        )
        probes.add(
            timed.append_column("bin", pc.round(pc.multiply(pc.log2(timed["probe_us"]), PROBE_BINS_PER_DOUBLING)))
        )
    keys = np.concatenate(hashes)
    keys.sort()
    broken["repeat the program and repeat number of another row"] = int((keys[1:] == keys[:-1]).sum())
    faults = [*map(str, damaged), *(f"{count:,} rows {rule}" for rule, count in broken.items() if count)]
    if faults:
        return Findings(len(keys), faults, [])
    summary = summarise(dataset)
    kinds = {name: device.kind for name, device in summary.devices.items()}
    return Findings(len(keys), [], [*summary.mixtures(), *_drift(probes.frame(), kinds)])


def _rules(table: pa.Table) -> Iterator[tuple[str, np.ndarray]]:
    def among(column: str, values: Sequence[str]) -> np.ndarray:
        return pc.is_in(table[column], pa.array([str(value) for value in values])).to_numpy()

    ok, latency = among("status", [Status.OK]), table["latency_us"].to_numpy()
    for column in (*KEY, "device_spec"):
        yield f"have no {column}", table[column].is_null().to_numpy()
    yield "have an unknown status", ~among("status", list(Status))
    yield "have an unknown cache mode", ~among("cache", [*CacheMode, UNKNOWN])
    yield "failed, yet have a latency", ~ok & table["latency_us"].is_valid().to_numpy()
    timed = np.isfinite(latency) & (latency > 0)
    yield "are ok, yet have no positive, finite latency", ok & ~timed
    yield (
        "have a latency that is not the median of their raw timings",
        ok & timed & ~among("timing", ["imported"]) & ~np.isclose(latency, _medians(table["runs_us"]), 1e-4, 0),
    )


def _medians(lists: pa.ChunkedArray) -> np.ndarray:
    lengths, values = pc.list_value_length(lists).fill_null(0).to_numpy(), pc.list_flatten(lists).to_numpy()
    starts, medians = np.cumsum(lengths) - lengths, np.full(len(lengths), np.nan)
    for length in np.unique(lengths[lengths > 0]):
        rows = lengths == length
        medians[rows] = np.median(values[starts[rows, None] + np.arange(length)], axis=1)
    return medians


def _drift(probes: pd.DataFrame, kinds: Mapping[str, str]) -> Iterator[str]:
    """A job that starts on a busy device takes that for usual, and only the other jobs' probes can tell."""
    for device, bins in probes.groupby("device"):
        usual = bins["bin"][bins["rows"].cumsum() >= bins["rows"].sum() / 4].min()
        ratio = PLATFORMS[kinds[device]].busy_ratio
        if slow := bins["rows"][bins["bin"] > usual + PROBE_BINS_PER_DOUBLING * np.log2(ratio)].sum():
            yield f"{slow:,} unflagged rows of {device} were timed while its probe ran over {ratio} times too slow"
