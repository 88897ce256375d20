"""The `mma` family: a cp.async pipeline feeding mma.sync, for sm_80 and later."""

import itertools

import numpy as np

from collectors.device import Device
from collectors.program import Launch, Pointer, Program
from costmodel.backends.cuda import costs, products
from costmodel.backends.cuda.grid import Grid, contiguous_values, with_splits
from costmodel.kernels.family import device_code, product_of
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, Plan
from costmodel.kernels.schedule import Knobs, Schedule

KERNELS = [
    {"bm": bm, "bn": bn, "bk": bk, "stages": stages, "warps_m": warps_m, "warps_n": warps_n}
    for bm, bn, bk, stages, (warps_m, warps_n) in itertools.product(
        (16, 32, 64, 128, 256), (32, 64, 128, 256), (32, 64, 128), (2, 4), ((1, 4), (2, 2), (2, 4), (4, 2))
    )
    if 16 <= bm // warps_m <= 64 and 16 <= bn // warps_n <= 64
]
HOPPER_SHARE = 0.62  # of the tensor cores' peak, which only wgmma reaches there


class Mma:
    name, version, kind = "mma", 1, "cuda"
    knobs = (*KERNELS[0], "splits")
    compiled = knobs[:-1]

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        if device.capability < 80 or stage.item_bytes != 2 or not products.fits(stage):
            return []
        kernels = (k for k in KERNELS if _shared_bytes(k) <= device.block_shared_bytes)
        return with_splits(self.name, product_of(stage), kernels)

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        operands, knobs = _plain_operands(stage), {knob: schedule[knob] for knob in self.compiled}
        source, arguments = products.assemble(
            stage, schedule, device, knobs, device_code("cuda/mma.cu"), operand_width=0 if operands else products.CHUNK
        )
        launch = Launch(
            (*map(Pointer, operands or (0, 0)), *arguments),
            grid=(Grid.of(product_of(stage), schedule).tiles * schedule["splits"],),
            block=(_threads(schedule),),
            shared_bytes=_shared_bytes(schedule),
        )
        return Program.of(source, launch)

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        warp_m, warp_n, threads = knobs["bm"] // knobs["warps_m"], knobs["bn"] // knobs["warps_n"], _threads(knobs)
        image_copies = (len(product_of(stage).x.summed) > 1) * knobs["bm"] * knobs["bk"] // (8 * threads)
        block = costs.Block(
            threads=threads,
            shared_bytes=_shared_bytes(knobs),
            registers=np.minimum(
                255, 14 + warp_m * warp_n // 20 + knobs["bk"] // 7 + 2 * (knobs["stages"] + image_copies)
            ),
            warp_m=warp_m,
            warp_n=warp_n,
            instruction_k=16,
            # What goes through registers is waited for at once, however many stages there are.
            stages=np.minimum(knobs["stages"], 2) if products.register_loads(stage) else knobs["stages"],
            flops_per_cycle=costs.tensor_flops(device) * (HOPPER_SHARE if device.capability >= 90 else 1),
            shared_read_bytes=threads // 32 * (warp_m + warp_n) * knobs["bk"] * 2,
            store_efficiency=0.5,
        )
        return costs.tiled_plan(stage, knobs, block, device)


def _threads(knobs: Knobs) -> Column:
    return 32 * knobs["warps_m"] * knobs["warps_n"]


def _shared_bytes(knobs: Knobs) -> Column:
    return knobs["stages"] * (knobs["bm"] + knobs["bn"]) * knobs["bk"] * 2


def _plain_operands(stage: Stage) -> tuple[int, int] | None:
    product = product_of(stage)
    return None if contiguous_values(product) % 8 or product.mnk[1] % 2 else products.plain_operands(stage)
