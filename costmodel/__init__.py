"""Learned cost models, datasets and a kernel tuner for tensor programs.

The names in `__all__` are the public surface. Every module below this one is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collectors.errors import DatasetError, DeviceError
    from costmodel.data.reading import read
    from costmodel.kernels.custom import CustomKernel
    from costmodel.kernels.parameters import InOut, Output
    from costmodel.models.interface import ModelError
    from costmodel.search.loop import TuningError
    from costmodel.search.result import TuneResult
    from costmodel.search.tuning import tune
    from costmodel.tasks.names import task
    from costmodel.tasks.operators import TaskError

__all__ = [
    "CustomKernel",
    "DatasetError",
    "DeviceError",
    "InOut",
    "ModelError",
    "Output",
    "TaskError",
    "TuneResult",
    "TuningError",
    "read",
    "task",
    "tune",
]

# Imported on first use, so that `import costmodel` and `costmodel --help` stay instant.
_MODULE_OF = {
    "CustomKernel": "costmodel.kernels.custom",
    "DatasetError": "collectors.errors",
    "DeviceError": "collectors.errors",
    "InOut": "costmodel.kernels.parameters",
    "ModelError": "costmodel.models.interface",
    "Output": "costmodel.kernels.parameters",
    "TaskError": "costmodel.tasks.operators",
    "TuneResult": "costmodel.search.result",
    "TuningError": "costmodel.search.loop",
    "read": "costmodel.data.reading",
    "task": "costmodel.tasks.names",
    "tune": "costmodel.search.tuning",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'costmodel' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
