"""Modules and their kernels. Each belongs to the context in which it was loaded."""

import itertools
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import emulated_machine
from cuda.bindings.driver import CUfunction_attribute
from host_library import host_library

from ._contexts import driver_device, runtime_device
from ._errors import CUDADriverError, CUresult

DEFAULT_SHARED_BYTES = 48 << 10
MAX_BLOCK_THREADS = 1024
MAX_DYNAMIC_SHARED = CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES

_pointers = itertools.count(0x7E00_0000_0000, 64)  # they do not fit in a C int
_kernels = {}


class Module:
    def load(self, cubin):
        self._device = runtime_device()
        self._library = host_library(cubin)
        self._kernels = {}

    def get_function(self, name):
        """The driver's handle is valid only while this module lives, so CuPy's function holds the module."""
        if name not in self._library:
            raise CUDADriverError(CUresult.CUDA_ERROR_NOT_FOUND, f"({name})")
        if name not in self._kernels:
            self._kernels[name] = next(_pointers)
            _kernels[self._kernels[name]] = SimpleNamespace(
                name=name, host=self._library[name], device=self._device, max_shared_bytes=DEFAULT_SHARED_BYTES
            )
        return SimpleNamespace(module=self, ptr=self._kernels[name])

    def __del__(self, kernels=_kernels):
        for pointer in getattr(self, "_kernels", {}).values():
            del kernels[pointer]


class RawModule:
    """CuPy remembers what it loaded from a path, for each device, and never reads the file again."""

    def __init__(self, *, path):
        self._path = path

    def get_function(self, name):
        return SimpleNamespace(kernel=_module_of_file(self._path, runtime_device()).get_function(name))


def kernel_at(pointer):
    """The kernel of a driver call, which must be one of the current context."""
    device = driver_device()
    if pointer not in _kernels or _kernels[pointer].device != device:
        raise CUDADriverError(CUresult.CUDA_ERROR_INVALID_HANDLE, f"(no such kernel is loaded on GPU {device})")
    return _kernels[pointer]


def get_attribute(attribute, pointer):
    assert attribute == MAX_DYNAMIC_SHARED
    return kernel_at(pointer).max_shared_bytes


def set_attribute(pointer, attribute, value):
    assert attribute == MAX_DYNAMIC_SHARED
    if value > emulated_machine.MAX_SHARED_BYTES:
        raise CUDADriverError(CUresult.CUDA_ERROR_INVALID_VALUE, "(too much shared memory)")
    kernel_at(pointer).max_shared_bytes = value


def resident_blocks(pointer, threads, shared_bytes):
    return int(threads <= MAX_BLOCK_THREADS and shared_bytes <= kernel_at(pointer).max_shared_bytes)


@cache
def _module_of_file(path, device):
    module = Module()
    module.load(Path(path).read_bytes())
    return module
