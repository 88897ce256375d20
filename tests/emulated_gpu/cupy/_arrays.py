"""Arrays on a GPU. Every read and write of one is queued on a stream."""

import copy
import ctypes
import math

import numpy as np

from ._contexts import Device, runtime_device
from ._pool import Allocation
from ._streams import Work, get_current_stream


class MemoryPointer:
    def __init__(self, allocation, address):
        self.allocation = allocation
        self.ptr = address

    def memset_async(self, value, size, stream=None):
        address = self.ptr  # queued work must not keep the allocation alive
        _enqueue("memset", lambda: ctypes.memset(address, value, size), stream, self)

    def copy_from_device_async(self, source, size, stream=None):
        addresses = self.ptr, source.ptr
        _enqueue("copy", lambda: ctypes.memmove(*addresses, size), stream, self, source)


class ndarray:
    def __init__(self, shape, dtype=float):
        shape = shape if isinstance(shape, tuple) else (shape,)
        allocation = Allocation(math.prod(shape) * np.dtype(dtype).itemsize)
        self._point_to(allocation, allocation.block.memory.bytes.view(dtype).reshape(shape))

    def _point_to(self, allocation, values):
        self._values = values
        self.data = MemoryPointer(allocation, values.ctypes.data)
        self.device = Device(allocation.block.device)
        self.shape = values.shape
        self.dtype = values.dtype
        self.size = values.size
        self.nbytes = values.nbytes
        self.flags = values.flags

    def __array__(self, *_, **__):
        raise TypeError("implicit conversion to a NumPy array is not allowed; use .get()")

    def __getitem__(self, slices):
        view = copy.copy(self)
        view._point_to(self.data.allocation, self._values[slices])
        return view

    def __setitem__(self, slices, source):
        values = self._values[slices], source._values
        _enqueue("kernel", lambda: np.copyto(*values), None, self.data, source.data)

    def copy(self, order):
        assert order == "C"
        dense = ndarray(self.shape, self.dtype)
        dense[...] = self
        return dense

    def set(self, array, stream=None):
        assert (array.shape, array.dtype) == (self.shape, self.dtype)
        values = self._values
        with self.device:
            _refuse_transfer_in_capture(stream)
            _enqueue("copy", lambda: np.copyto(values, array), stream, self.data)

    def get(self):
        with self.device:
            _refuse_transfer_in_capture(None)
            get_current_stream().synchronize()
        return self._values.copy()


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def zeros(shape, dtype=float):
    array = ndarray(shape, dtype)
    array.data.memset_async(0, array.nbytes)
    return array


def asarray(array):
    """An array on the current device, which is a copy if it was anywhere else."""
    if isinstance(array, ndarray):
        return array if array.device.id == runtime_device() else asarray(array.get())
    uploaded = ndarray(array.shape, array.dtype)
    uploaded.set(array.copy())
    return uploaded


def _enqueue(kind, run, stream, *pointers):
    stream = stream or get_current_stream()
    runtime_device()
    stream.check_device()
    blocks = [pointer.allocation.block for pointer in pointers]

    def checked_run():
        for block in blocks:
            block.check_access(stream.device_id)
        run()

    stream.enqueue(Work(kind, checked_run))


def _refuse_transfer_in_capture(stream):
    if (stream or get_current_stream()).is_capturing():
        raise RuntimeError("the current stream is capturing, so transfers to and from the host are disallowed")
