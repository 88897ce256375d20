"""What the model of library kernels predicts for the launches of a network."""

from collections.abc import Sequence

from costmodel.devices.gpu import Gpu
from costmodel.kernels.library import Attention, Gemm, LibraryKernel
from costmodel.models.library.model import LibraryModelLike
from costmodel.models.library.prediction import KernelPrediction, predict_kernels


def kernel_predictions(kernels: Sequence[LibraryKernel], gpu: Gpu, model: LibraryModelLike) -> list[KernelPrediction]:
    """A prediction for each kernel. One that recurs is predicted once."""
    distinct = list(dict.fromkeys(kernels))
    predictions: dict[LibraryKernel, KernelPrediction] = {}
    for warm in (True, False):
        if chosen := [kernel for kernel in distinct if is_warm(kernel) == warm]:
            predictions.update(zip(chosen, predict_kernels(chosen, gpu, model, warm=warm), strict=True))
    return [predictions[kernel] for kernel in kernels]


def is_warm(kernel: LibraryKernel) -> bool:
    """Whether most of its data was just written, and so may be in the cache. Weights and cached keys are not."""
    if isinstance(kernel, Gemm):
        return kernel.m * (kernel.k + kernel.n) > kernel.k * kernel.n
    if isinstance(kernel, Attention):
        return kernel.queries == kernel.keys
    return True
