"""What the tables of library kernels share: one timed call in each row, in milliseconds."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from costmodel.data.logs.device_names import Hardware
from costmodel.data.logs.formats.interface import ImportContext
from costmodel.data.logs.log_file import LogFile
from costmodel.data.logs.records import table_rows
from costmodel.data.logs.rows import US_PER_MS, Row, canonical, success_columns
from costmodel.data.logs.tables import decimal
from costmodel.devices.catalog import catalogued_gpu
from costmodel.kernels.library import LIBRARY_FAMILY, LibraryKernel, library_version


def library_rows(
    file: LogFile,
    numbered_records: Iterable[tuple[int, dict[str, Any]]],
    describe: Callable[[dict[str, Any]], tuple[LibraryKernel, Row]],
    context: ImportContext,
) -> Iterator[Row]:
    """Yields a row for each record, which has a `device` and a `latency`. `describe` gives its kernel and method."""

    @cache
    def device_columns(name: str) -> Row:
        columns = context.devices.of_file(file, Hardware(name=name))
        if gpu := catalogued_gpu(columns["device"]):
            columns["device_spec"] = replace(gpu.device, name=columns["device"]).json
        return columns

    def row(record: dict[str, Any]) -> Row:
        kernel, method = describe(record)
        return {
            "task": kernel.name,
            "dtype": kernel.dtype,
            "family": LIBRARY_FAMILY,
            "family_version": library_version(method["compiler"]),
            "schedule": canonical(kernel.options),
            **method,
            **device_columns(record["device"] or ""),
            **success_columns(US_PER_MS * decimal(record["latency"]), ()),
        }

    return table_rows(file, numbered_records, row, context.report)
