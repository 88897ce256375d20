"""The `mma` family: a cp.async pipeline feeding mma.sync, for sm_80 and later."""

import itertools
from functools import cache

import numpy as np

from collectors.device import Device
from collectors.program import Launch, Pointer, Program, Source
from costmodel.kernels.cuda import costs
from costmodel.kernels.cuda.grid import Grid, architecture, contiguous_values, trailing_arguments, with_splits
from costmodel.kernels.family import defines, device_code
from costmodel.kernels.plan import Column, Plan
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.tasks.operators import Conv2d, Operator

KERNELS = [
    {"bm": bm, "bn": bn, "bk": bk, "stages": stages, "warps_m": warps_m, "warps_n": warps_n}
    for bm, bn, bk, stages, (warps_m, warps_n) in itertools.product(
        (16, 32, 64, 128, 256), (32, 64, 128, 256), (32, 64, 128), (2, 4), ((1, 4), (2, 2), (2, 4), (4, 2))
    )
    if 16 <= bm // warps_m <= 64 and 16 <= bn // warps_n <= 64
]
HOPPER_SHARE = 0.62  # of the tensor cores' peak, which only wgmma reaches there


class Mma:
    name, version = "mma", 1
    knobs = (*KERNELS[0], "splits")

    def space(self, task: Operator, device: Device) -> list[Schedule]:
        if device.capability < 80 or task.dtype != "float16" or contiguous_values(task) % 8 or task.mnk[1] % 2:
            return []
        return with_splits(self.name, task, (k for k in KERNELS if _shared_bytes(k) <= device.block_shared_bytes))

    def program(self, task: Operator, schedule: Schedule, device: Device) -> Program:
        source = _source(
            architecture(device), conv=int(isinstance(task, Conv2d)), **{k: schedule[k] for k in KERNELS[0]}
        )
        launch = Launch(
            (Pointer(0), Pointer(1), *trailing_arguments(task, schedule)),
            grid=(Grid.of(task, schedule).tiles * schedule["splits"],),
            block=(_threads(schedule),),
            shared_bytes=_shared_bytes(schedule),
        )
        return Program(source, launch)

    def plan(self, task: Operator, knobs: Knobs, device: Device) -> Plan:
        warp_m, warp_n, threads = knobs["bm"] // knobs["warps_m"], knobs["bn"] // knobs["warps_n"], _threads(knobs)
        image_copies = isinstance(task, Conv2d) * knobs["bm"] * knobs["bk"] // (8 * threads)
        block = costs.Block(
            threads=threads,
            shared_bytes=_shared_bytes(knobs),
            registers=np.minimum(
                255, 14 + warp_m * warp_n // 20 + knobs["bk"] // 7 + 2 * (knobs["stages"] + image_copies)
            ),
            warp_m=warp_m,
            warp_n=warp_n,
            instruction_k=16,
            stages=knobs["stages"],
            flops_per_cycle=costs.tensor_flops(device) * (HOPPER_SHARE if device.capability >= 90 else 1),
            shared_read_bytes=threads // 32 * (warp_m + warp_n) * knobs["bk"] * 2,
            store_efficiency=0.5,
        )
        return costs.tiled_plan(task, knobs, block, device)


def _threads(knobs: Knobs) -> Column:
    return 32 * knobs["warps_m"] * knobs["warps_n"]


def _shared_bytes(knobs: Knobs) -> Column:
    return knobs["stages"] * (knobs["bm"] + knobs["bn"]) * knobs["bk"] * 2


@cache
def _source(option: str, **knobs: int) -> Source:
    return Source("cuda", defines(knobs) + device_code("cuda/common.cuh", "cuda/mma.cu"), (option,))
