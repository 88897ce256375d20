"""Memory for launches that are being captured. It imports nothing of ours, because exported kernels get a copy."""

import ctypes
from typing import Any

import cupy as cp
import numpy as np

CU_STREAM_CAPTURE_MODE_RELAXED = 2


def is_capturing(stream: int) -> bool:
    return bool(stream) and bool(cp.cuda.runtime.streamIsCapturing(stream))  # the default stream cannot be captured


def zeros_outside_capture(size_bytes: int) -> Any:
    """Bytes on the current device that are zeroed now, so that the graph being captured gets no node for it."""
    exchange_mode = ctypes.cdll["libcuda.so.1"].cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(CU_STREAM_CAPTURE_MODE_RELAXED)  # the other modes forbid allocating and waiting
    exchange_mode(ctypes.byref(mode))
    try:
        with cp.cuda.Stream(non_blocking=True) as stream:
            memory = cp.empty(size_bytes, np.uint8)
            memory.data.memset_async(0, size_bytes, stream)
            stream.synchronize()
        return memory
    finally:
        exchange_mode(ctypes.byref(mode))
