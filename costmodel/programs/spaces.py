"""The kernel families, and which of them a stage is offered."""

import os
from functools import lru_cache

from collectors.device import Device
from costmodel.backends.cpu.dot import Dot
from costmodel.backends.cpu.outer import Outer
from costmodel.backends.cpu.sweeps import Nest, Rows
from costmodel.backends.cpu.winograd import Winograd
from costmodel.backends.cuda.mma import Mma
from costmodel.backends.cuda.simt import Simt
from costmodel.backends.cuda.sweeps import CudaNest, CudaRows
from costmodel.backends.cuda.wgmma import Wgmma
from costmodel.backends.cuda.wgmma_wide import WgmmaWide
from costmodel.kernels.family import Family
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.schedule import Schedule

FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (
        *(Mma(), Wgmma(), WgmmaWide(), Simt(), CudaRows(), CudaNest()),
        *(Outer(), Dot(), Winograd(), Rows(), Nest()),
    )
}
# These add knobs that have not run on hardware, so they are offered only on request.
UNPROVEN = ("wgmma_wide",) if os.environ.get("COSTMODEL_UNPROVEN") == "1" else ()
# The first tier that can run a product gives its space: CUDA cores are no match for tensor cores.
PRODUCT_TIERS = {"cuda": (("mma", "wgmma", *UNPROVEN), ("simt",)), "cpu": (("outer", "dot", "winograd"),)}
SWEEPS = {"cuda": ("cuda_rows", "cuda_nest"), "cpu": ("rows", "nest")}


@lru_cache(maxsize=256)
def stage_space(stage: Stage, device: Device) -> tuple[Schedule, ...]:
    """A product with a batch and little reuse, such as a depthwise convolution, is only swept."""
    product, schedules = stage.contraction, list[Schedule]()
    if product and (stage.has_matrix_product or product.batches == 1):
        for tier in PRODUCT_TIERS[device.kind]:
            schedules = schedules or [s for name in tier for s in FAMILIES[name].space(stage, device)]
    if not schedules or not (stage.has_matrix_product or stage.is_plain_product):
        rows, nest = (FAMILIES[name].space(stage, device) for name in SWEEPS[device.kind])
        schedules += rows + nest * (stage.nests_well or not rows)
    return tuple(schedules)
