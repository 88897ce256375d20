"""The columns of a record. docs/datasets.md says what each means."""

from pathlib import Path

import pyarrow as pa

from collectors.errors import DatasetError

VERSION = 1
UNKNOWN = "unknown"  # a dtype or cache mode that an imported log does not state
MAX_REPEAT = 2**15 - 1  # the column is int16
VERSION_KEY = b"costmodel.schema_version"

SCHEMA = pa.schema(
    {
        "task": pa.string(),
        "dtype": pa.string(),
        "network": pa.string(),
        "sizes": pa.string(),
        "device": pa.string(),
        "family": pa.string(),
        "family_version": pa.int64(),
        "schedule": pa.string(),
        "cache": pa.string(),
        "repeat": pa.int16(),
        "status": pa.string(),
        "latency_us": pa.float32(),
        "runs_us": pa.list_(pa.float32()),
        "error": pa.float32(),
        "message": pa.string(),
        "flags": pa.string(),
        "timing": pa.string(),
        "launches": pa.int16(),
        "clearing_timed": pa.bool_(),
        "probe_us": pa.float32(),
        "sm_clock_mhz": pa.int32(),
        "memory_clock_mhz": pa.int32(),
        "throttle": pa.string(),
        "resident_blocks": pa.int16(),
        "registers": pa.int16(),
        "spill_bytes": pa.int32(),
        "compile_s": pa.float32(),
        "overhead_s": pa.float32(),
        "compiler": pa.string(),
        "driver": pa.string(),
        "device_spec": pa.string(),
        "sampling": pa.string(),
        "origin": pa.string(),
        "details": pa.string(),
        "measured_at": pa.timestamp("ms", "UTC"),
    },
    metadata={VERSION_KEY: str(VERSION)},
)

# No two rows of a dataset agree in all of these.
KEY = ("task", "dtype", "device", "cache", "family", "family_version", "schedule", "repeat")


def check_schema(schema: pa.Schema, path: Path) -> None:
    """Raises DatasetError unless the file at `path`, which has this schema, is a shard that this release reads."""
    # Files that pandas has filtered and saved lose the metadata, but are still these columns.
    version = (schema.metadata or {}).get(VERSION_KEY, str(VERSION).encode()).decode()
    if version != str(VERSION):
        raise DatasetError(f"{path} has schema version {version}, and this release reads {VERSION}; upgrade costmodel")
    present = set(schema.names)
    if missing := [name for name in SCHEMA.names if name not in present]:
        raise DatasetError(
            f"{path} is not a shard of a costmodel dataset: it lacks the columns {', '.join(missing[:5])}"
        )
