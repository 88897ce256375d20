"""Traces a module's forward pass on the meta device, where nothing is computed and no weight is copied."""

import copy
import itertools
from collections import OrderedDict
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from costmodel.latency.autocast import cuda_autocast
from costmodel.latency.known_values import MAX_BYTES, KnownValues
from costmodel.latency.operations import EagerTrace
from costmodel.latency.recorder import Recorder
from costmodel.tasks.errors import TaskError

MAX_ERROR_CHARACTERS = 500


def trace_eager(
    module: torch.nn.Module,
    inputs: Any,
    keywords: Mapping[str, Any] | None = None,
    *,
    dtype: torch.dtype | None = None,
    autocast: torch.dtype | None = None,
) -> EagerTrace:
    """Returns the calls of one forward pass in eval mode. The module and its inputs are left as they are.

    Args:
        module: On any device, the meta device too.
        inputs: The one input, or a tuple of them.
        keywords: The keyword inputs.
        dtype: To which floating-point weights and inputs are converted, as by `module.to(dtype)`.
        autocast: The lower precision of `torch.autocast`, if the pass runs under it.
    """
    if not isinstance(module, torch.nn.Module):
        raise TaskError(f"an nn.Module is needed, not a {type(module).__name__}")
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise TaskError("a TorchScript module does not run eagerly; give the module that it was made from")
    given = (inputs if isinstance(inputs, tuple) else (inputs,), dict(keywords or {}))
    values = KnownValues()
    recorder = Recorder(values)
    try:
        twin, (args, kwargs), input_bytes = _meta_copies(module, given, dtype, values)
        _report_module_calls(twin, recorder)
        weight_bytes = sum(tensor.nbytes for tensor in itertools.chain(twin.parameters(), twin.buffers()))
        with torch.inference_mode(), cuda_autocast(autocast), recorder:
            twin(*args, **kwargs)
    except Exception as error:
        place = f" in {recorder.module_path}" if recorder.module_path else ""
        cause = str(error).strip()[:MAX_ERROR_CHARACTERS] or type(error).__name__
        raise TaskError(f"cannot follow {type(module).__name__} on the meta device{place}: {cause}") from error
    return EagerTrace(recorder.calls, weight_bytes, input_bytes + recorder.peak_bytes)


def _meta_copies(
    module: torch.nn.Module, given: Any, dtype: torch.dtype | None, values: KnownValues
) -> tuple[torch.nn.Module, Any, int]:
    """Copies the module and its inputs with meta tensors in place of theirs, and counts the inputs' bytes."""
    twins = _empty_twins(module)  # deepcopy takes these in place of copies
    inputs = _tensors_held(given, set())
    for tensor in inputs + _tensors_held(module, set(twins)):
        twins[id(tensor)] = _meta_twin(tensor, dtype, values)
    for tensor in inputs:
        twin = twins[id(tensor)]
        if tensor.is_meta and not tensor.is_floating_point() and twin.nbytes <= MAX_BYTES:
            values.remember(twin, torch.ones((), device="cpu"))  # as a mask without padding is
    input_bytes = sum(twins[id(tensor)].nbytes for tensor in inputs)
    # torch.compile wraps a module, and keeps it under this name.
    twin_module, twin_inputs = copy.deepcopy((getattr(module, "_orig_mod", module), given), twins)
    return twin_module.eval(), twin_inputs, input_bytes


def _empty_twins(module: torch.nn.Module) -> dict[int, Any]:
    """Each module has a dozen empty tables of hooks, on which deepcopy would spend most of its time."""
    attributes = [value for part in module.modules() for value in vars(part).values()]
    return {id(value): type(value)() for value in attributes if type(value) in (OrderedDict, dict, set) and not value}


def _tensors_held(value: Any, seen: set[int]) -> list[torch.Tensor]:
    """The tensors in containers and in objects' attributes, such as those of a cache of keys and values."""
    if id(value) in seen or value is None or isinstance(value, bool | int | float | str | type):
        return []
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        parts = list(value.values())
    elif isinstance(value, list | tuple | set):
        parts = list(value)
    else:
        parts = [] if isinstance(value, ModuleType) else list(getattr(value, "__dict__", {}).values())
    return [tensor for part in parts for tensor in _tensors_held(part, seen)]


def _meta_twin(tensor: torch.Tensor, dtype: torch.dtype | None, values: KnownValues) -> torch.Tensor:
    floating = tensor.is_floating_point()
    twin = torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=dtype if floating and dtype else tensor.dtype, device="meta"
    )
    if not tensor.is_meta and (not floating or tensor.dim() == 0) and 0 not in tensor.stride():
        values.remember(twin, tensor.detach())
    return torch.nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else twin


def _report_module_calls(module: torch.nn.Module, recorder: Recorder) -> None:
    for path, part in module.named_modules():
        part.register_forward_pre_hook(lambda *_, path=path: recorder.enter_module(path), prepend=True)
        part.register_forward_hook(lambda *_: recorder.leave_module())
