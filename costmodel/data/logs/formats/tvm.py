"""What the logs of TVM's three tuners have in common: targets, task keys and times in seconds."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

from costmodel.data.logs.device_names import DeviceNames, Hardware
from costmodel.data.logs.log_file import LogFile, printable
from costmodel.data.logs.rows import US_PER_S, Row, canonical, microseconds, sizes_json, success_columns

GPU_KINDS = ("cuda", "rocm", "opencl", "metal", "vulkan")
ARCH_OPTIONS = ("arch", "mcpu")
HINT_OPTIONS = ("model", "device", "tag", "mtriple")  # which also tell one device from another


class TaskColumns:
    """Builds the columns that the records of one task and target share, once for each in a file."""

    def __init__(self, file: LogFile, devices: DeviceNames) -> None:
        self._file = file
        self._devices = devices
        self._built: dict[tuple[str, str, str], Row] = {}

    def of(self, family: str, key: str, target: str) -> Row:
        """`key` is the task's name, and `target` is in TVM's text form, such as `cuda -arch=sm_70`."""
        if (family, key, target) not in self._built:
            self._built[family, key, target] = {
                **self._devices.of_folder(self._file, _hardware(target)),
                "task": printable(key),
                "sizes": sizes_json(json.loads(key) if key.startswith("[") else None),
                "family": family,
                "details": canonical({"target": target}),
            }
        return self._built[family, key, target]


def timed_columns(costs_s: Sequence[Any]) -> Row:
    """Returns the outcome of a successful run. Its latency is the mean of its costs, as in TVM."""
    runs_us = [microseconds(cost, US_PER_S) for cost in costs_s]
    mean_us = sum(runs_us) / len(runs_us) if runs_us else math.nan
    return success_columns(mean_us, runs_us)


def _hardware(target: str) -> Hardware:
    kind = target.split()[0]
    archs = _option_values(target, ARCH_OPTIONS)
    return Hardware(
        target=kind,
        arch=archs[0] if archs else "",
        hints=tuple(value for value in _option_values(target, HINT_OPTIONS) if value != "unknown"),
        gpu="gpu" in target or kind in GPU_KINDS,
    )


def _option_values(target: str, options: Sequence[str]) -> list[str]:
    return re.findall(rf"-(?:{'|'.join(options)})=(\S+)", target)
