"""Predicts the configs of a Triton GEMM before any has been timed, with a model of our own kernels."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from collectors.device import Device
from costmodel.backends.cuda.mma import MIN_CAPABILITY
from costmodel.backends.cuda.triton_gemm import FAMILY, TritonGemm, is_plannable
from costmodel.devices.catalog import catalogued_gpu, find_gpu
from costmodel.kernels.schedule import Knob, Schedule, knob_columns
from costmodel.models.features import PlannedSchedules
from costmodel.models.registry import ModelLike
from costmodel.search.ranking import choose_predictor

TYPICAL_GPU = "h100"
# How kernels spell each knob, in lower case and without underscores.
SPELLINGS = {
    **{f"b{axis}": re.compile(rf"(b|blk|block|tile)(size)?{axis}|{axis}(block|tile)(size)?") for axis in "mnk"},
    "warps": re.compile("(num)?warps"),
    "stages": re.compile("(num)?stages"),
    "splits": re.compile("splitk|ksplits?|splits"),
}


@dataclass(frozen=True, kw_only=True)
class GemmPrior:
    """Predictions for one kernel's configs, at any shape. They rank, and are not meant as times."""

    device: Device
    item_bytes: int
    tensor_cores: bool = True
    model: ModelLike | None = None  # by default the one that would rank our own kernels

    def __call__(self, sizes: Mapping[str, Knob], configs: Sequence[Schedule]) -> np.ndarray | None:
        """Gives None unless the sizes have M, N and K, and every config has a block of each."""
        numbers = {name.lower(): size for name, size in sizes.items() if not isinstance(size, str)}
        gemm = TritonGemm.of_sizes(numbers | {"item_bytes": self.item_bytes, "tensor_cores": self.tensor_cores})
        renamed = [_gemm_knobs(config) for config in configs]
        if gemm is None or not all(map(is_plannable, renamed)):
            return None
        knobs = knob_columns([Schedule.of(FAMILY, **{"splits": 1} | each) for each in renamed])
        ours = gemm.our_knobs(knobs)
        schedules = [
            Schedule.of(gemm.family.name, **{name: int(column[row]) for name, column in ours.items()})
            for row in range(len(configs))
        ]
        planned = PlannedSchedules(gemm.task, self.device, schedules)
        model = choose_predictor(gemm.task, self.device, self.model, planned).load()
        predicted_us = model.predict(gemm.task, self.device, planned)
        # The model has learned our kernels' quirks too, so it is averaged with the analytic estimate.
        return np.sqrt(predicted_us * planned.lowered.estimate_us()) * gemm.slowdown(knobs)


def device_for(gpu_name: str, units: int) -> Device:
    """The catalogue's figures for a GPU, with its own SMs. One that we cannot plan for gets a typical GPU's."""
    gpu = catalogued_gpu(gpu_name)
    if gpu is None or gpu.maker != "nvidia" or gpu.device.capability < MIN_CAPABILITY:
        gpu = find_gpu(TYPICAL_GPU)
    return replace(gpu.specified_device, units=units or gpu.units)


def _gemm_knobs(config: Schedule) -> dict[str, Knob]:
    return {
        knob: value
        for name, value in config.knobs
        for knob, spelling in SPELLINGS.items()
        if spelling.fullmatch(name.lower().replace("_", ""))
    }
