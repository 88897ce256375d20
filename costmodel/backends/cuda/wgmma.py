"""The `wgmma` family: a persistent kernel in which TMA feeds warpgroup products, for Hopper alone."""

import itertools

import numpy as np

from collectors.device import Device
from collectors.program import Launch, Program
from costmodel.backends.cuda import costs, hopper, products
from costmodel.backends.cuda.grid import Grid, with_splits
from costmodel.kernels.family import device_code, product_of
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, Plan
from costmodel.kernels.schedule import Knobs, Schedule

KERNELS = [
    {"bm": bm, "bn": bn, "bk": bk, "stages": stages, "consumers": consumers, "cluster": cluster, "tma_store": tma_store}
    for (bm, consumers), bn, bk, stages, cluster, tma_store in itertools.product(
        ((64, 1), (128, 1), (128, 2), (256, 2)),
        (16, 32, 64, 96, 128, 192, 256),
        (64, 128),
        (2, 3, 4, 6, 8),
        (1, 2),
        (0, 1),
    )
    if bm * bn <= 128 * 128 * consumers  # at most 128 sums a thread
]


class Wgmma:
    name, version, kind = "wgmma", 1, "cuda"
    knobs = (*KERNELS[0], "splits")
    compiled = knobs[:-1]

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        if not hopper.can_feed(stage, device):
            return []
        product, narrowest = product_of(stage), hopper.SLAB if hopper.is_kn(stage) else 1
        kernels = (
            k
            for k in KERNELS
            if _shared_bytes(k) <= device.block_shared_bytes
            and k["bn"] % narrowest == 0
            and k["tma_store"] <= products.has_plain_output(stage)
        )
        return with_splits(self.name, product, kernels)

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        product, kn = product_of(stage), hopper.is_kn(stage)
        knobs = {**{knob: schedule[knob] for knob in self.compiled}, "w_kn": int(kn)}
        kernel = hopper.instruction(schedule["bn"], stage.dtype, kn) + device_code("cuda/wgmma.cu")
        source, arguments = products.assemble(stage, schedule, device, knobs, kernel)
        launch = Launch(
            (*hopper.tensor_maps(stage, schedule), *arguments),
            grid=(Grid.of(product, schedule).tiles * schedule["splits"],),
            block=(_threads(schedule),),
            shared_bytes=_shared_bytes(schedule),
            persistent=True,
        )
        return Program.of(source, launch)

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        bm, bn, consumers = knobs["bm"], knobs["bn"], knobs["consumers"]
        block = costs.Block(
            threads=_threads(knobs),
            shared_bytes=_shared_bytes(knobs),
            registers=np.minimum(20 + 2 * bm * bn // (128 * consumers), np.where(consumers > 1, 168, 255)),
            warp_m=bm // consumers,
            warp_n=bn,
            instruction_k=16,
            stages=knobs["stages"],
            flops_per_cycle=costs.tensor_flops(device),
            shared_read_bytes=bm // 64 * (64 + bn) * knobs["bk"] * 2,
            store_efficiency=0.5 + 1.5 * knobs["tma_store"],
            persistent=True,
        )
        return costs.tiled_plan(stage, knobs, block, device)


def _threads(knobs: Knobs) -> Column:
    return 128 * knobs["consumers"] + 32


def _shared_bytes(knobs: Knobs) -> Column:
    """The pipeline, the output's staging area, room to align them, and the barriers."""
    bm, bn, stages = knobs["bm"], knobs["bn"], knobs["stages"]
    return stages * (bm + bn) * knobs["bk"] * 2 + knobs["tma_store"] * bm * bn * 2 + 1024 + 16 * stages + 16
