"""Reads the records of library kernels from a dataset."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from collectors.errors import DatasetError
from collectors.progress import Progress, silent
from costmodel.data.groups import LABEL_COLUMNS, labelled, recorded_device
from costmodel.data.reading import Dataset, require_shards, scan
from costmodel.devices.catalog import gpu_of
from costmodel.devices.gpu import Gpu
from costmodel.kernels.library import LIBRARY_FAMILY, SINGLE_CALLS, LibraryKernel, library_kernel
from costmodel.models.library.groups import KernelGroup, Source
from costmodel.models.library.lowering import rows_by_family

METHOD_COLUMNS = ["device", "device_spec", "compiler", "cache", "timing", "dtype"]
CALL_COLUMNS = ["task", "schedule"]
CACHED_KERNELS = 1 << 18  # a table times the same kernels on every GPU
# The shortest of some single calls is the host's time alone, their floor. A part of it passes before a kernel starts.
MAX_FLOOR_US = 60
FLOOR_SHARE_BEFORE_START = 0.6
MIN_FLOORS = 1.5  # that a kernel must last to be learned from


def read_timings(dataset: Dataset) -> pd.DataFrame:
    """The sound records of library kernels, with a row for each kernel and method. Repeats give their median."""
    keys = [*METHOD_COLUMNS, *CALL_COLUMNS]
    tables = []
    for table in scan(dataset, [*keys, "family", *LABEL_COLUMNS], coded=True):
        tables.append(labelled(table).filter(pc.field("family") == LIBRARY_FAMILY).select([*keys, "latency_us"]))
    if not sum(map(len, tables)):
        require_shards(dataset)
        raise DatasetError("the dataset has no timings of library kernels")
    timings = pa.concat_tables(tables).to_pandas()
    return timings.groupby(keys, observed=True, dropna=False)["latency_us"].median().reset_index()


def load_kernel_groups(
    dataset: Dataset,
    *,
    gpu: Gpu | None = None,
    progress: Progress = silent,
) -> list[KernelGroup]:
    """Reads a dataset's timings of library kernels, as a group for each source, family and dtype.

    Args:
        dataset: Records from `costmodel import` or from `costmodel collect runtime=pytorch`.
        gpu: Describes the one device among them that the catalogue lacks.
        progress: Is told of the kernels that have been planned.
    """
    timings = read_timings(dataset)
    gpus = _gpus(timings, gpu)
    groups: list[KernelGroup] = []
    done = 0
    for method, rows in timings.groupby(METHOD_COLUMNS, observed=True, dropna=False):
        device, _, library, cache, timing, dtype = map(str, method)
        if device in gpus:
            kernels = [_kernel(task, dtype, options) for task, options in rows[CALL_COLUMNS].itertuples(index=False)]
            source = Source(gpus[device].name, library)
            found = _by_family(kernels, gpus[device], source, cache == "warm", rows["latency_us"].to_numpy(float))
            groups += map(_without_launch, found) if timing == SINGLE_CALLS else found
        done += len(rows)
        progress("Planning", done, len(timings))
    groups = [group for group in groups if group.kernels]
    if not groups:
        raise DatasetError("the dataset's library kernels are all too short to be told from the time of their launch")
    return sorted(groups, key=lambda group: (group.source, group.family, group.dtype, group.warm))


def _gpus(timings: pd.DataFrame, described: Gpu | None) -> dict[str, Gpu]:
    """The specifications of each device whose records can be used."""
    specs = timings.drop_duplicates("device")
    devices = {name: recorded_device(spec) for name, spec in zip(specs["device"], specs["device_spec"], strict=True)}
    gpus = {name: gpu for name, device in devices.items() if (gpu := gpu_of(device))}
    unknown = sorted(name for name, device in devices.items() if name not in gpus and device.kind != "cpu")
    if described is not None:
        if len(unknown) > 1:
            raise DatasetError(f"device= describes one GPU, but the catalogue lacks {', '.join(unknown)}")
        if not unknown and described not in gpus.values():
            raise DatasetError(f"device= is {described.name}, but the records are of {', '.join(sorted(devices))}")
        gpus |= dict.fromkeys(unknown, described)
    if left_out := sorted(devices.keys() - gpus.keys()):
        advice = "describe one in a YAML file, as device=FILE" if unknown else "the model is of GPUs alone"
        problem = f"{', '.join(left_out)} is no GPU of the catalogue; {advice}"
        if not gpus:
            raise DatasetError(problem)
        warnings.warn(f"some records are left out: {problem}", stacklevel=3)
    return gpus


@lru_cache(maxsize=CACHED_KERNELS)
def _kernel(task: str, dtype: str, options: str) -> LibraryKernel:
    return library_kernel(task, dtype, **json.loads(options))


def _by_family(
    kernels: Sequence[LibraryKernel], gpu: Gpu, source: Source, warm: bool, latency_us: np.ndarray
) -> list[KernelGroup]:
    return [
        KernelGroup.of([kernels[row] for row in rows], gpu, source, warm, latency_us[rows])
        for rows in rows_by_family(kernels, gpu).values()
    ]


def _without_launch(group: KernelGroup) -> KernelGroup:
    """Takes the host's time out of single calls. Short kernels are dropped, since their time is mostly that.

    They are chosen by their estimates, because a choice by their timings would keep only the slow among them.
    """
    floor_us = min(group.latency_us.min(), MAX_FLOOR_US)
    queued = replace(group, latency_us=group.latency_us - FLOOR_SHARE_BEFORE_START * floor_us)
    return queued.only(np.flatnonzero(group.lowered.estimate_us() > MIN_FLOORS * floor_us))
