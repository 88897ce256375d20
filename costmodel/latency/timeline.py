"""The host's side of eager PyTorch: it issues kernels one by one, and the GPU waits whenever it falls behind."""

from collections.abc import Sequence

import numpy as np

from costmodel.kernels.library import Attention, Convolution, Gemm
from costmodel.latency.lowering import Launch, launches_of
from costmodel.latency.operations import READ_BACK, Call

# The host's microseconds, on a server's core. They are typical figures, and were not fitted.
CALL_US = 8.0  # the interpreter, the dispatcher, the allocator and one launch
CALL_US_BY_KERNEL = {Gemm: 20.0, Convolution: 28.0, Attention: 32.0}  # the library first chooses a kernel
CALL_US_BY_OPERATOR = {"native_batch_norm": 28.0, "native_layer_norm": 16.0, READ_BACK: 15.0}
FURTHER_LAUNCH_US = 5.0  # within one operator
STEP_US = 2.5  # a view, or the call of a module
HOST_SPREAD = 1.7  # hosts differ by about this factor either way
QUEUE_LENGTH = 1024  # launches, by which the host can run ahead


def issue_times_us(calls: Sequence[Call]) -> np.ndarray:
    """The host's time before each launch of these calls."""
    times_us = []
    waiting_us = 0.0
    for call in calls:
        launches = launches_of(call.operation)
        waiting_us += call.host_steps * STEP_US + _call_us(call.operation.name, launches)
        for _ in launches:
            times_us.append(waiting_us)
            waiting_us = FURTHER_LAUNCH_US
        if launches:
            waiting_us = 0.0
    return np.array(times_us)


def _call_us(operator: str, launches: Sequence[Launch]) -> float:
    if operator in CALL_US_BY_OPERATOR:
        return CALL_US_BY_OPERATOR[operator]
    return max((CALL_US_BY_KERNEL.get(type(launch.kernel), CALL_US) for launch in launches), default=CALL_US)


def idle_times_us(issue_us: np.ndarray, gpu_us: np.ndarray, reads_back: Sequence[bool]) -> np.ndarray:
    """How long the GPU waits for each launch, in a pass that starts with an empty queue."""
    idle_us = []
    finished_us = [0.0]
    host_us = 0.0
    for issue, run, read_back in zip(issue_us.tolist(), gpu_us.tolist(), reads_back, strict=True):
        if len(finished_us) > QUEUE_LENGTH:
            host_us = max(host_us, finished_us[-QUEUE_LENGTH])
        host_us += issue
        start_us = max(host_us, finished_us[-1])
        idle_us.append(start_us - finished_us[-1])
        finished_us.append(start_us + run)
        if read_back:
            host_us = finished_us[-1]
    return np.array(idle_us)


def with_waits_us(times_us: np.ndarray, idle_us: np.ndarray) -> np.ndarray:
    """Takes and returns three rows: each launch's time, and the ends of its interval.

    A kernel that the GPU waits for would, if faster or slower, only wait longer or less. So the host sets its interval.
    """
    gpu_us, low_us, high_us = times_us
    total_us = gpu_us + idle_us
    waited_us = [total_us, np.maximum(low_us, total_us / HOST_SPREAD), np.maximum(high_us, total_us * HOST_SPREAD)]
    return np.where(idle_us > 0, waited_us, times_us)
