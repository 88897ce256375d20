"""The tasks that the torch.compile backend builds for a module.

They come from the backend itself, since torch.export traces some layers differently, and takes no graph breaks.
"""

import warnings
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from collectors.device import Target
from costmodel.backends.registry import backend_of
from costmodel.graphs.compiling import TasksListed, listing_tasks
from costmodel.graphs.modules import as_tuple
from costmodel.integrations.torch_compile import backend
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Operator


def backend_tasks(
    module: torch.nn.Module, inputs: Any, target: Target, dtype: str | None, options: dict[str, Any] | None = None
) -> list[Operator]:
    """Moves the module to the target and runs it once. Returns a task for each kernel that the backend would build.

    Without `dtype`, each tensor keeps its own, or takes the device's default if our kernels there lack that one.
    `options` are the backend's, of which `freezing` and `passes` change the tasks.

    Raises:
        TaskError: If the module does not run there, or the backend leaves all of it to PyTorch.
    """
    if not isinstance(module, torch.nn.Module):
        raise TaskError(f"an nn.Module is needed, not a {type(module).__name__}")
    device = backend_of(target.device).array_device(target)
    torch.compiler.reset()  # a graph that is already compiled would not reach the backend
    try:
        with listing_tasks() as tasks, torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", f".*{TasksListed.__name__}")
            arguments = moved(module, inputs, target, dtype)
            torch.compile(module.eval(), backend=backend, options=options)(*arguments)
    except Exception as error:
        raise TaskError(f"{type(module).__name__} does not run on {device}: {str(error).strip()[:500]}") from error
    finally:
        torch.compiler.reset()
    if not tasks:
        raise TaskError(f"torch.compile leaves all of {type(module).__name__} to PyTorch on {device}")
    return tasks


def moved(module: torch.nn.Module, inputs: Any, target: Target, dtype: str | None) -> tuple[Any, ...]:
    """Moves the module to the target in place, and returns its inputs there."""
    device = backend_of(target.device).array_device(target)
    dtypes = [getattr(torch, name) for name in ([dtype] if dtype else backend_of(target.device).dtypes)]

    def converted(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point() and tensor.dtype not in dtypes:
            return tensor.to(device, dtypes[0])
        return tensor.to(device)

    module._apply(converted)
    return tree_map_only(torch.Tensor, converted, as_tuple(inputs))
