"""aiconfigurator's tables of the GEMM and attention kernels of inference frameworks, in Parquet or in text."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from costmodel.data.logs.formats.interface import ImportContext
from costmodel.data.logs.formats.library_tables import library_rows
from costmodel.data.logs.log_file import LogFile
from costmodel.data.logs.rows import Row, Unsupported
from costmodel.data.logs.tables import find_header, table_records, whole_number
from costmodel.kernels.library import QUEUED_CALLS, Attention, Gemm, LibraryKernel

COLUMNS = ("framework", "version", "device", "op_name", "latency")
PARQUET_MAGIC = b"PAR1"
MAX_PARQUET_BYTES = 256 << 20  # a Parquet file is read from its end, so it is held in memory
MAX_PARQUET_ROWS = 10_000_000
DTYPES = {
    "float16": "float16",
    "bfloat16": "bfloat16",
    "fp8": "float8",
    "fp8_block": "float8_block",
    "nvfp4": "float4",
    "sq": "int8",  # SmoothQuant
    "int8_wo": "int8_weights",
    "int4_wo": "int4_weights",
}

Record = dict[str, Any]


class AiConfiguratorFormat:
    description = "aiconfigurator table"

    def __init__(self, context: ImportContext) -> None:
        self._context = context

    def recognises(self, file: LogFile) -> bool:
        return file.head.startswith(PARQUET_MAGIC) or find_header(file, COLUMNS) is not None

    def rows(self, file: LogFile) -> Iterator[Row]:
        header = find_header(file, COLUMNS)
        records = table_records(file, header, self._context.report) if header else self._parquet_records(file)
        return library_rows(file, records, _described, self._context)

    def _parquet_records(self, file: LogFile) -> Iterator[tuple[int, Record]]:
        report = self._context.report
        content = file.stream.read(MAX_PARQUET_BYTES + 1)
        if len(content) > MAX_PARQUET_BYTES:
            report.complain(file.place, f"is over {MAX_PARQUET_BYTES >> 20} MiB, and was left out")
            return
        try:
            table = pq.ParquetFile(pa.BufferReader(content))
            if not set(COLUMNS) <= set(table.schema_arrow.names):
                report.passed_over.append(file.place)
            elif table.metadata.num_rows > MAX_PARQUET_ROWS:
                report.complain(file.place, f"has over {MAX_PARQUET_ROWS:,} rows, and was left out")
            else:
                yield from enumerate((record for batch in table.iter_batches() for record in batch.to_pylist()), 1)
        except (pa.ArrowException, OSError, ValueError) as error:
            report.complain(file.place, f"is damaged Parquet ({error})")


def _described(record: Record) -> tuple[LibraryKernel, Row]:
    library = f"{record['framework'].lower()} {record['version']}"
    operator = record["op_name"].lower()
    if operator == "gemm":  # its weights rotate, so that they come from memory
        return _gemm(record), {"timing": QUEUED_CALLS, "cache": "cold", "compiler": library}
    if operator in ("context_attention", "generation_attention"):
        attention = _attention(record, is_prefill=operator == "context_attention")
        return attention, {"timing": QUEUED_CALLS, "cache": "warm", "compiler": library}
    raise Unsupported(f"aiconfigurator's operator {operator!r}")


def _gemm(record: Record) -> Gemm:
    m, n, k = (whole_number(record[axis]) for axis in "mnk")
    return Gemm(dtype=_dtype(record["gemm_dtype"]), m=m, n=n, k=k)


def _attention(record: Record, is_prefill: bool) -> Attention:
    if whole_number(record.get("beam_width", 1)) != 1:
        raise Unsupported("aiconfigurator's attention with several beams")
    heads = whole_number(record["num_heads"])
    key_heads = whole_number(record["num_key_value_heads"])
    length = whole_number(record["isl"])
    return Attention(
        dtype=_dtype(record["attn_dtype"]),
        batch=whole_number(record["batch_size"]),
        heads=heads,
        queries=length if is_prefill else 1,
        keys=length + whole_number(record["step"]),
        depth=whole_number(record["head_dim"]),
        causal=is_prefill,
        key_heads=0 if key_heads == heads else key_heads,
        window=whole_number(record.get("window_size", 0)),
        float8_cache=_dtype(record["kv_cache_dtype"]) == "float8",
        updates_cache=True,
    )


def _dtype(name: str) -> str:
    if name.lower() not in DTYPES:
        raise Unsupported(f"aiconfigurator's dtype {name!r}")
    return DTYPES[name.lower()]
