"""`predict_latency`"""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import torch

from collectors.errors import DeviceError
from collectors.targets import LOCAL_NAME, find_targets
from costmodel.devices.catalog import advice_for, find_gpu, gpu_of
from costmodel.devices.gpu import Gpu
from costmodel.latency import RUNTIMES
from costmodel.latency.eager import eager_table
from costmodel.latency.torch_calls import TORCH_DTYPES
from costmodel.latency.tracing import trace_eager
from costmodel.models.registry import ModelLike, known_device
from costmodel.tasks.dtypes import dtype_name
from costmodel.tasks.errors import TaskError

AUTOCAST_DTYPES = ("float16", "bfloat16")


def predict_latency(
    module: torch.nn.Module,
    inputs: Any,
    keywords: Mapping[str, Any] | None = None,
    *,
    device: str = "auto",
    model: ModelLike | None = None,
    dtype: Any = None,
    runtime: str = "costmodel",
    autocast: bool = False,
) -> pd.DataFrame:
    """Predicts one forward pass in eval mode, and returns a row for each kernel. Nothing is measured.

    The total is the sum of `predicted_us`. A row also has the `layer`, its `task`, the path of its `module`, its
    `shapes`, an interval from `low_us` to `high_us`, its `bound`, the device's part `kernel_us`, and its `source`.

    Args:
        module: With `runtime="pytorch"` it is never run, and may be on the meta device.
        inputs: The one input, or a tuple of them.
        keywords: The keyword inputs.
        device: One of this host, a GPU that `costmodel devices` lists, or a YAML file that describes one.
        model: The model of the kernels, as a name or a folder. By default it is the shipped one.
        dtype: Of the weights and the activations. With `runtime="pytorch"` it is by default the module's own.
        runtime: `costmodel` for our kernels under torch.compile, or `pytorch` for eager PyTorch on a GPU.
        autocast: Whether eager PyTorch runs under `torch.autocast`, with `dtype` as the lower precision.

    Example:
        >>> rows = costmodel.predict_latency(module, (x,), device="rtx-4090", dtype="float16", runtime="pytorch")
        >>> rows["predicted_us"].sum()
    """
    (table,) = latency_tables(module, inputs, keywords, [device], model, dtype, runtime, autocast).values()
    return table


def latency_tables(
    module: torch.nn.Module,
    inputs: Any,
    keywords: Mapping[str, Any] | None,
    devices: Sequence[str],
    model: ModelLike | None,
    dtype: Any,
    runtime: str,
    autocast: bool,
) -> dict[str, pd.DataFrame]:
    """A table for each device, by its name."""
    if runtime not in RUNTIMES:
        raise TaskError(f"runtime is {runtime!r}, but must be {' or '.join(RUNTIMES)}")
    dtype = dtype_name(dtype)
    if runtime == "pytorch":
        gpus = [eager_gpu(device) for device in devices]
        trace = trace_eager(module, inputs, keywords, **_precision(dtype, autocast))
        return {gpu.name: eager_table(trace, gpu, model, tfloat32=dtype == "tfloat32") for gpu in gpus}
    if autocast:
        raise TaskError("autocast applies only to eager PyTorch; add runtime=pytorch")
    # Imported here, since the graph passes take a second to load.
    from costmodel.latency.compiled import module_table

    described = [known_device(str(device), model) for device in devices]
    return {device.name: module_table(module, inputs, keywords, device, model, dtype) for device in described}


def eager_gpu(name: str) -> Gpu:
    """The GPU of the catalogue or of a YAML file that a name stands for, which may be this host's."""
    if not LOCAL_NAME.fullmatch(str(name)):
        return find_gpu(name)
    device = find_targets(name)[0].device
    if gpu := gpu_of(device):
        return gpu
    raise DeviceError(
        f"eager PyTorch is predicted for whole GPUs of the catalogue, and {name} is {device.name}; "
        f"name one, as in device=rtx-4090: {advice_for(device.name)}"
    )


def _precision(dtype: str | None, autocast: bool) -> dict[str, Any]:
    """The `dtype` or the `autocast` of `trace_eager`."""
    allowed = AUTOCAST_DTYPES if autocast else tuple(TORCH_DTYPES)
    if dtype is not None and dtype not in allowed:
        under = " under autocast, where it is the lower precision" if autocast else ""
        raise TaskError(f"dtype is {dtype!r}, but must be one of {', '.join(allowed)}{under}")
    if autocast:
        return {"autocast": TORCH_DTYPES[dtype or "float16"]}
    return {"dtype": TORCH_DTYPES[dtype] if dtype else None}
