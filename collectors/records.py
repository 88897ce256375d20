"""From a measurement to a row."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

from collectors.check_data import CheckData
from collectors.device import Target
from collectors.measurement import CacheMode, Measurement
from collectors.platforms import platform_of


class ProgramId(NamedTuple):
    family: str
    family_version: int
    schedule: str


@dataclass(frozen=True, kw_only=True)
class TaskLabels:
    task: str
    dtype: str
    network: str | None = None
    sizes: str | None = None
    sampling: str | None = None


def shared_columns(
    labels: TaskLabels, data: CheckData, target: Target, cache: CacheMode, repeat: int
) -> dict[str, Any]:
    return {
        **vars(labels),
        "device": target.device.name,
        "device_spec": target.device.json,
        "driver": target.driver,
        "cache": cache.value,
        "repeat": repeat,
        "timing": platform_of(target.device).timing_method,
        "launches": data.launches,
        "clearing_timed": False if any(buffer.updated for buffer in data.buffers) else None,
    }


def measured_columns(program: ProgramId, result: Measurement) -> dict[str, Any]:
    row = {
        **program._asdict(),
        "status": result.status.value,
        "latency_us": result.latency_us,
        "runs_us": result.runs_us,
        "error": result.error,
        "message": result.message,
        "flags": ",".join(result.flags) or None,
        "probe_us": result.probe_us,
        "resident_blocks": result.resident_blocks,
        "measured_at": datetime.now(UTC).replace(microsecond=0),
    }
    if build := result.build:
        row.update(
            compiler=build.compiler, compile_s=build.compile_s, registers=build.registers, spill_bytes=build.spill_bytes
        )
    if clocks := result.clocks:
        row.update(
            sm_clock_mhz=clocks.sm_mhz, memory_clock_mhz=clocks.memory_mhz, throttle=",".join(clocks.throttle) or None
        )
    return row
