"""Devices and contexts. Each thread has a current device, and no current context until the runtime binds one."""

import threading
from contextlib import ExitStack

import emulated_machine

from collectors.files import cache_folder, locked

from ._errors import CUDADriverError, CUDARuntimeError, CUresult

primary_contexts = set()  # the devices on which this process has one
_exclusive_locks = ExitStack()
_creating = threading.Lock()


class _Thread(threading.local):
    def __init__(self):
        self.device = 0
        self.has_context = False
        self.outer_devices = []


_thread = _Thread()


def current_device():
    """cudaGetDevice, which binds no context."""
    return _thread.device


def set_device(ordinal):
    """cudaSetDevice, which since CUDA 12 also creates the device's primary context."""
    machine = emulated_machine.current()
    if not 0 <= ordinal < machine.gpus:
        raise CUDARuntimeError(CUresult.CUDA_ERROR_INVALID_DEVICE)
    with _creating:
        if machine.exclusive_process and ordinal not in primary_contexts:
            lock = locked(cache_folder() / "emulated" / f"gpu{ordinal}.lock", wait=False)
            if not _exclusive_locks.enter_context(lock):
                raise CUDARuntimeError(CUresult.CUDA_ERROR_DEVICE_UNAVAILABLE, "(another process has a context)")
        primary_contexts.add(ordinal)
    _thread.device = ordinal
    _thread.has_context = True


def runtime_device():
    """The device of a runtime call, which binds a context if the thread has none."""
    if not _thread.has_context:
        set_device(_thread.device)
    return _thread.device


def driver_device():
    """The device of a driver call, which needs a current context."""
    if not _thread.has_context:
        raise CUDADriverError(CUresult.CUDA_ERROR_INVALID_CONTEXT)
    return _thread.device


def release_contexts():
    """As the end of the process would."""
    primary_contexts.clear()
    _exclusive_locks.close()


class Device:
    __hash__ = None

    def __init__(self, device=None):
        self.id = current_device() if device is None else int(device)
        self.attributes = {"MultiProcessorCount": emulated_machine.SMS}

    def __eq__(self, other):
        return self.id == other.id

    def __enter__(self):
        outer = current_device()
        if outer != self.id:
            self.use()
        _thread.outer_devices.append(outer)
        return self

    def __exit__(self, *_):
        set_device(_thread.outer_devices.pop())

    def use(self):
        set_device(self.id)
        return self
