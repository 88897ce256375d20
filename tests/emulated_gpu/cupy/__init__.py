"""A stand-in for the part of CuPy that costmodel uses. It runs CUDA source on the host, and its times mean nothing.

It refuses what CuPy or the driver would refuse, and work waits until someone synchronises, so a missing wait gives a
wrong result here too. `emulated` is not CuPy's: it lets a test see what has happened.
"""

import sys
from types import SimpleNamespace

import emulated_machine

import collectors.bench

from . import _arrays, _capture, _contexts, _errors, _libcuda, _modules, _pool, _streams

__version__ = "14.2.0+emulated"

RawModule = _modules.RawModule
Stream = _streams.Stream
asarray = _arrays.asarray
empty = _arrays.empty
get_default_memory_pool = _pool.get_default_memory_pool
ndarray = _arrays.ndarray
zeros = _arrays.zeros

cuda = SimpleNamespace(
    Device=_contexts.Device,
    Event=_streams.Event,
    ExternalStream=_streams.ExternalStream,
    Stream=_streams.Stream,
    get_current_stream=_streams.get_current_stream,
    get_elapsed_time=_streams.get_elapsed_time,
    function=SimpleNamespace(Module=_modules.Module),
    driver=SimpleNamespace(
        CUDADriverError=_errors.CUDADriverError,
        funcGetAttribute=_modules.get_attribute,
        funcSetAttribute=_modules.set_attribute,
        occupancyMaxActiveBlocksPerMultiprocessor=_modules.resident_blocks,
    ),
    runtime=SimpleNamespace(
        CUDARuntimeError=_errors.CUDARuntimeError,
        deviceSynchronize=_streams.synchronize_device,
        getDevice=_contexts.current_device,
        graphLaunch=_streams.launch_graph,
        streamCaptureModeGlobal=_capture.GLOBAL,
        streamCaptureModeRelaxed=_capture.RELAXED,
        streamCaptureModeThreadLocal=_capture.THREAD_LOCAL,
        streamIsCapturing=_streams.is_capturing,
    ),
)

emulated = SimpleNamespace(
    contexts=_contexts.primary_contexts,
    elapsed_ms=_streams.ELAPSED_MS,
    launches=_libcuda.launches,
    patch_driver=_libcuda.patch_driver,
    release_contexts=_contexts.release_contexts,
)


def is_available():
    return True


if "pytest" not in sys.modules:  # a test's own process patches the driver itself, and puts it back
    _libcuda.patch_driver(setattr)
    if emulated_machine.current().replays:
        collectors.bench.REPLAYS = emulated_machine.current().replays
