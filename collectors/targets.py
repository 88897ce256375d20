"""Finds the devices of this host that a name such as `auto`, `cpu:4` or `cuda:1` stands for."""

import re
import warnings

from collectors.cpu.describe import cpu_target
from collectors.cuda import installation
from collectors.device import Target
from collectors.errors import DeviceError

LOCAL_NAME = re.compile(r"auto|cpu(?::(?P<threads>\d+))?|cuda(?::(?P<ordinal>\d+))?(?:/(?P<sms>\d+)sm)?", re.IGNORECASE)


def find_targets(name: str = "auto") -> list[Target]:
    """The devices that a name stands for.

    `cuda` is every visible GPU, and `cuda:1`, `cuda:0/32sm`, `cpu` and `cpu:4` are one device each. `auto` is `cuda`
    where that works, and otherwise `cpu`, with a warning if the host has a GPU.
    """
    match = LOCAL_NAME.fullmatch(name)
    if not match:
        raise DeviceError(f"unknown device {name!r}; use auto, cpu, cpu:THREADS, cuda, cuda:N or cuda:N/32sm")
    threads = _number(match["threads"])
    ordinal = _number(match["ordinal"])
    sms = _number(match["sms"])
    if name.lower().startswith("cpu"):
        return [cpu_target(threads)]
    if name.lower().startswith("cuda"):
        return _gpu_targets(name, ordinal, sms)
    try:
        if installation.gpu_count():
            return _gpu_targets(name, ordinal, sms)
    except DeviceError as error:
        warnings.warn(f"using the CPU and not the GPU, because {error}", stacklevel=2)
    return [cpu_target()]


def _gpu_targets(name: str, ordinal: int | None, sms: int | None) -> list[Target]:
    count = installation.gpu_count()
    if count == 0:
        raise DeviceError(f"device {name!r} was asked for, but no NVIDIA GPU is visible")
    if ordinal is not None and ordinal >= count:
        raise DeviceError(f"device {name!r} was asked for, but the last visible GPU is cuda:{count - 1}")
    installation.check_nvrtc()
    installation.check_cupy()

    from collectors.cuda.describe import gpu_target  # it needs cuda-bindings

    ordinals = range(count) if ordinal is None else [ordinal]
    return [gpu_target(each, sms) for each in ordinals]


def _number(digits: str | None) -> int | None:
    return None if digits is None else int(digits)
