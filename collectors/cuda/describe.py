"""Describes this host's GPUs through the driver, without creating a context on them."""

import uuid
from typing import Any

from cuda.bindings import driver as cu

from collectors.cuda import installation
from collectors.cuda.driver import checked, partition
from collectors.cuda.nvml import driver_release
from collectors.device import Device, Target, slug
from collectors.errors import DeviceError

SHORT_NAMES = {"NVIDIA H100 80GB HBM3": "h100", "NVIDIA H200": "h200"}  # under which these two were recorded
MAX_NAME_BYTES = 256
MIN_PARTITION_CUDA = installation.Version(12, 5)  # it brought the streams of green contexts
TRANSFERS_PER_CYCLE = 2  # memory has a double data rate


def gpu_target(ordinal: int, sms: int | None = None) -> Target:
    """A visible GPU, or with `sms` a partition of it that has at least so many SMs."""
    checked(cu.cuInit(0))
    handle = checked(cu.cuDeviceGet(ordinal))
    model = checked(cu.cuDeviceGetName(MAX_NAME_BYTES, handle)).split(b"\0")[0].decode()
    name = SHORT_NAMES.get(model, slug(model.removeprefix("NVIDIA ")))
    units = _attribute(handle, "MULTIPROCESSOR_COUNT")
    if sms is not None:
        units = _partition_sms(ordinal, model, units, sms)
        name = f"{name}-{units}sm"
    device = Device(
        name=name,
        kind="cuda",
        model=model,
        arch=f"sm_{_attribute(handle, 'COMPUTE_CAPABILITY_MAJOR')}{_attribute(handle, 'COMPUTE_CAPABILITY_MINOR')}",
        units=units,
        clock_mhz=_attribute(handle, "CLOCK_RATE") // 1000,
        near_bytes=_attribute(handle, "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        block_shared_bytes=_attribute(handle, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=_attribute(handle, "L2_CACHE_SIZE"),
        threads_per_unit=_attribute(handle, "MAX_THREADS_PER_MULTIPROCESSOR"),
        memory_gb_s=_memory_gb_s(handle),
    )
    installation.check_architecture(model, device.capability)
    return Target(
        device=device,
        hardware=f"GPU-{uuid.UUID(bytes=bytes(checked(cu.cuDeviceGetUuid(handle)).bytes))}",
        driver=driver_release() or f"CUDA {installation.driver_version()}",
        ordinal=ordinal,
        partition_sms=sms or 0,
        exclusive_process=_attribute(handle, "COMPUTE_MODE") == cu.CUcomputemode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS,
    )


def _attribute(handle: Any, name: str) -> int:
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(cu.cuDeviceGetAttribute(attribute, handle)))


def _memory_gb_s(handle: Any) -> int:
    clock_hz = 1000 * _attribute(handle, "MEMORY_CLOCK_RATE")
    bus_bytes = _attribute(handle, "GLOBAL_MEMORY_BUS_WIDTH") / 8
    return round(TRANSFERS_PER_CYCLE * clock_hz * bus_bytes / 1e9)


def _partition_sms(ordinal: int, model: str, all_sms: int, wanted_sms: int) -> int:
    if not 0 < wanted_sms < all_sms:
        raise DeviceError(f"a partition of {model} has 1 to {all_sms - 1} SMs, not {wanted_sms}")
    version = installation.driver_version()
    if version < MIN_PARTITION_CUDA:
        raise DeviceError(f"a partition needs CUDA {MIN_PARTITION_CUDA}, but the driver supports {version}; update it")
    return int(partition(ordinal, wanted_sms).sm.smCount)
