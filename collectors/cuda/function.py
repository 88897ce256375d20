"""Loads a kernel through CuPy, and launches it through the driver with arguments that were packed in advance.

CuPy's own launch converts every argument at every call, which takes longer than a small kernel, and it cannot ask for a
programmatic dependent launch. This module imports nothing of ours, because exported kernels get a copy.
"""

import ctypes
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import cupy as cp

# From cuda.h.
CUDA_ERROR_INVALID_CONTEXT = 201
CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6
ADDRESS_BYTES = 8


class LaunchAttribute(ctypes.Structure):
    """CUlaunchAttribute. Its value is a union of 64 bytes, of which only the first word is used here."""

    _fields_ = (("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_uint64 * 8))


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", ctypes.c_uint),
    )


DEPENDENT_LAUNCH = ctypes.pointer(LaunchAttribute(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,)))


class Function:
    """A kernel of a cubin, loaded on one GPU. It may be made and launched whichever device is current."""

    def __init__(self, cubin: Path, entry: str, block: Sequence[int], shared_bytes: int, ordinal: int) -> None:
        self._block = _three_dimensions(block)
        self._shared_bytes = shared_bytes
        self._ordinal = ordinal
        with cp.cuda.Device(ordinal):
            # Not `RawModule`, which remembers a path and would miss that the file has been replaced.
            self._module = cp.cuda.function.Module()
            self._module.load(cubin.read_bytes())
            pointer = self._module.get_function(entry).ptr
            if shared_bytes > cp.cuda.driver.funcGetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, pointer):
                cp.cuda.driver.funcSetAttribute(pointer, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
            self.resident_blocks: int = cp.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
                pointer, math.prod(block), shared_bytes
            )
        self._handle = ctypes.c_void_p(pointer)

    def bind(
        self, grid: Sequence[int], arguments: Sequence[bytes], stream: int, *, dependent: bool = False
    ) -> Callable[[], None]:
        """A launch that allocates nothing, so that it can be captured in a graph.

        Each argument is its bytes. With `dependent` the kernel may start while the one before it still runs, so it must
        execute `griddepcontrol.wait` before it reads or writes global memory.
        """
        config = LaunchConfig(
            _three_dimensions(grid), self._block, self._shared_bytes, stream, DEPENDENT_LAUNCH, int(dependent)
        )
        packed = ctypes.create_string_buffer(b"".join(arguments))
        starts = itertools.accumulate(map(len, arguments), initial=ctypes.addressof(packed))
        pointers = (ctypes.c_void_p * (len(arguments) + 1))(*starts)
        config_pointer = ctypes.byref(config)
        launch_kernel = ctypes.cdll["libcuda.so.1"].cuLaunchKernelEx
        current_device = cp.cuda.runtime.getDevice

        def launch(_keep_alive: object = packed) -> None:
            status = CUDA_ERROR_INVALID_CONTEXT
            if current_device() == self._ordinal:
                status = launch_kernel(config_pointer, self._handle, pointers, None)
            if status == CUDA_ERROR_INVALID_CONTEXT:  # another device is current, or this thread has no context yet
                with cp.cuda.Device(self._ordinal) as device:
                    device.use()
                    status = launch_kernel(config_pointer, self._handle, pointers, None)
            if status:
                raise cp.cuda.driver.CUDADriverError(status)

        return launch


def address_argument(address: int) -> bytes:
    return address.to_bytes(ADDRESS_BYTES, "little")


def _three_dimensions(sizes: Sequence[int]) -> tuple[int, ...]:
    return (*map(int, sizes), 1, 1)[:3]
