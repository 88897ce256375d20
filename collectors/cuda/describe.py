"""Describes this host's GPUs through the driver, without making a context on them."""

import uuid

from cuda.bindings import driver as cu

from collectors.cuda.driver import checked, partition
from collectors.cuda.nvml import driver_release
from collectors.device import Device, Target, slug
from collectors.errors import DeviceError

# The names under which these two were recorded.
SHORT_NAMES = {"NVIDIA H100 80GB HBM3": "h100", "NVIDIA H200": "h200"}


def gpu_count() -> int:
    try:
        checked(cu.cuInit(0))
    except RuntimeError:  # no driver library, or no GPU
        return 0
    return int(checked(cu.cuDeviceGetCount()))


def gpu_target(ordinal: int, sms: int | None = None) -> Target:
    handle = checked(cu.cuDeviceGet(ordinal))

    def attribute(name: str) -> int:
        return int(
            checked(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle))
        )

    model = checked(cu.cuDeviceGetName(256, handle)).split(b"\0")[0].decode()
    name, units = SHORT_NAMES.get(model, slug(model.removeprefix("NVIDIA "))), attribute("MULTIPROCESSOR_COUNT")
    if sms is not None:
        if not 0 < sms < units:
            raise DeviceError(f"a partition of {model} has 1 to {units - 1} SMs, not {sms}")
        units = partition(ordinal, sms).sm.smCount
        name = f"{name}-{units}sm"
    version = checked(cu.cuDriverGetVersion())
    cuda = f"CUDA {version // 1000}.{version % 1000 // 10}"
    if version < 13000:
        raise DeviceError(f"the GPU's driver supports {cuda}, and 13.0 is needed; update it, or use device=cpu")
    device = Device(
        name=name,
        kind="cuda",
        model=model,
        arch=f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}",
        units=units,
        clock_mhz=attribute("CLOCK_RATE") // 1000,
        near_bytes=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        block_shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        threads_per_unit=attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        memory_gb_s=round(2 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8e6),
    )
    return Target(
        device=device,
        hardware=f"GPU-{uuid.UUID(bytes=bytes(checked(cu.cuDeviceGetUuid(handle)).bytes))}",
        driver=driver_release() or cuda,
        ordinal=ordinal,
        partition_sms=sms or 0,
        exclusive_process=attribute("COMPUTE_MODE") == cu.CUcomputemode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS,
    )
