"""The `wgmma` family: a persistent kernel in which TMA feeds warpgroup products, for Hopper alone."""

import itertools
from functools import cache

import numpy as np

from collectors.device import Device
from collectors.program import Launch, Program, Source, TensorMap
from costmodel.kernels.cuda import costs
from costmodel.kernels.cuda.grid import Grid, architecture, contiguous_values, trailing_arguments, with_splits
from costmodel.kernels.family import defines, device_code
from costmodel.kernels.plan import Column, Plan
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.tasks.operators import Conv2d, Operator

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
SLAB = 64  # the values of K in one swizzled row
# What an im2col descriptor of a four-dimensional tensor can hold.
LARGEST_STRIDE = 8
LARGEST_CORNER = 127


class Wgmma:
    name, version = "wgmma", 1
    knobs = (*KERNELS[0], "splits")

    def space(self, task: Operator, device: Device) -> list[Schedule]:
        if device.capability != 90 or task.dtype != "float16" or contiguous_values(task) % 8 or task.mnk[1] % 8:
            return []
        if isinstance(task, Conv2d) and (
            task.channels % SLAB or task.stride > LARGEST_STRIDE or max(task.filter, task.padding) > LARGEST_CORNER
        ):
            return []
        return with_splits(self.name, task, (k for k in KERNELS if _shared_bytes(k) <= device.block_shared_bytes))

    def program(self, task: Operator, schedule: Schedule, device: Device) -> Program:
        (m, n, k), bn = task.mnk, schedule["bn"]
        window = (task.filter, task.stride, task.padding) if isinstance(task, Conv2d) else None
        source = _source(architecture(device), conv=int(bool(window)), **{k: schedule[k] for k in KERNELS[0]}, w_kn=0)
        maps = (
            TensorMap(0, task.input_shapes["x"], SLAB, schedule["bm"], window),
            TensorMap(1, (n, k), SLAB, bn // schedule["cluster"]),
            TensorMap(2, (m, n), next(width for width in (64, 32, 16) if bn % width == 0), 16),
        )
        launch = Launch(
            (*maps, *trailing_arguments(task, schedule)),
            grid=(Grid.of(task, schedule).tiles * schedule["splits"],),
            block=(_threads(schedule),),
            shared_bytes=_shared_bytes(schedule),
            persistent=True,
        )
        return Program(source, launch)

    def plan(self, task: Operator, knobs: Knobs, device: Device) -> Plan:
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
        return costs.tiled_plan(task, knobs, block, device)


def _threads(knobs: Knobs) -> Column:
    return 128 * knobs["consumers"] + 32


def _shared_bytes(knobs: Knobs) -> Column:
    """The pipeline, the output's staging area, room to align them, and the barriers."""
    bm, bn, stages = knobs["bm"], knobs["bn"], knobs["stages"]
    return stages * (bm + bn) * knobs["bk"] * 2 + knobs["tma_store"] * bm * bn * 2 + 1024 + 16 * stages + 16


@cache
def _source(option: str, **knobs: int) -> Source:
    text = defines(knobs) + device_code("cuda/common.cuh") + _instruction(knobs["bn"]) + device_code("cuda/wgmma.cu")
    return Source("cuda", text, (option,))


def _instruction(bn: int) -> str:
    """Its operand list depends on the width, so no template can spell it."""
    count = bn // 2
    registers = ",".join(f"%{i}" for i in range(count))
    outputs = ",".join(f'"+f"(d[{i}])' for i in range(count))
    return (
        "__device__ inline void wgmma(float* d, u64 a, u64 b) {\n"
        f'  asm volatile("wgmma.mma_async.sync.aligned.m64n{bn}k16.f32.f16.f16 {{{registers}}},'
        f' %{count}, %{count + 1}, 1, 1, 1, 0, 0;" : {outputs} : "l"(a), "l"(b));\n}}\n'
    )
