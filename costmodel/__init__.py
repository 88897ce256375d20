"""Learned cost models, datasets and a kernel tuner for tensor programs.

The names in `__all__` are the public surface. Every module below this one is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collectors.errors import DatasetError, DeviceError
    from costmodel.data.reading import read
    from costmodel.dispatch.dynamic_kernel import DynamicKernel
    from costmodel.dispatch.variants import Variants
    from costmodel.graphs.modules import extract_tasks, predict_latency
    from costmodel.integrations.torch_compile import compile_summary
    from costmodel.kernels.parameters import InOut, Output
    from costmodel.models.features import plan_features
    from costmodel.models.interface import CostModel, ModelError
    from costmodel.models.novelty import FarFromTraining
    from costmodel.models.registry import load_model
    from costmodel.programs.custom import CustomKernel
    from costmodel.programs.errors import TuningError
    from costmodel.search.ask_tell import Search, constrained_space
    from costmodel.search.result import TuneResult
    from costmodel.search.tuning import tune, tune_network
    from costmodel.tasks.errors import TaskError
    from costmodel.tasks.expressions import expression
    from costmodel.tasks.names import task

__all__ = [
    "CostModel",
    "CustomKernel",
    "DatasetError",
    "DeviceError",
    "DynamicKernel",
    "FarFromTraining",
    "InOut",
    "ModelError",
    "Output",
    "Search",
    "TaskError",
    "TuneResult",
    "TuningError",
    "Variants",
    "compile_summary",
    "constrained_space",
    "expression",
    "extract_tasks",
    "load_model",
    "plan_features",
    "predict_latency",
    "read",
    "task",
    "tune",
    "tune_network",
]

# Imported on first use, so that `import costmodel` and `costmodel --help` stay instant.
_MODULE_OF = {
    "CostModel": "costmodel.models.interface",
    "CustomKernel": "costmodel.programs.custom",
    "DatasetError": "collectors.errors",
    "DeviceError": "collectors.errors",
    "DynamicKernel": "costmodel.dispatch.dynamic_kernel",
    "FarFromTraining": "costmodel.models.novelty",
    "InOut": "costmodel.kernels.parameters",
    "ModelError": "costmodel.models.interface",
    "Output": "costmodel.kernels.parameters",
    "Search": "costmodel.search.ask_tell",
    "TaskError": "costmodel.tasks.errors",
    "TuneResult": "costmodel.search.result",
    "TuningError": "costmodel.programs.errors",
    "Variants": "costmodel.dispatch.variants",
    "compile_summary": "costmodel.integrations.torch_compile",
    "constrained_space": "costmodel.search.ask_tell",
    "expression": "costmodel.tasks.expressions",
    "extract_tasks": "costmodel.graphs.modules",
    "load_model": "costmodel.models.registry",
    "plan_features": "costmodel.models.features",
    "predict_latency": "costmodel.graphs.modules",
    "read": "costmodel.data.reading",
    "task": "costmodel.tasks.names",
    "tune": "costmodel.search.tuning",
    "tune_network": "costmodel.search.tuning",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'costmodel' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
