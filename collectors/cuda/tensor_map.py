"""TMA descriptors. It imports nothing of ours, because exported kernels get a copy."""

import ctypes
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

SWIZZLE_OF_WIDTH = {
    64: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
    32: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    16: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_32B,
}
VALUE_BYTES = 2
DESCRIPTOR_BYTES = 128


def encode_tensor_map(address: int, shape: Sequence[int], width: int, rows: int, window: Sequence[int] | None) -> bytes:
    """The descriptor of a dense tensor of 16-bit values, for boxes of `rows` by `width` values.

    With a `window`, which is a filter's size, stride and padding, it is an im2col view of an NHWC image.
    """
    sizes = shape[::-1]  # the driver lists axes from the innermost
    strides = [VALUE_BYTES * sizes[0]]
    for size in sizes[1:-1]:
        strides.append(strides[-1] * size)
    if window is None:
        encode = cu.cuTensorMapEncodeTiled
        steps = [1, 1]
        box: list[Any] = [[cu.cuuint32_t(width), cu.cuuint32_t(rows)]]
    else:
        size, stride, padding = window
        encode = cu.cuTensorMapEncodeIm2col
        steps = [1, stride, stride, 1]
        lower_corner = [-padding] * 2
        upper_corner = [padding - size + 1] * 2
        box = [lower_corner, upper_corner, width, rows]
    status, encoded = encode(
        cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        len(sizes),
        address,
        [cu.cuuint64_t(size) for size in sizes],
        [cu.cuuint64_t(stride) for stride in strides],
        *box,
        [cu.cuuint32_t(step) for step in steps],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        SWIZZLE_OF_WIDTH[width],
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status != cu.CUresult.CUDA_SUCCESS:
        raise ValueError(f"the CUDA driver answered {status.name} for a TMA descriptor")
    return ctypes.string_at(encoded.getPtr(), DESCRIPTOR_BYTES)
