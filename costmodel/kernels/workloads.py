"""The data that an operator's programs are checked and timed on."""

import math
import os

import numpy as np

from collectors.device import Device
from collectors.errors import TooLarge
from collectors.workload import Buffer, Workload
from costmodel.tasks.operators import Operator

# A replay should dwarf the timer's own cost without making large tasks slow to collect. (Work, fewest launches.)
REPLAY_SIZE = {"cuda": (2e11, 2), "cpu": (2e8, 1)}
MOST_LAUNCHES = 8
WEIGHT_COST = {"cuda": 400, "cpu": 20}  # the FLOPs that take as long as reading one weight


def operator_workload(task: Operator, device: Device, seed: int = 0) -> Workload:
    launches = launch_count(task, device)
    x_bytes, w_bytes, y_bytes = task.tensor_bytes
    # The float64 reference, then this process's and the worker's copies.
    require_memory(task.name, (x_bytes + w_bytes + y_bytes) * (16 // task.item_bytes + 2 + launches))
    random, dtype = np.random.default_rng(seed), np.dtype(task.dtype)
    x, w = (random.standard_normal(shape, np.float32) for shape in task.input_shapes.values())
    w /= math.sqrt(task.mnk[2])  # so that outputs are near 1 whatever K is
    x, w = x.astype(dtype, copy=False), w.astype(dtype, copy=False)
    expected = task.reference(x, w).astype(np.float32)
    # A few outputs can all cancel to nearly 0, while their rounding errors stay those of a typical one.
    scale = max(1.0, float(expected.max()), -float(expected.min()))
    output = Buffer(dtype=dtype, expected=expected, scale=scale)
    return Workload(
        buffers=(Buffer(dtype=dtype, initial=x), Buffer(dtype=dtype, initial=w), output),
        tolerance=tolerance(dtype, task.mnk[2]),
        launches=launches,
    )


def tolerance(dtype: np.dtype, terms: int) -> float:
    """As a share of the largest output: rounding to the dtype, plus the drift of a float32 sum of so many terms."""
    summed_in = np.float64 if dtype == np.float64 else np.float32
    return 2 * float(np.finfo(dtype).eps) + 4 * float(np.finfo(summed_in).eps) * math.sqrt(terms)


def launch_count(task: Operator, device: Device) -> int:
    _, n, k = task.mnk
    work, fewest = REPLAY_SIZE[device.kind]
    return max(fewest, min(MOST_LAUNCHES, int(work // (task.flops + WEIGHT_COST[device.kind] * n * k))))


def require_memory(name: str, needed_bytes: int) -> None:
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed_bytes > host_bytes:
        raise TooLarge(
            f"{name} needs about {needed_bytes / 2**30:,.0f} GiB to be checked, and this host has "
            f"{host_bytes / 2**30:.0f} GiB"
        )
