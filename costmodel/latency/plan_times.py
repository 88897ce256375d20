"""The parts of each launch's time by its plan, which the graph model starts from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from costmodel.devices.gpu import Gpu
from costmodel.kernels.library import LibraryKernel
from costmodel.latency.kernel_times import is_warm
from costmodel.models.library.lowering import planned
from costmodel.models.library.work import KernelPlan


class PlanTimes(NamedTuple):
    """Each field has an entry for each kernel."""

    estimate_us: np.ndarray  # a launch, `serial_us`, and the next two as they overlap
    serial_us: np.ndarray
    on_chip_us: np.ndarray  # of the arithmetic or the cache, whichever is longer
    memory_us: np.ndarray
    least_us: np.ndarray  # at the published peaks, with the cache in its favour
    roofline_us: np.ndarray  # the same with every tensor in memory

    @classmethod
    def of(cls, kernels: Sequence[LibraryKernel], gpu: Gpu) -> "PlanTimes":
        times_us = np.zeros((len(cls._fields), len(kernels)))
        warmth = np.array([is_warm(kernel) for kernel in kernels])
        for warm in (True, False):
            chosen = np.flatnonzero(warmth == warm)
            for _, rows, plan in planned([kernels[row] for row in chosen.tolist()], gpu, warm):
                assert isinstance(plan, KernelPlan)
                times_us[:, chosen[rows]] = _fields_of(plan)
        return cls._make(times_us)

    def only(self, rows: Sequence[int]) -> "PlanTimes":
        return PlanTimes(*(field[rows] for field in self))


def _fields_of(plan: KernelPlan) -> Sequence[np.ndarray]:
    times_us = {operation.name: operation.time_us for operation in plan.operations}
    on_chip_us = np.maximum(times_us["compute"], times_us["load"])
    parts_us = times_us["serial"], on_chip_us, times_us["fetch"]
    return np.broadcast_arrays(plan.time_us, *parts_us, plan.least_us, plan.roofline_us)
