"""ONNX Runtime and OpenVINO, each with its own converter and its full optimisations, in float32.

pip install onnxruntime onnxscript openvino && pip uninstall openvino-telemetry
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

Run = Callable[[torch.Tensor], np.ndarray]  # gives the first output


def onnxruntime_run(model: torch.nn.Module, example: torch.Tensor, any_shape: bool = False) -> Run:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    shapes: Any = (dict.fromkeys(range(example.ndim), torch.export.Dim.DYNAMIC),) if any_shape else None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, (example,), path, dynamic_shapes=shapes, external_data=False, verbose=False)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x.numpy()})[0]


def openvino_run(model: torch.nn.Module, example: torch.Tensor) -> Run:
    import openvino

    converted = openvino.convert_model(model, example_input=example, input=[example.shape])
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than the others
    }
    request = openvino.Core().compile_model(converted, "CPU", settings).create_infer_request()
    return lambda x: request.infer([x.numpy()], share_inputs=True, share_outputs=True)[0]


PEERS = {"onnxruntime": onnxruntime_run, "openvino": openvino_run}
