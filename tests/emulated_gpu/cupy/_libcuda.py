"""The driver calls that costmodel makes past CuPy: through ctypes, and through cuda-bindings.

The former are real C function pointers, and read their structures as cuda-bindings lays them out.
"""

import ctypes
import math
import traceback
from dataclasses import dataclass
from types import SimpleNamespace

import emulated_machine
import numpy as np
from cuda.bindings import driver

from . import _capture
from ._contexts import driver_device, primary_contexts
from ._errors import CUDADriverError, CudaError, CUresult
from ._modules import MAX_BLOCK_THREADS, kernel_at
from ._pool import block_at
from ._streams import Work, stream_at

TIMING_KERNELS = ("evict", "probe", "hold")  # they change only timings, and would take long here
ADDRESS_BYTES = 8
TENSOR_MAP_BYTES = 128
DEPENDENT_LAUNCH = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION

launches = []


@dataclass(frozen=True)
class Launch:
    name: str
    device: int
    stream: int
    arguments: list[bytes]
    is_dependent: bool


def patch_driver(set_attribute):
    """Puts the emulation in the driver's place, by `setattr` or a function like it."""
    library = SimpleNamespace(
        cuLaunchKernelEx=_c_function(_launch_kernel, pointers=4),
        cuThreadExchangeStreamCaptureMode=_c_function(_exchange_capture_mode, pointers=1),
    )
    set_attribute(ctypes, "cdll", ctypes.LibraryLoader(ctypes.CDLL))
    setattr(ctypes.cdll, "libcuda.so.1", library)
    set_attribute(driver, "cuDevicePrimaryCtxGetState", _primary_context_state)
    set_attribute(driver, "cuTensorMapEncodeIm2col", _encode_im2col)
    set_attribute(driver, "cuTensorMapEncodeTiled", _encode_tiled)


def _c_function(function, pointers):
    """As ctypes finds it in a library: it knows no argument types, and returns a status."""

    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * pointers)
    def callback(*arguments):
        try:
            function(*arguments)
        except CudaError as error:
            return error.status
        except Exception:  # ctypes would swallow it, and report success
            traceback.print_exc()
            return CUresult.CUDA_ERROR_UNKNOWN
        return CUresult.CUDA_SUCCESS

    return ctypes.cast(callback, ctypes.CDLL(None)._FuncPtr)


def _exchange_capture_mode(address):
    mode = ctypes.c_int.from_address(address)
    mode.value = _capture.exchange_thread_mode(mode.value)


def _launch_kernel(config_address, handle, arguments_address, extra):
    config = driver.CUlaunchConfig(_ptr=config_address)
    kernel = kernel_at(handle)
    stream = stream_at(int(config.hStream))
    stream.check_device()
    grid = config.gridDimX, config.gridDimY, config.gridDimZ
    block = config.blockDimX, config.blockDimY, config.blockDimZ
    shared_bytes = config.sharedMemBytes
    if extra or 0 in grid + block or math.prod(block) > MAX_BLOCK_THREADS or shared_bytes > kernel.max_shared_bytes:
        raise CUDADriverError(CUresult.CUDA_ERROR_INVALID_VALUE)
    arguments = _copy_arguments(arguments_address, kernel.host.parameter_bytes)
    # The first word of a TMA descriptor is its address.
    words = [argument[:ADDRESS_BYTES] for argument in arguments if len(argument) in (ADDRESS_BYTES, TENSOR_MAP_BYTES)]
    memory = [block_at(int.from_bytes(word, "little")) for word in words]

    def run():
        for used in filter(None, memory):
            used.check_access(kernel.device)
        if kernel.name not in TIMING_KERNELS:
            emulated_machine.is_under_load = True
            kernel.host.run(grid, block, shared_bytes, arguments)

    stream.enqueue(Work("kernel", run))
    launches.append(Launch(kernel.name, kernel.device, stream.ptr, arguments, _is_dependent(config_address)))


def _copy_arguments(address, parameter_bytes):
    """The driver cannot check their sizes. We can, because costmodel packs them end to end and marks the end."""
    starts = (ctypes.c_uint64 * (len(parameter_bytes) + 1)).from_address(address)
    arguments = []
    for position, size in enumerate(parameter_bytes):
        assert starts[position + 1] - starts[position] == size, f"argument {position} does not have {size} bytes"
        arguments.append(ctypes.string_at(starts[position], size))
    return arguments


def _is_dependent(config_address):
    attributes = driver.CUlaunchConfig(_ptr=config_address).attrs
    assert all(attribute.id == DEPENDENT_LAUNCH for attribute in attributes)
    return any(attribute.value.programmaticStreamSerializationAllowed for attribute in attributes)


def _primary_context_state(device):
    return CUresult.CUDA_SUCCESS, 0, int(int(device) in primary_contexts)


def _encode_tiled(data_type, rank, address, sizes, strides, box, steps, interleave, swizzle, promotion, fill):
    width, rows = map(int, box)
    return _descriptor(address, sizes, strides, swizzle, width, rows, 0, 0, steps)


def _encode_im2col(data_type, rank, address, sizes, strides, lower, upper, width, rows, steps, interleave, swizzle, *_):
    return _descriptor(address, sizes, strides, swizzle, width, rows, lower[0], upper[0], steps)


def _descriptor(address, sizes, strides, swizzle, width, rows, lower, upper, steps):
    """A `Map` of ptx.h, if the arguments meet the driver's rules and describe a dense tensor."""
    try:
        driver_device()
    except CUDADriverError as error:
        return error.status, None
    sizes = list(map(int, sizes))
    strides = list(map(int, strides))
    assert address % 16 == 0 and all(stride % 16 == 0 for stride in strides) and rows <= 256
    assert swizzle.name.endswith(f"_{2 * width}B")
    assert strides == list(2 * np.cumprod(sizes[:-1]))
    words = np.zeros(TENSOR_MAP_BYTES // ADDRESS_BYTES, np.int64)
    words[:10] = address, *(*sizes, 1, 1)[:4], width, rows, lower, upper, int(steps[1])
    return CUresult.CUDA_SUCCESS, SimpleNamespace(getPtr=lambda: words.ctypes.data)
