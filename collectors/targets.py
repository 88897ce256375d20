"""From the name that a user gives to the devices of this host."""

import importlib.util
import re
import warnings
from pathlib import Path

from collectors.cpu.describe import cpu_target
from collectors.device import Target
from collectors.errors import DeviceError

LOCAL_NAME = re.compile(r"auto|cpu(?::(?P<threads>\d+))?|cuda(?::(?P<ordinal>\d+))?(?:/(?P<sms>\d+)sm)?", re.IGNORECASE)
INSTALL_CUDA = 'install the CUDA parts with: pip install ".[cuda]"'


def find_targets(name: str = "auto") -> list[Target]:
    """`auto` and `cuda` stand for every visible GPU; `cuda:1`, `cuda:0/32sm`, `cpu` and `cpu:4` for one device."""
    match = LOCAL_NAME.fullmatch(name)
    if not match:
        raise DeviceError(f"unknown device {name!r}; use auto, cpu, cpu:THREADS, cuda, cuda:N or cuda:N/32sm")
    kind = name.lower()
    if kind.startswith("cpu"):
        return [cpu_target(int(match["threads"]) if match["threads"] else None)]
    if not all(map(importlib.util.find_spec, ("cupy", "cuda"))):
        if kind != "auto":
            raise DeviceError(f"device {name!r} needs CuPy and an NVIDIA GPU; {INSTALL_CUDA}")
        if Path("/dev/nvidiactl").exists():
            warnings.warn(f"using the CPU although this host has a GPU; {INSTALL_CUDA}", stacklevel=2)
        return [cpu_target()]

    from collectors.cuda.describe import gpu_count, gpu_target

    count = gpu_count()
    if kind == "auto" and not count:
        return [cpu_target()]
    ordinals = [int(match["ordinal"])] if match["ordinal"] else range(max(count, 1))
    if max(ordinals) >= count:
        raise DeviceError(f"device {name!r} was asked for, but {count} GPUs are visible")
    return [gpu_target(ordinal, int(match["sms"]) if match["sms"] else None) for ordinal in ordinals]
