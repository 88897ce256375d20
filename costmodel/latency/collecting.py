"""Times PyTorch's own kernels on this host's device, as records for the model of library kernels."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch

from collectors.device import Target
from collectors.files import locked
from collectors.job import Report
from collectors.measurement import CacheMode, Measurement, Status
from collectors.platforms import platform_of
from collectors.progress import Progress, silent
from collectors.records import ProgramId, measured_columns
from collectors.schema import KEY, SCHEMA
from collectors.shards import FLUSH_S, list_shards, new_name, opened_for_writing, read_shard, write_shard
from costmodel.backends.registry import backend_of
from costmodel.data.logs.rows import canonical
from costmodel.kernels.library import LIBRARY_FAMILY, LibraryKernel, library_version
from costmodel.latency.torch_calls import torch_call
from costmodel.tasks.errors import TaskError

LIBRARY = f"pytorch {torch.__version__}"
RUNS = 3
MAX_LAUNCHES = 32  # in one timing


def collect_pytorch(
    kernels: Mapping[LibraryKernel, str | None],
    target: Target,
    folder: Path,
    repeats: int = 1,
    progress: Progress = silent,
) -> Report:
    """Adds a record for each kernel and repeat that the dataset lacks. The mapping's values name the networks."""
    report = Report()
    start_s = time.perf_counter()
    with opened_for_writing(folder), locked(target.lock_path), _shards_in(folder) as store:
        stored = _stored_keys(folder)
        rows = [(kernel, _labels(kernel, target, repeat)) for repeat in range(repeats) for kernel in kernels]
        pending = [(kernel, row) for kernel, row in rows if tuple(row[column] for column in KEY) not in stored]
        for done, (kernel, row) in enumerate(pending, 1):
            try:
                measurement, launches = _measure(kernel, target)
            except (RuntimeError, TaskError) as error:  # such as a lack of memory, or of kernels for a dtype
                report.skipped[kernel.name] = str(error).splitlines()[0]
            else:
                program = ProgramId(row["family"], row["family_version"], row["schedule"])
                store(row | measured_columns(program, measurement) | {"network": kernels[kernel], "launches": launches})
                report.statuses[measurement.status] += 1
            progress("kernels", done, len(pending))
    report.wall_s = time.perf_counter() - start_s
    return report


def _labels(kernel: LibraryKernel, target: Target, repeat: int) -> dict[str, Any]:
    platform = platform_of(target.device)
    return {
        "task": kernel.name,
        "dtype": kernel.dtype,
        "device": target.device.name,
        "device_spec": target.device.json,
        "driver": target.driver,
        "family": LIBRARY_FAMILY,
        "family_version": library_version(LIBRARY),
        "schedule": canonical(kernel.options),
        "repeat": repeat,
        # The host's timer neither empties a cache nor hides the cost of a call.
        "cache": CacheMode.WARM if platform.is_host else CacheMode.COLD,
        "timing": "host-clock" if platform.is_host else platform.timing_method,
        "compiler": LIBRARY,
    }


def _measure(kernel: LibraryKernel, target: Target) -> tuple[Measurement, int]:
    """Times several launches together, each on tensors of its own. Returns their number too."""
    backend = backend_of(target.device)
    sizing = backend.replay_sizing
    on_meta = torch_call(kernel, "meta")
    input_bytes = sum(argument.nbytes for argument in on_meta.args if isinstance(argument, torch.Tensor))
    launches = min(MAX_LAUNCHES, max(sizing.min_launches, sizing.custom_kernel_bytes // input_bytes))
    torch.cuda.empty_cache()  # a capture cannot free what earlier kernels left in PyTorch's allocator
    with torch.no_grad(), _tensor_cores_for_float32(kernel.dtype == "tfloat32"):
        calls = [torch_call(kernel, backend.array_device(target)) for _ in range(launches)]
        sample = backend.timer(target).sampler(calls)
        sample()  # to warm up
        return Measurement(status=Status.OK, runs_us=tuple(sample() for _ in range(RUNS))), launches


@contextmanager
def _tensor_cores_for_float32(allowed: bool) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    try:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            yield
    finally:
        torch.set_float32_matmul_precision(before)


def _stored_keys(folder: Path) -> set[tuple[Any, ...]]:
    keys: set[tuple[Any, ...]] = set()
    for path in list_shards(folder):
        for table in read_shard(path, KEY):
            library_rows = table.filter(pc.field("family") == LIBRARY_FAMILY)
            keys.update(zip(*library_rows.to_pydict().values(), strict=True))
    return keys


@contextmanager
def _shards_in(folder: Path) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives a function that stores a row. A task has just one, so many tasks share a shard."""
    waiting: list[dict[str, Any]] = []
    flushed_s = time.monotonic()

    def flush() -> None:
        nonlocal flushed_s
        table = pa.Table.from_pylist(waiting, SCHEMA)
        waiting.clear()
        if len(table):
            write_shard(folder / new_name(), [table])
        flushed_s = time.monotonic()

    def store(row: dict[str, Any]) -> None:
        waiting.append(row)
        if time.monotonic() - flushed_s > FLUSH_S:
            flush()

    try:
        yield store
    finally:
        flush()
