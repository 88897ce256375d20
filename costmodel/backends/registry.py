"""The back ends, and their kernel families. A new kind of device needs its own package and a line here."""

from collectors.device import Device
from costmodel.backends.cpu.backend import CpuBackend
from costmodel.backends.cuda.backend import CudaBackend
from costmodel.backends.interface import Backend
from costmodel.kernels.family import Family

_ALL: tuple[Backend, ...] = (CudaBackend(), CpuBackend())

BACKENDS: dict[str, Backend] = {backend.kind: backend for backend in _ALL}
FAMILIES: dict[str, Family] = {family.name: family for backend in _ALL for family in backend.families}


def backend_of(device: Device) -> Backend:
    return BACKENDS[device.kind]


def backend_of_language(language: str) -> Backend:
    for backend in _ALL:
        if backend.language == language:
            return backend
    raise ValueError(f"no back end compiles the language {language!r}")
