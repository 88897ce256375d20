"""The few driver calls that CuPy does not offer: SM partitions."""

from typing import Any

from cuda.bindings import driver as cu

from collectors.errors import DeviceError


def ok(result: tuple[Any, ...]) -> Any:
    """What a driver call returned, without its status."""
    if result[0] != cu.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"the CUDA driver answered {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


def partition(ordinal: int, sms: int) -> Any:
    """A share of a GPU with at least `sms` SMs: the driver rounds up to what the hardware can split."""
    whole = ok(cu.cuDeviceGetDevResource(ok(cu.cuDeviceGet(ordinal)), cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    parts, _, _ = ok(cu.cuDevSmResourceSplitByCount(1, whole, 0, sms))
    return parts[:1]


class ConfinedStream:
    """A stream whose kernels run on a partition. Its green context lives as long as the process."""

    def __init__(self, ordinal: int, sms: int) -> None:
        description = ok(cu.cuDevResourceGenerateDesc(partition(ordinal, sms), 1))
        flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        context = ok(cu.cuGreenCtxCreate(description, ok(cu.cuDeviceGet(ordinal)), flags))
        self._handle = int(ok(cu.cuGreenCtxStreamCreate(context, cu.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)))

    def __cuda_stream__(self) -> tuple[int, int]:
        """The CUDA stream protocol: its version, and the stream."""
        return 0, self._handle
