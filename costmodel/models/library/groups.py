"""Timings of library kernels, in the form in which every cost model is trained."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from costmodel.data.groups import Group
from costmodel.devices.gpu import Gpu
from costmodel.kernels.library import Attention, Gemm, LibraryKernel
from costmodel.kernels.plan import Column
from costmodel.kernels.schedule import Schedule
from costmodel.models.features import Lowered, PlannedSchedules
from costmodel.models.library.lowering import family_of, planned
from costmodel.models.library.rates import Rates
from costmodel.tasks.operators import RecordedTask

# Architectures that run the kernels of another, so that neither counts as unseen beside it.
SAME_GENERATION = {"sm_87": "sm_86", "sm_103": "sm_100", "sm_121": "sm_120"}
# Their matrix instructions run asynchronously, so libraries have kernels of another design for them.
ASYNCHRONOUS_GENERATIONS = ("sm_90", "sm_100")


@dataclass(frozen=True, order=True)
class Source:
    """Who measured: one library on one GPU."""

    gpu: str
    library: str

    def __str__(self) -> str:
        return f"{self.library} on {self.gpu}"


@dataclass(frozen=True)
class LoweredKernels(Lowered):
    """Its plans already relate each kernel to the GPU, so the GPU's sizes are no features.

    With the few GPUs that have timings, a model would only tell them apart by their sizes, and extrapolate wildly.
    """

    tags: Mapping[str, float]

    @cached_property
    def _task_and_device_features(self) -> dict[str, Column]:
        return dict(self.tags)


@dataclass(frozen=True, eq=False)
class KernelGroup(Group):
    """Kernels of one family and dtype on one GPU. Times are those of queued calls."""

    kernels: Sequence[LibraryKernel]
    gpu: Gpu
    source: Source | None  # None hides from a model whose timings these are
    warm: bool
    lowered: LoweredKernels
    fold: int | None = None  # of all its kernels; by default each has that of its shape

    ranked = False

    @classmethod
    def of(
        cls,
        kernels: Sequence[LibraryKernel],
        gpu: Gpu,
        source: Source | None = None,
        warm: bool = False,
        latency_us: np.ndarray | None = None,
    ) -> "KernelGroup":
        """Plans the kernels. Without `latency_us` the group can only be predicted."""
        task = RecordedTask(label=family_of(kernels[0], gpu), dtype=kernels[0].dtype)
        lowered = LoweredKernels(task, gpu.device, len(kernels), planned(kernels, gpu, warm), {})
        times_us = np.full(len(kernels), np.nan) if latency_us is None else latency_us
        return cls(task, gpu.device, (), (), times_us, kernels, gpu, source, warm, lowered).timed_by(source)

    @property
    def family(self) -> str:
        return self.task.name

    @property
    def dtype(self) -> str:
        return str(self.task.dtype)

    @property
    def interval_key(self) -> str:
        """A model keeps an interval for each of these."""
        return f"{self.family}, {self.source or self.gpu.maker}"

    @cached_property
    def shape_hashes(self) -> np.ndarray:
        return np.array([zlib.crc32(shape_key(kernel).encode()) for kernel in self.kernels])

    @property
    def own_folds(self) -> np.ndarray:
        return self.shape_hashes if self.fold is None else np.full(len(self.kernels), self.fold)

    def timed_by(self, source: Source | None) -> "KernelGroup":
        """The same kernels, which a model will take for that source's."""
        tags = [f"task.variant={self.family.partition(' ')[2]}", f"device.maker={self.gpu.maker}"]
        if generation_of(self.gpu) in ASYNCHRONOUS_GENERATIONS and Rates(self.gpu, self.dtype).uses_tensor_cores:
            tags += ["device.matrix=asynchronous"]
        if source:
            tags += [f"device.gpu={source.gpu}", f"device.library={source.library}"]
            tags += [f"device.generation={generation_of(self.gpu)}"]
        lowered = replace(self.lowered, tags=dict.fromkeys(tags, 1.0))
        key = replace(self, source=source).interval_key
        schedules = PlannedSchedules(self.task, self.device, [Schedule.of(key)] * len(self.kernels), lowered)
        return replace(self, source=source, lowered=lowered, schedules=schedules)

    def of_plans(self, name: str) -> np.ndarray:
        """A field of `KernelPlan`, for each kernel."""
        parts = self.lowered.parts
        values = np.concatenate([np.broadcast_to(getattr(part.plan, name), len(part.rows)) for part in parts])
        return values[np.argsort(np.concatenate([part.rows for part in parts]))]

    def sample(self, most: int, seed: int) -> "KernelGroup":
        return self.only(np.sort(np.random.default_rng(seed).permutation(len(self.kernels))[:most]))

    def only(self, rows: np.ndarray) -> "KernelGroup":
        if np.array_equal(rows, np.arange(len(self.kernels))):
            return self
        kernels = [self.kernels[row] for row in rows]
        lowered = replace(self.lowered, count=len(kernels), parts=planned(kernels, self.gpu, self.warm))
        return replace(self, kernels=kernels, lowered=lowered, latency_us=self.latency_us[rows]).timed_by(self.source)


def generation_of(gpu: Gpu) -> str:
    return SAME_GENERATION.get(gpu.arch, gpu.arch)


def shape_key(kernel: LibraryKernel) -> str:
    """What a kernel shares with its near twins in a table, which must fall on the same side of a split."""
    if isinstance(kernel, Gemm):
        return f"{kernel.n}x{kernel.k}"
    if isinstance(kernel, Attention):
        return f"{kernel.batch}x{kernel.queries}x{kernel.keys}"
    return kernel.name
