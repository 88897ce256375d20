"""The few driver calls that CuPy does not offer: TMA descriptors and SM partitions."""

import ctypes
from typing import Any

from cuda.bindings import driver as cu

from collectors.errors import DeviceError
from collectors.program import TensorMap

SWIZZLE_OF_WIDTH = {
    64: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
    32: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    16: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_32B,
}


def ok(result: tuple[Any, ...]) -> Any:
    """What a driver call returned, without its status."""
    if result[0] != cu.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"the CUDA driver answered {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


def encode_tensor_map(view: TensorMap, address: int) -> bytes:
    sizes = view.shape[::-1]
    strides = [2 * sizes[0]]
    for size in sizes[1:-1]:
        strides.append(strides[-1] * size)
    if view.window is None:
        encode, steps = cu.cuTensorMapEncodeTiled, [1, 1]
        box: list[Any] = [[cu.cuuint32_t(view.width), cu.cuuint32_t(view.rows)]]
    else:
        size, stride, padding = view.window
        encode, steps = cu.cuTensorMapEncodeIm2col, [1, stride, stride, 1]
        box = [[-padding] * 2, [padding - size + 1] * 2, view.width, view.rows]
    encoded = ok(
        encode(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
            len(sizes),
            address,
            [cu.cuuint64_t(size) for size in sizes],
            [cu.cuuint64_t(stride) for stride in strides],
            *box,
            [cu.cuuint32_t(step) for step in steps],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            SWIZZLE_OF_WIDTH[view.width],
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), 128)


def partition(ordinal: int, sms: int) -> Any:
    """A share of a GPU with at least `sms` SMs: the driver rounds up to what the hardware can split."""
    whole = ok(cu.cuDeviceGetDevResource(ok(cu.cuDeviceGet(ordinal)), cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    parts, _, _ = ok(cu.cuDevSmResourceSplitByCount(1, whole, 0, sms))
    return parts[:1]


def confined_stream(ordinal: int, sms: int) -> int:
    """A stream whose kernels run on a partition. Its green context lives as long as the process."""
    description = ok(cu.cuDevResourceGenerateDesc(partition(ordinal, sms), 1))
    flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    context = ok(cu.cuGreenCtxCreate(description, ok(cu.cuDeviceGet(ordinal)), flags))
    return int(ok(cu.cuGreenCtxStreamCreate(context, cu.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)))
