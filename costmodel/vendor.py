"""Times a tuned kernel beside the vendor's libraries: in turns, in one process, on the same data and threads."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from collectors.check_data import CheckData, relative_error
from collectors.device import Target
from collectors.files import locked
from collectors.platforms import platform_of
from costmodel.backends.registry import backend_of
from costmodel.backends.timing import Call, Sampler, Timer, time_in_turns
from costmodel.kernels.arrays import as_numpy, as_torch
from costmodel.programs import catalog
from costmodel.programs.errors import TuningError
from costmodel.search.result import TuneResult
from costmodel.tasks.operators import Conv2d, GemmOperator, Operator

OURS = "costmodel"
LIBRARIES = ("NumPy", "PyTorch", "cuBLAS", "cuDNN")
# A library's threads spin for a while after a call, and would slow the next one's turn. Each runs this long untimed.
WARM_UP_S = 0.15
TURN_S = 0.05
MIN_CALLS_IN_A_TURN = 2
LIBRARY_TOLERANCE = 1e-2  # only to prove that all compute the same thing
TOLERANCE_FACTOR = 4  # a library may round more often than our kernels do

Functions = Mapping[str, Callable[..., Any]]


def compare(result: TuneResult, target: Target, rounds: int = 7) -> dict[str, float]:
    """The median microseconds of our kernel, under `OURS`, and of each library."""
    return {name: statistics.median(times) for name, times in in_turns(result, target, rounds, {}).items()}


def in_turns(result: TuneResult, target: Target, rounds: int, rivals: Functions) -> dict[str, list[float]]:
    """Each turn's microseconds: of our kernel, of a GEMM's or convolution's libraries, and of rivals on tensors."""
    task = result.task
    assert isinstance(task, Operator)
    on_host = platform_of(target.device).is_host
    functions: Functions = {OURS: result.kernel, **rivals}
    with locked(target.lock_path), threadpool_limits(target.device.units if on_host else None), torch.no_grad():
        data = catalog.check_data(task, target.device)
        samplers = (_host_samplers if on_host else _gpu_samplers)(task, functions, data, target)
        return time_in_turns(samplers, rounds)


def speed_up(times_us: Mapping[str, float]) -> float:
    """Over the fastest library."""
    return min(time_us for name, time_us in times_us.items() if name in LIBRARIES) / times_us[OURS]


def with_torch(task: GemmOperator, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    if not isinstance(task, Conv2d):
        return torch.nn.functional.linear(x, w)
    image = x.permute(0, 3, 1, 2)  # channels last, without a copy
    filters = w.permute(0, 3, 1, 2)
    return torch.nn.functional.conv2d(image, filters, stride=task.stride, padding=task.padding).permute(0, 2, 3, 1)


def with_numpy(task: GemmOperator, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """NumPy has no convolution, so it gets the usual im2col and GEMM."""
    m, n, k = task.mnk
    if isinstance(task, Conv2d):
        margin = (task.padding, task.padding)
        padded = np.pad(x, ((0, 0), margin, margin, (0, 0))) if task.padding else x
        windows = np.lib.stride_tricks.sliding_window_view(padded, (task.filter, task.filter), (1, 2))
        x = windows[:, :: task.stride, :: task.stride].transpose(0, 1, 2, 4, 5, 3)
    return x.reshape(m, k) @ w.reshape(n, k).T


def _host_samplers(task: Operator, functions: Functions, data: CheckData, target: Target) -> dict[str, Sampler]:
    """Each is called as a user would call it, so every call packs its operands and allocates its result."""
    arrays = _inputs(data)
    tensors = list(map(as_torch, arrays))
    calls = {name: partial(function, *(arrays if name == OURS else tensors)) for name, function in functions.items()}
    if isinstance(task, GemmOperator):
        if task.dtype == "float32":  # NumPy's BLAS has no bfloat16
            calls["NumPy"] = partial(with_numpy, task, *arrays)
        calls["PyTorch"] = partial(with_torch, task, *tensors)
    for name, call in calls.items():
        _require_agreement(name, as_numpy(call()), data)
    timer = backend_of(target.device).timer(target)
    return {name: partial(_host_turn, timer, call) for name, call in calls.items()}


def _host_turn(timer: Timer, call: Call) -> float:
    sample = timer.sampler([call])
    warm_at = time.perf_counter() + WARM_UP_S
    while time.perf_counter() < warm_at:
        call()
    times_us: list[float] = []
    while len(times_us) < MIN_CALLS_IN_A_TURN or sum(times_us) < 1e6 * TURN_S:
        times_us.append(sample())
    return statistics.median(times_us)


def _gpu_samplers(task: Operator, functions: Functions, data: CheckData, target: Target) -> dict[str, Sampler]:
    """By the method of the records: a graph of launches, each on its own tensors."""
    backend = backend_of(target.device)
    functions = dict(functions)
    if isinstance(task, GemmOperator):
        functions["cuDNN" if isinstance(task, Conv2d) else "cuBLAS"] = partial(with_torch, task)
    tensors = [as_torch(array).to(backend.array_device(target)) for array in _inputs(data)]
    copies = [[tensor.clone() for tensor in tensors] for _ in range(data.launches)]
    samplers = {}
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        for name, function in functions.items():
            _require_agreement(name, function(*tensors).float().numpy(force=True), data)
            samplers[name] = backend.timer(target).sampler([partial(function, *copy) for copy in copies])
    return samplers


def _inputs(data: CheckData) -> list[np.ndarray]:
    return [np.asarray(buffer.initial) for buffer in data.buffers[:-1]]


def _require_agreement(name: str, result: np.ndarray, data: CheckData) -> None:
    error = relative_error(result, data.buffers[-1])
    if error > max(LIBRARY_TOLERANCE, TOLERANCE_FACTOR * data.tolerance):
        raise TuningError(f"{name} is off by {error:.3g}, so the comparison would mean nothing")
