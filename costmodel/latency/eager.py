"""The predicted latency of eager PyTorch on a GPU."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd

from costmodel.devices.gpu import GIB, Gpu
from costmodel.kernels.library import LibraryKernel
from costmodel.latency.graph_model import is_like_training, shipped_graph_model
from costmodel.latency.kernel_times import kernel_predictions
from costmodel.latency.launch_graph import LaunchGraph
from costmodel.latency.lowering import Launch
from costmodel.latency.operations import EagerTrace, Operation
from costmodel.latency.rows import UNCALIBRATED_SPREAD, Row
from costmodel.latency.timeline import with_waits_us
from costmodel.models.library.prediction import KernelPrediction, predict_kernels
from costmodel.models.novelty import FarFromTraining
from costmodel.models.registry import ModelLike
from costmodel.search.ranking import ANALYTIC

NOTABLE_SHARE = 0.05  # of the total time


def eager_table(trace: EagerTrace, gpu: Gpu, model: ModelLike | None = None, tfloat32: bool = False) -> pd.DataFrame:
    """A row for each launch. Its `attrs` say how much memory the pass needs, and whether the GPU has that."""
    graph = LaunchGraph.of(trace)
    if tfloat32:
        graph = graph.with_tfloat32_products()
    predictions = kernel_predictions([launch.kernel for launch in graph.launches], gpu, model)
    if model != ANALYTIC and is_like_training(graph, gpu):
        predictions = shipped_graph_model().corrected(graph, predictions, gpu)
    idle_us = graph.idle_us(np.array([prediction.time_us for prediction in predictions]))
    rows = [
        _row(launch, prediction, idle, call.module, _shapes(call.operation))
        for launch, call, prediction, idle in zip(graph.launches, graph.calls, predictions, idle_us, strict=True)
    ]
    table = pd.DataFrame(rows, columns=Row._fields)
    table.attrs = {"weight_bytes": trace.weight_bytes, "activation_bytes": trace.activation_bytes}
    table.attrs["fits"] = _check_memory(trace, gpu)
    _warn_of_unknown_operators(table)
    _warn_of_missing_bfloat16(graph, gpu)
    return table


def kernel_table(kernel: LibraryKernel, gpu: Gpu, model: ModelLike | None = None) -> pd.DataFrame:
    """One row, for the GPU's time alone, with nothing in the cache."""
    (prediction,) = predict_kernels([kernel], gpu, model)
    launch = Launch(kernel.name.partition("-")[0], kernel, read_bytes=0, written_bytes=0)
    return pd.DataFrame([_row(launch, prediction, idle_us=0, module="", shapes="")])


def _row(launch: Launch, prediction: KernelPrediction, idle_us: float, module: str, shapes: str) -> Row:
    """The time for which the GPU waits for a launch counts as that launch's."""
    gpu_us = prediction.time_us
    if not launch.has_rule:  # it reads and writes that much, but may do far more
        prediction = replace(prediction, source="roofline", high_us=prediction.high_us * UNCALIBRATED_SPREAD)
    times_us = np.array([gpu_us, prediction.low_us, prediction.high_us])
    total_us, low_us, high_us = with_waits_us(times_us, np.array(idle_us)).tolist()
    return Row(
        layer=launch.operator,
        task=launch.kernel.name if launch.has_rule else None,
        source="overhead" if idle_us > gpu_us and launch.has_rule else prediction.source,
        predicted_us=total_us,
        low_us=low_us,
        high_us=high_us,
        bound="host" if idle_us > 0 else prediction.bound,
        module=module,
        shapes=shapes,
        kernel_us=gpu_us,
    )


def _shapes(operation: Operation) -> str:
    return " -> ".join(" ".join(map(str, side)) for side in (operation.inputs, operation.outputs[:1]))


def _check_memory(trace: EagerTrace, gpu: Gpu) -> bool:
    """Whether the pass fits in the GPU's memory. It warns if not."""
    free_bytes = gpu.free_memory_bytes
    if trace.weight_bytes + trace.activation_bytes <= free_bytes:
        return True
    needs = f"the weights ({trace.weight_bytes / GIB:,.1f} GiB)"
    if trace.weight_bytes <= free_bytes:
        needs += f" and the activations ({trace.activation_bytes / GIB:,.1f} GiB)"
    usable = f"{free_bytes / GIB:,.1f} GiB that {gpu.name} has free"
    warnings.warn(f"{needs} will not fit in the {usable}; the times are as if they did", stacklevel=4)
    return False


def _warn_of_missing_bfloat16(graph: LaunchGraph, gpu: Gpu) -> None:
    uses_bfloat16 = any(launch.kernel.dtype == "bfloat16" for launch in graph.launches)
    if uses_bfloat16 and "float16" in gpu.tflops and "bfloat16" not in gpu.tflops:
        warnings.warn(f"{gpu.name} multiplies bfloat16 at the rate of float32; dtype=float16 is faster", stacklevel=4)


def _warn_of_unknown_operators(table: pd.DataFrame) -> None:
    unknown = table[table["source"] == "roofline"]
    if unknown["predicted_us"].sum() > NOTABLE_SHARE * table["predicted_us"].sum():
        operators = ", ".join(unknown["layer"].unique())
        message = f"{operators}: counted only by the bytes that are read and written, so the time may be far longer"
        warnings.warn(message, FarFromTraining, stacklevel=4)
