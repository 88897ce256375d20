"""The driver calls that CuPy does not offer, or offers only by creating a context."""

from typing import Any

from cuda.bindings import driver as cu

from collectors.errors import DeviceError


def checked(result: tuple[Any, ...]) -> Any:
    """What a driver call returned, without its status. A failed call raises `DeviceError`."""
    status, *values = result
    if status != cu.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"the CUDA driver answered {status.name}")
    return values[0] if len(values) == 1 else values


def holds_context(ordinal: int) -> bool:
    """Whether this process has the GPU's primary context, which CuPy and PyTorch share. Asking creates none."""
    checked(cu.cuInit(0))
    _flags, active = checked(cu.cuDevicePrimaryCtxGetState(checked(cu.cuDeviceGet(ordinal))))
    return bool(active)


def partition(ordinal: int, sms: int) -> Any:
    """A share of a GPU with at least `sms` SMs: the driver rounds up to what the hardware can split."""
    device = checked(cu.cuDeviceGet(ordinal))
    all_sms = checked(cu.cuDeviceGetDevResource(device, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    groups, _count, _remainder = checked(cu.cuDevSmResourceSplitByCount(1, all_sms, 0, sms))
    return groups[0]


class ConfinedStream:
    """A stream whose kernels run on a partition. Its green context lives as long as the process."""

    def __init__(self, ordinal: int, sms: int) -> None:
        description = checked(cu.cuDevResourceGenerateDesc([partition(ordinal, sms)], 1))
        flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        context = checked(cu.cuGreenCtxCreate(description, checked(cu.cuDeviceGet(ordinal)), flags))
        self._handle = int(checked(cu.cuGreenCtxStreamCreate(context, cu.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)))

    def __cuda_stream__(self) -> tuple[int, int]:
        """The CUDA stream protocol: its version, and the stream."""
        return 0, self._handle
