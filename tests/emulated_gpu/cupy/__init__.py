"""A stand-in for the part of CuPy that costmodel uses, which runs CUDA source on the host.

It finds a cubin's source in a `.cu` file beside it. Its times mean nothing.
"""

import ctypes
import re
import subprocess
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from collectors.cpu.memory import GuardedMemory

PTX = {
    r'asm\("cvt\.rn\.f16x2\.f32.*': "r = float_to_half(low) | float_to_half(high) << 16;",
    r'asm\("cvt\.f32\.f16.*': "value = half_to_float(bits);",
    r'asm\("cvt\.rn\.f16\.f32.*': "bits = float_to_half(value);",
    r'asm volatile\("bar\.sync.*': "__syncthreads();",
}
# They change only timings, and would take long here.
SKIPPED = ("evict", "probe", "hold")


class CUDADriverError(RuntimeError):
    pass


class Pointer:
    def __init__(self, address):
        self.ptr = address

    def memset_async(self, value, size, stream):
        stream.enqueue(lambda: ctypes.memset(self.ptr, value, size))

    def copy_from_device_async(self, source, size, stream):
        stream.enqueue(lambda: ctypes.memmove(self.ptr, source.ptr, size))


class ndarray:
    device = SimpleNamespace(id=0)

    def __init__(self, host):
        self._host, self.data = host, Pointer(host.ctypes.data)
        self.shape, self.dtype, self.size, self.nbytes, self.flags = (
            host.shape,
            host.dtype,
            host.size,
            host.nbytes,
            host.flags,
        )

    def set(self, array, stream):
        assert (array.shape, array.dtype) == (self.shape, self.dtype)
        stream.enqueue(lambda: np.copyto(self._host, array))

    def get(self):
        Stream.current.synchronize()
        return self._host.copy()

    def copy(self, order):
        return ndarray(self.get().copy(order))


def empty(shape, dtype):
    assert not Stream.capturing or Stream.mode == "relaxed", "memory was allocated during a capture"
    memory = GuardedMemory(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    memory.bytes[: 1 << 20] = 0x7B
    return ndarray(memory.bytes.view(dtype).reshape(shape))


def zeros(shape, dtype):
    array = empty(shape, dtype)
    array.data.memset_async(0, array.nbytes, Stream.current)
    return array


def asarray(array):
    return array


class Stream:
    """Work waits until someone synchronises, so a missing wait gives a wrong result here too."""

    current, capturing, by_pointer = None, False, {}

    def __init__(self, non_blocking=False):
        self.ptr, self._queue, self._outer = len(Stream.by_pointer), [], []
        Stream.by_pointer[self.ptr] = self

    def enqueue(self, work):
        self._queue.append(work)

    def synchronize(self):
        assert not Stream.capturing
        while self._queue:
            self._queue.pop(0)()

    def use(self):
        Stream.current = self

    def __enter__(self):
        self._outer.append(Stream.current)
        self.use()

    def __exit__(self, *_):
        self._outer.pop().use()

    def is_capturing(self):
        return Stream.capturing

    def begin_capture(self, mode=None):
        self.synchronize()
        Stream.capturing, Stream.mode = True, mode

    def end_capture(self):
        captured, self._queue, Stream.capturing = self._queue, [], False
        return SimpleNamespace(upload=lambda stream: None, launch=lambda stream: stream._queue.extend(captured))


Stream().use()


class Event:
    done = False

    def record(self, stream):
        self.done = False
        stream.enqueue(lambda: setattr(self, "done", True))


class Function:
    ptr = 0

    def __init__(self, launch):
        self._launch = launch

    def __call__(self, grid, block, arguments, shared_bytes, stream):
        assert isinstance(grid, tuple) and isinstance(block, tuple)
        if block[0] > 1024:
            raise CUDADriverError("CUDA_ERROR_INVALID_VALUE: invalid argument")
        values = [np.array([a.data.ptr], np.uint64) if isinstance(a, ndarray) else np.array(a) for a in arguments]
        assert all(value.size == 1 for value in values)

        def run(alive=arguments):
            addresses, sizes = (
                (ctypes.c_long * len(values))(*n)
                for n in zip(*((v.ctypes.data, v.nbytes) for v in values), strict=True)
            )
            assert self._launch(grid[0], block[0], addresses, sizes, ctypes.c_long(len(values))) == 0, (
                "the arguments do not fit"
            )

        if self._launch:
            stream.enqueue(run)


class RawModule:
    def __init__(self, path):
        self._path = Path(path)

    def get_function(self, name):
        launch = None if name in SKIPPED else _library(self._path, name)[f"launch_{name}"]
        return SimpleNamespace(kernel=Function(launch), max_dynamic_shared_size_bytes=48 << 10)


@cache
def _library(cubin, name):
    source, library = cubin.with_suffix(".cu").read_text(), cubin.with_suffix(f".{name}.host")
    for instruction, meaning in PTX.items():
        source = re.sub(instruction, meaning, source)
    if not library.exists():
        header = Path(__file__).parents[1] / "host.h"
        options = [
            "-std=c++17",
            "-O1",
            "-w",
            "-shared",
            "-fPIC",
            "-fno-strict-aliasing",
            "-fno-gnu-unique",
            "-include",
            header,
        ]
        subprocess.run(
            ["c++", *options, "-xc++", "-", "-o", library], input=f"{source}\nEXPORT({name})", text=True, check=True
        )
    return ctypes.CDLL(str(library))


class Device(nullcontext):
    def use(self):
        pass


def _elapsed_ms(start, stop):
    assert start.done and stop.done
    return 1.0


cuda = SimpleNamespace(
    Device=Device,
    Event=Event,
    Stream=Stream,
    ExternalStream=lambda pointer, device_id=-1: Stream.by_pointer[pointer],
    get_current_stream=lambda: Stream.current,
    get_elapsed_time=_elapsed_ms,
    driver=SimpleNamespace(CUDADriverError=CUDADriverError, occupancyMaxActiveBlocksPerMultiprocessor=lambda *_: 1),
    runtime=SimpleNamespace(CUDARuntimeError=CUDADriverError, getDevice=lambda: 0),
)
