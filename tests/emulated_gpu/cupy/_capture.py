"""Stream captures, and the calls that they forbid. A forbidden call also spoils the capture."""

import threading
from dataclasses import dataclass, field

from ._errors import CUDARuntimeError, CUresult

GLOBAL = 0
THREAD_LOCAL = 1
RELAXED = 2

active = []


class _Thread(threading.local):
    mode = GLOBAL


_thread = _Thread()


@dataclass(eq=False)
class Capture:
    mode: int
    thread: threading.Thread = field(default_factory=threading.current_thread)
    nodes: list = field(default_factory=list)
    is_invalidated: bool = False

    def refuse(self, call, status=CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED):
        self.is_invalidated = True
        raise CUDARuntimeError(status, f"({call} during a capture)")


def exchange_thread_mode(mode):
    previous = _thread.mode
    _thread.mode = mode
    return previous


def check_unsafe_call(call):
    """For calls that a graph would not repeat, such as cudaMalloc. The rules are those of cuda.h."""
    if _thread.mode == RELAXED:
        return
    for capture in active:
        if capture.thread is threading.current_thread():
            is_forbidden = capture.mode != RELAXED
        else:
            is_forbidden = capture.mode == GLOBAL and _thread.mode == GLOBAL
        if is_forbidden:
            capture.refuse(call)
