"""Which kernel families a stage is offered, and their schedules for it."""

from functools import lru_cache

from collectors.device import Device
from costmodel.backends.registry import FAMILIES, backend_of
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.schedule import Schedule


@lru_cache(maxsize=16)  # enough for the stages of one task. A GEMM's space takes about a megabyte
def stage_space(stage: Stage, device: Device) -> tuple[Schedule, ...]:
    """Every schedule that computes the stage in one kernel.

    A GEMM gets the GEMM families. A batched contraction with little reuse, such as a depthwise convolution, gains
    nothing from tiles, so it gets the sweep families, as all other stages do. So does a GEMM whose sums are too long
    for one accumulator, and another of the task's fusions takes it in shares.
    """
    gemm_schedules = _gemm_space(stage, device)
    if gemm_schedules and (stage.has_large_gemm or stage.is_plain_gemm):
        return tuple(gemm_schedules)
    return (*gemm_schedules, *_sweep_space(stage, device))


def _gemm_space(stage: Stage, device: Device) -> list[Schedule]:
    if not stage.is_gemm or stage.is_too_long_for_gemm:
        return []
    for tier in backend_of(device).gemm_tiers:
        if schedules := [schedule for name in tier for schedule in FAMILIES[name].space(stage, device)]:
            return schedules
    return []


def _sweep_space(stage: Stage, device: Device) -> list[Schedule]:
    backend = backend_of(device)
    schedules = FAMILIES[backend.row_family].space(stage, device)
    if stage.nests_well or not schedules:
        for name in (backend.nest_family, *backend.other_sweep_families):
            schedules += FAMILIES[name].space(stage, device)
    return schedules
