"""Times a tuned kernel beside the vendor's libraries: in turns, in one process, on the same data and threads."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from collectors.bench import REPLAYS
from collectors.builder import Builder
from collectors.check_data import CheckData, relative_error
from collectors.collector import harness_source
from collectors.device import Target
from collectors.files import locked
from costmodel.programs import catalog
from costmodel.programs.errors import TuningError
from costmodel.search.result import TuneResult
from costmodel.tasks.operators import Conv2d, Operator, Product

OURS = "costmodel"
LIBRARIES = ("NumPy", "PyTorch", "cuBLAS", "cuDNN")
# A library's threads spin for a while after a call, and would slow the next one's turn. Each runs this long untimed.
WARM_UP_S = 0.15
TURN_S = 0.05
LIBRARY_TOLERANCE = 1e-2  # only to prove that all compute the same thing

Turn = Callable[[], float]
Calls = Mapping[str, Callable[..., Any]]


def compare(result: TuneResult, target: Target, rounds: int = 7) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in in_turns(result, target, rounds, {}).items()}


def in_turns(result: TuneResult, target: Target, rounds: int, rivals: Calls) -> dict[str, list[float]]:
    """Each turn's microseconds: of our kernel, under `OURS`; of a product's libraries; and of rivals, given tensors."""
    task = result.task
    calls: Calls = {OURS: result.kernel, **rivals}
    assert isinstance(task, Operator)
    with (
        locked(target.lock_path),
        threadpool_limits(target.device.units if target.device.kind == "cpu" else None),
        torch.no_grad(),
    ):
        data = catalog.check_data(task, target.device)
        turns = (_cpu_turns if target.device.kind == "cpu" else _gpu_turns)(task, calls, data, target)
        timings = [{name: turn() for name, turn in turns.items()} for _ in range(rounds)]
    return {name: [timing[name] for timing in timings] for name in turns}


def speed_up(times_us: Mapping[str, float]) -> float:
    """Over the fastest library."""
    return min(time_us for name, time_us in times_us.items() if name in LIBRARIES) / times_us[OURS]


def with_torch(task: Product, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    if not isinstance(task, Conv2d):
        return torch.nn.functional.linear(x, w)
    image, filters = x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2)  # channels last, without a copy
    return torch.nn.functional.conv2d(image, filters, stride=task.stride, padding=task.padding).permute(0, 2, 3, 1)


def with_numpy(task: Product, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """NumPy has no convolution, so it gets the usual im2col and product."""
    m, n, k = task.mnk
    if isinstance(task, Conv2d):
        margin = (task.padding, task.padding)
        padded = np.pad(x, ((0, 0), margin, margin, (0, 0))) if task.padding else x
        windows = np.lib.stride_tricks.sliding_window_view(padded, (task.filter, task.filter), (1, 2))
        x = windows[:, :: task.stride, :: task.stride].transpose(0, 1, 2, 4, 5, 3)
    return x.reshape(m, k) @ w.reshape(n, k).T


def _cpu_turns(task: Operator, functions: Calls, data: CheckData, target: Target) -> dict[str, Turn]:
    """Each is called as a user would call it, so every call packs its operands and allocates its result."""
    arrays = [np.asarray(buffer.initial) for buffer in data.buffers[:-1]]
    tensors = list(map(torch.from_numpy, arrays))
    calls = {name: partial(call, *(arrays if name == OURS else tensors)) for name, call in functions.items()}
    if isinstance(task, Product):
        calls |= {"NumPy": partial(with_numpy, task, *arrays), "PyTorch": partial(with_torch, task, *tensors)}
    _require_agreement({name: np.asarray(call()) for name, call in calls.items()}, data)

    def turn(call: Callable[[], Any]) -> float:
        _call_for(call, WARM_UP_S, 1)
        return statistics.median(_call_for(call, TURN_S, 2))

    return {name: partial(turn, call) for name, call in calls.items()}


def _call_for(call: Callable[[], Any], seconds: float, fewest: int) -> list[float]:
    times_us: list[float] = []
    while len(times_us) < fewest or sum(times_us) < 1e6 * seconds:
        start = time.perf_counter()
        call()
        times_us.append(1e6 * (time.perf_counter() - start))
    return times_us


def _gpu_turns(task: Operator, functions: Calls, data: CheckData, target: Target) -> dict[str, Turn]:
    """By the collector's method: a graph of launches, each on its own tensors, with L2 emptied before each replay."""
    import cupy as cp

    from collectors.cuda.bench import CudaTimer

    previous = cp.cuda.get_current_stream()
    timer = CudaTimer(target, Builder().require(harness_source(target.device)))
    previous.use()
    stream = torch.cuda.ExternalStream(timer.stream.ptr, target.ordinal)
    calls = dict(functions)
    if isinstance(task, Product):
        calls["cuDNN" if isinstance(task, Conv2d) else "cuBLAS"] = partial(with_torch, task)
    graphs = {name: torch.cuda.CUDAGraph() for name in calls}
    with torch.cuda.stream(stream), torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        copies = [
            [torch.from_numpy(np.asarray(b.initial)).to(stream.device) for b in data.buffers[:-1]]
            for _ in range(data.launches)
        ]
        # This first call also lets cuDNN choose its algorithm, and ours allocate its workspace.
        _require_agreement({name: call(*copies[0]).cpu().numpy() for name, call in calls.items()}, data)
        alive = [copies]
        for name, call in calls.items():
            graphs[name].capture_begin()
            alive.append([call(*copy) for copy in copies])
            graphs[name].capture_end()

    def turn(graph: torch.cuda.CUDAGraph, tensors: object) -> float:
        replay = partial(cp.cuda.runtime.graphLaunch, graph.raw_cuda_graph_exec(), timer.stream.ptr)
        for _ in range(REPLAYS):
            timer.queue(replay, len(copies), "evict")
        replays = timer.collect()
        return statistics.median(r.launch_us for r in [r for r in replays if not r.stalled] or replays)

    return {name: partial(turn, graph, alive) for name, graph in graphs.items()}


def _require_agreement(results: Mapping[str, np.ndarray], data: CheckData) -> None:
    for name, result in results.items():
        if (error := relative_error(result, data.buffers[-1])) > LIBRARY_TOLERANCE:
            raise TuningError(f"{name} is off by {error:.3g}, so the comparison would mean nothing")
