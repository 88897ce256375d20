"""Predicts the time of library kernels on a GPU of the catalogue."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from costmodel.devices.catalog import GpuLike, find_gpu
from costmodel.kernels.library import MAX_SIZE, Attention, Elementwise, Gemm, LibraryKernel, RowWise
from costmodel.models.analytic import Analytic
from costmodel.models.library.groups import KernelGroup
from costmodel.models.library.lowering import family_of, rows_by_family
from costmodel.models.library.model import (
    UNVALIDATED_SPREAD,
    Correction,
    LibraryModel,
    LibraryModelLike,
    load_library_model,
)

STAND_IN_SPREAD = 1.4  # the least factor to each end of an interval, where another family's correction is borrowed
SIMILAR_OPERATORS = {"rmsnorm": "layernorm", "copy": "relu"}
MIN_LEARNED_SHARE = 0.5  # a kernel that gets less of its correction is said to be estimated
ANALYTIC_BASIS = "estimated from the GPU's specifications"


@dataclass(frozen=True, kw_only=True)
class KernelPrediction:
    """The GPU's time for one call among others that are queued, without the host's time to launch it."""

    time_us: float
    low_us: float  # the ends of the 90% interval
    high_us: float
    bound: str  # "launch", "memory", "cache", "compute" or "power"
    source: str  # "model" if it has seen such kernels on this GPU, "extrapolated" if only others, or "analytic"
    basis: str  # the same in words, with the GPUs that it learned from


def predict_kernels(
    kernels: Sequence[LibraryKernel], gpu: GpuLike, model: LibraryModelLike = None, *, warm: bool = False
) -> list[KernelPrediction]:
    """Returns a prediction for each kernel.

    Args:
        kernels: Calls of a library.
        gpu: A GPU of the catalogue, or the YAML file that describes one.
        model: A model of library kernels or its folder, or `analytic` for the plans alone. By default the shipped one.
        warm: Whether the kernels' data is in the cache, as far as it fits.
    """
    found = find_gpu(gpu)
    library_model = load_library_model(model)
    predictions: dict[int, KernelPrediction] = {}
    for rows in rows_by_family(kernels, found).values():
        group = KernelGroup.of([kernels[row] for row in rows], found, warm=warm)
        predictions.update(zip(rows, predict_group(group, library_model), strict=True))
    return [predictions[row] for row in range(len(kernels))]


def predict_group(group: KernelGroup, model: LibraryModel) -> list[KernelPrediction]:
    """A prediction for each of the group's kernels."""
    estimate_us = group.lowered.estimate_us()
    log_factor = np.zeros(len(estimate_us))
    log_spread = np.full(len(estimate_us), np.log(UNVALIDATED_SPREAD))
    share = np.zeros(len(estimate_us))
    source = basis = ""
    if correction := _correction(group, model):
        # Nothing is known of kernels shorter than those that were timed, so the correction fades there.
        share = np.minimum(1, estimate_us / min(each.shortest_us for each in correction.learned))
        log_factor = share * correction.log_factor
        log_spread += share * (correction.log_spread - log_spread)
        source = "model" if correction.is_measured else "extrapolated"
        basis = _basis(correction)
    times_us = np.maximum(estimate_us * np.exp(log_factor), group.of_plans("least_us"))
    columns = (times_us, np.exp(log_spread), group.of_plans("bound"), share >= MIN_LEARNED_SHARE)
    return [
        KernelPrediction(
            time_us=time_us,
            low_us=time_us / spread,
            high_us=time_us * spread,
            bound=bound,
            source=source if is_learned else Analytic.kind,
            basis=basis if is_learned else ANALYTIC_BASIS,
        )
        for time_us, spread, bound, is_learned in zip(*(column.tolist() for column in columns), strict=True)
    ]


def _correction(group: KernelGroup, model: LibraryModel) -> Correction | None:
    """That of the group's own family, or else that of the nearest family which the model knows."""
    if own := model.correction(group):
        return own
    stand_ins = [_stand_in(kernel) for kernel in group.kernels]
    if family_of(stand_ins[0], group.gpu) == group.family:
        return None
    borrowed = _correction(KernelGroup.of(stand_ins, group.gpu, warm=group.warm), model)
    if borrowed is None:
        return None
    return borrowed._replace(is_measured=False, log_spread=max(borrowed.log_spread, np.log(STAND_IN_SPREAD)))


def _stand_in(kernel: LibraryKernel) -> LibraryKernel:
    """A kernel that does about the same work, of a family that is more often timed. It may be the kernel itself."""
    if isinstance(kernel, Gemm):
        return replace(kernel, batch=1, m=min(kernel.batch * kernel.m, MAX_SIZE))
    if isinstance(kernel, Attention):
        return replace(kernel, updates_cache=True)
    if isinstance(kernel, RowWise | Elementwise):
        if kernel.operator in SIMILAR_OPERATORS:
            return replace(kernel, operator=SIMILAR_OPERATORS[kernel.operator])
        return replace(kernel, dtype="float32")
    return kernel


def _basis(correction: Correction) -> str:
    libraries = ", ".join(sorted({each.library.split()[0] for each in correction.learned}))
    gpus = ", ".join(sorted({each.gpu for each in correction.learned}))
    return f"learned from {correction.learned[0].family} kernels of {libraries} on {gpus}"
