"""Streams, events and graphs. Each belongs to the device that was current when it was made."""

import itertools
import threading
import warnings
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

import emulated_machine

from . import _capture
from ._contexts import current_device, runtime_device
from ._errors import CUDARuntimeError, CUresult

ELAPSED_MS = 1.0  # between any two events, on an idle GPU

_pointers = itertools.count(0x7F00_0000_0000, 64)  # they do not fit in a C int
_by_pointer = {}
_default_streams = {}
_graphs = weakref.WeakValueDictionary()
_running = threading.RLock()  # a host library runs one kernel at a time


class _Thread(threading.local):
    def __init__(self):
        self.streams = defaultdict(lambda: [None])  # for each device a stack, whose top is current
        self.entered_devices = []


_thread = _Thread()


@dataclass(frozen=True)
class Work:
    """An item of a stream, or a node of a graph."""

    kind: str  # "kernel", "memset", "copy" or "event"
    run: Callable

    def __call__(self):
        self.run()


class Stream:
    def __init__(self, *, non_blocking=False):
        self._register(next(_pointers), runtime_device(), non_blocking)

    def _register(self, pointer, device, non_blocking):
        self.ptr = pointer
        self.device_id = device
        self._is_blocking = not non_blocking
        self._queue = deque()
        self._capture = None
        if pointer:
            _by_pointer[pointer] = self
        return self

    @classmethod
    def from_external(cls, owner):
        version, pointer = owner.__cuda_stream__()
        assert version == 0
        return _foreign_stream(pointer)

    def __enter__(self):
        self.check_device()
        _thread.streams[self.device_id].append(self)
        _thread.entered_devices.append(self.device_id)
        return self

    def __exit__(self, *_):
        _thread.streams[_thread.entered_devices.pop()].pop()

    def use(self):
        self.check_device()
        _thread.streams[self.device_id][-1] = self
        return self

    def check_device(self):
        if self.device_id != current_device():
            detail = f"(a stream of GPU {self.device_id} while GPU {current_device()} is current)"
            raise CUDARuntimeError(CUresult.CUDA_ERROR_INVALID_HANDLE, detail)

    def enqueue(self, work):
        if self._capture:
            if self._capture.is_invalidated:
                raise CUDARuntimeError(CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
            self._capture.nodes.append(work)
            return
        for other in self._implicit_dependencies():
            other._drain()
        self._queue.append(work)
        if emulated_machine.current().eager:
            self._drain()

    def synchronize(self):
        if self._capture:
            self._capture.refuse("waiting for the stream")
        _capture.check_unsafe_call("cudaStreamSynchronize")
        for stream in (*self._implicit_dependencies(), self):
            stream._drain()

    def is_capturing(self):
        if self._capture and self._capture.is_invalidated:
            raise RuntimeError("the stream was capturing, but an error has invalidated the capture")
        return self._capture is not None

    def begin_capture(self, mode=_capture.RELAXED):
        assert mode in (_capture.GLOBAL, _capture.THREAD_LOCAL, _capture.RELAXED)
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        if self._capture:
            raise CUDARuntimeError(CUresult.CUDA_ERROR_ILLEGAL_STATE)
        self._capture = _capture.Capture(mode)
        _capture.active.append(self._capture)

    def end_capture(self):
        capture = self._capture
        if capture is None:
            raise CUDARuntimeError(CUresult.CUDA_ERROR_ILLEGAL_STATE)
        if capture.mode != _capture.RELAXED and capture.thread is not threading.current_thread():
            raise CUDARuntimeError(CUresult.CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD)
        self._capture = None
        _capture.active.remove(capture)
        if capture.is_invalidated:
            raise CUDARuntimeError(CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
        return Graph(capture.nodes, self.device_id)

    def _implicit_dependencies(self):
        """The default stream and the blocking streams of a device wait for each other."""
        if self.ptr:
            return [_default_stream(self.device_id)] if self._is_blocking else []
        blocking = [stream for stream in _streams_of(self.device_id) if stream._is_blocking]
        for stream in blocking:
            if stream._capture:
                stream._capture.refuse("using the default stream", CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
        return blocking

    def _drain(self):
        with _running:
            while self._queue:
                self._queue.popleft()()


def ExternalStream(pointer):
    warnings.warn("ExternalStream is deprecated; use Stream.from_external", DeprecationWarning, stacklevel=2)
    return _foreign_stream(pointer)


class Graph:
    def __init__(self, nodes, device):
        self.nodes = nodes
        self._device = device
        self.graphExec = next(_pointers)
        _graphs[self.graphExec] = self

    def upload(self, stream=None):
        self._checked(stream)

    def launch(self, stream=None):
        stream = self._checked(stream)
        for node in self.nodes:
            stream.enqueue(node)

    def _checked(self, stream):
        stream = stream or get_current_stream()
        if stream.device_id != self._device:
            raise CUDARuntimeError(CUresult.CUDA_ERROR_INVALID_VALUE, "(the graph is another GPU's)")
        if stream._capture:
            stream._capture.refuse("launching a graph")
        return stream


class Event:
    def __init__(self):
        self._device = runtime_device()
        self._pending = 0
        self._slowdown = None  # when the GPU reached it

    @property
    def done(self):
        _capture.check_unsafe_call("cudaEventQuery")
        return not self._pending

    def record(self, stream=None):
        stream = stream or get_current_stream()
        if stream.device_id != self._device:
            raise CUDARuntimeError(CUresult.CUDA_ERROR_INVALID_HANDLE, "(the event is another GPU's)")
        self._pending += 1
        stream.enqueue(Work("event", self._reach))

    def _reach(self):
        self._pending -= 1
        self._slowdown = emulated_machine.slowdown()


def get_elapsed_time(start, stop):
    for event in (start, stop):
        if event._pending:
            raise CUDARuntimeError(CUresult.CUDA_ERROR_NOT_READY)
        if event._slowdown is None:
            raise CUDARuntimeError(CUresult.CUDA_ERROR_INVALID_HANDLE, "(the event was never recorded)")
    return ELAPSED_MS * stop._slowdown


def get_current_stream():
    """Each thread has one for each device."""
    return _thread.streams[current_device()][-1] or _default_stream(current_device())


def stream_at(pointer):
    if not pointer:
        return _default_stream(current_device())
    if pointer not in _by_pointer:
        raise CUDARuntimeError(CUresult.CUDA_ERROR_INVALID_HANDLE, f"(no stream is at {pointer:#x})")
    return _by_pointer[pointer]


def launch_graph(graph_pointer, stream_pointer):
    if graph_pointer not in _graphs:
        raise CUDARuntimeError(CUresult.CUDA_ERROR_INVALID_HANDLE, "(the graph has been destroyed)")
    _graphs[graph_pointer].launch(stream_at(stream_pointer))


def is_capturing(pointer):
    return stream_at(pointer).is_capturing()


def synchronize_device():
    device = runtime_device()
    streams = [_default_stream(device), *_streams_of(device)]
    for stream in streams:
        if stream._capture:
            stream._capture.refuse("waiting for the device")
    for stream in streams:
        stream._drain()


def _default_stream(device):
    return _default_streams.setdefault(device, Stream.__new__(Stream)._register(0, device, non_blocking=False))


def _foreign_stream(pointer):
    return _by_pointer.get(pointer) or Stream.__new__(Stream)._register(pointer, runtime_device(), non_blocking=True)


def _streams_of(device):
    return [stream for stream in list(_by_pointer.values()) if stream.device_id == device]
