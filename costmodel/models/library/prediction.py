"""Predicts the time of library kernels on a GPU of the catalogue."""

from collections.abc import Sequence
from dataclasses import dataclass

from costmodel.devices.catalog import GpuLike, find_gpu
from costmodel.kernels.library import LibraryKernel
from costmodel.models.errors import ModelError
from costmodel.models.library.lowering import planned
from costmodel.models.library.work import KernelPlan
from costmodel.models.registry import ModelLike

ANALYTIC_SPREAD = 1.6  # the factor from an analytic estimate to each end of its interval


@dataclass(frozen=True, kw_only=True)
class KernelPrediction:
    """The GPU's time for one call among others that are queued, without the host's time to launch it."""

    time_us: float
    low_us: float  # the ends of the 90% interval
    high_us: float
    bound: str  # "launch", "memory", "cache", "compute" or "power"
    source: str  # "analytic", "model" if it has seen such kernels on this GPU, or "extrapolated" if only on others
    basis: str  # the same in words, with the GPUs that it learned from


def predict_kernels(
    kernels: Sequence[LibraryKernel], gpu: GpuLike, model: ModelLike | None = None, *, warm: bool = False
) -> list[KernelPrediction]:
    """Returns a prediction for each kernel. With `warm`, their data is in the cache as far as it fits."""
    if model not in (None, "analytic"):
        raise ModelError(f"{model} is no model of library kernels")
    predictions = {}
    for _, rows, plan in planned(kernels, find_gpu(gpu), warm):
        assert isinstance(plan, KernelPlan)
        for row, time_us, bound in zip(rows, plan.time_us.tolist(), plan.bound.tolist(), strict=True):
            predictions[row] = KernelPrediction(
                time_us=time_us,
                low_us=time_us / ANALYTIC_SPREAD,
                high_us=time_us * ANALYTIC_SPREAD,
                bound=bound,
                source="analytic",
                basis="estimated from the GPU's specifications",
            )
    return [predictions[row] for row in range(len(kernels))]
