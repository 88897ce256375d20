"""A stand-in for the part of CuPy that costmodel uses, which runs CUDA source on the host.

It finds a cubin's source in the cache folder, by the cubin's hash. Its times mean nothing.
"""

import ctypes
import hashlib
import itertools
import re
import subprocess
import sys
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
from cuda.bindings import driver
from inline_ptx import for_host

from collectors.cpu.memory import GuardedMemory
from collectors.files import cache_folder, replacing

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


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda: None)


def asarray(array):
    return array


class Stream:
    """Work waits until someone synchronises, so a missing wait gives a wrong result here too."""

    current, capturing, relaxed, by_pointer = None, False, False, {}

    def __init__(self, non_blocking=False):
        self.ptr, self._queue, self._outer = len(Stream.by_pointer), [], []
        Stream.by_pointer[self.ptr] = self

    def enqueue(self, work):
        self._queue.append(work)

    def synchronize(self):
        assert not Stream.capturing or Stream.relaxed
        while self._queue:
            self._queue.pop(0)()

    def use(self):
        Stream.current = self

    def __enter__(self):
        self._outer.append(Stream.current)
        self.use()
        return self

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
    by_pointer: ClassVar = {}

    def __init__(self, launch):
        self.launch, self.ptr = launch, len(Function.by_pointer) + 1
        Function.by_pointer[self.ptr] = self


def launch_kernel(config, handle, pointers, extra):
    config, launch = config._obj, Function.by_pointer[handle.value].launch
    if config.block[0] > 1024:
        return 1
    starts = list(pointers)
    values = [np.frombuffer(ctypes.string_at(a, b - a), np.uint8).copy() for a, b in itertools.pairwise(starts)]
    shape = (ctypes.c_uint * 3)(config.grid[0], config.block[0], config.shared_bytes)

    def run():
        addresses = (ctypes.c_long * len(values))(*(value.ctypes.data for value in values))
        sizes = (ctypes.c_long * len(values))(*(value.nbytes for value in values))
        assert launch(shape, addresses, sizes, ctypes.c_long(len(values))) == 0, "the arguments do not fit"

    if launch:
        Stream.by_pointer[config.stream or 0].enqueue(run)
    return 0


def _exchange_capture_mode(mode):
    Stream.relaxed, mode._obj.value = mode._obj.value == 2, 2 * Stream.relaxed


LIBCUDA = SimpleNamespace(cuLaunchKernelEx=launch_kernel, cuThreadExchangeStreamCaptureMode=_exchange_capture_mode)


class Module:
    def load(self, cubin):
        self._path = cache_folder() / "emulated" / hashlib.sha256(cubin).hexdigest()

    def get_function(self, name):
        return Function(None if name in SKIPPED else _library(self._path, name)[f"launch_{name}"])


@cache
def _library(cubin, name):
    source, library = cubin.with_suffix(".cu").read_text(), cubin.with_suffix(f".{name}.host")
    if not library.exists():
        folder, cluster = Path(__file__).parents[1], re.search(r"#define CLUSTER (\d+)", source)
        headers = "".join((folder / header).read_text() for header in ("host.h", "ptx.h"))
        text = f"{headers}\nint kernel_starts_here;\n{source}\nEXPORT({name}, {cluster[1] if cluster else 1})"
        expanded = subprocess.run(
            ["c++", "-E", "-P", "-xc++", "-"], input=text, text=True, check=True, capture_output=True
        )
        before, _, kernel = expanded.stdout.partition("int kernel_starts_here;")
        # A misaligned wide access faults on a GPU, so it traps here.
        checks = [
            "-fsanitize=alignment",
            "-fsanitize-undefined-trap-on-error",
            "-fno-strict-aliasing",
            "-fcf-protection=none",
        ]
        command = ["c++", "-std=c++17", "-Og", "-w", "-shared", "-fPIC", "-fno-gnu-unique", *checks, "-xc++", "-"]
        with replacing(library) as temporary:
            subprocess.run([*command, "-o", temporary], input=before + for_host(kernel), text=True, check=True)
    return ctypes.CDLL(str(library))


def _encode(data_type, rank, address, sizes, strides, *rest):
    """A descriptor for ptx.h, from the arguments of the driver's two encoders, and with their rules."""
    sizes, (*box, steps, _, swizzle, _, _) = list(map(int, sizes)), rest
    (lower, _), (upper, _), width, rows = box if len(box) == 4 else ((0, 0), (0, 0), *map(int, box[0]))
    assert address % 16 == 0 and all(int(stride) % 16 == 0 for stride in strides) and rows <= 256
    assert swizzle.name.endswith(f"_{2 * width}B")
    assert list(map(int, strides)) == list(2 * np.cumprod(sizes[:-1]))
    words = np.zeros(16, np.int64)
    words[:10] = address, *(*sizes, 1, 1)[:4], width, rows, lower, upper, int(steps[1])
    return driver.CUresult.CUDA_SUCCESS, SimpleNamespace(getPtr=lambda: words.ctypes.data)


ENCODERS = dict.fromkeys(("cuTensorMapEncodeTiled", "cuTensorMapEncodeIm2col"), _encode)
if "pytest" not in sys.modules:  # in a worker; a test's own process patches them, and puts them back
    vars(driver).update(ENCODERS)
    setattr(ctypes.cdll, "libcuda.so.1", LIBCUDA)


class Device(nullcontext):
    def __enter__(self):
        return self

    def use(self):
        pass


def _elapsed_ms(start, stop):
    assert start.done and stop.done
    return 1.0


cuda = SimpleNamespace(
    Device=Device,
    Event=Event,
    Stream=Stream,
    function=SimpleNamespace(Module=Module),
    get_current_stream=lambda: Stream.current,
    get_elapsed_time=_elapsed_ms,
    driver=SimpleNamespace(
        CUDADriverError=CUDADriverError,
        funcGetAttribute=lambda *_: 48 << 10,
        funcSetAttribute=lambda *_: None,
        occupancyMaxActiveBlocksPerMultiprocessor=lambda *_: 1,
    ),
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDADriverError, getDevice=lambda: 0, streamIsCapturing=lambda pointer: Stream.capturing
    ),
)
