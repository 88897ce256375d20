"""The `wgmma` family: a persistent kernel in which TMA feeds warpgroup products, for Hopper alone."""

import itertools
from functools import cache

import numpy as np

from collectors.device import Device
from collectors.program import Launch, Program, TensorMap
from costmodel.kernels.cuda import costs, products
from costmodel.kernels.cuda.grid import Grid, contiguous_values, with_splits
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
SLAB = 64  # the values of K in one swizzled row
# What an im2col descriptor of a four-dimensional tensor can hold.
LARGEST_STRIDE = 8
LARGEST_CORNER = 127


class Wgmma:
    name, version, kind = "wgmma", 1, "cuda"
    knobs = (*KERNELS[0], "splits")
    compiled = knobs[:-1]

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        if device.capability != 90 or stage.item_bytes != 2 or not products.fits(stage) or not _operands(stage):
            return []
        product, narrowest = product_of(stage), SLAB if _is_kn(stage) else 1
        if contiguous_values(product) % 8 or product.mnk[1] % 8:
            return []
        if (image := product.x.image) and (
            image.channels % SLAB or image.stride > LARGEST_STRIDE or max(image.filter, image.padding) > LARGEST_CORNER
        ):
            return []
        kernels = (
            k
            for k in KERNELS
            if _shared_bytes(k) <= device.block_shared_bytes
            and k["bn"] % narrowest == 0
            and k["tma_store"] <= products.has_plain_output(stage)
        )
        return with_splits(self.name, product, kernels)

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        product, bn, cluster, kn = product_of(stage), schedule["bn"], schedule["cluster"], _is_kn(stage)
        (m, n, k), image, (x, w) = product.mnk, product.x.image, _operands(stage) or (0, 1)
        knobs = {**{knob: schedule[knob] for knob in self.compiled}, "w_kn": int(kn)}
        kernel = _instruction(bn, stage.dtype, kn) + device_code("cuda/wgmma.cu")
        source, arguments = products.assemble(stage, schedule, device, knobs, kernel)
        maps = (
            TensorMap(x, stage.tensors[x].shape, SLAB, schedule["bm"], image[-3:])
            if image
            else TensorMap(x, (m, k), SLAB, schedule["bm"]),
            TensorMap(w, (k, n), SLAB, SLAB // cluster) if kn else TensorMap(w, (n, k), SLAB, bn // cluster),
            TensorMap(len(stage.tensors) - 1, (m, n), next(width for width in (64, 32, 16) if bn % width == 0), 16),
        )
        launch = Launch(
            (*maps, *arguments),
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


def _operands(stage: Stage) -> tuple[int, int] | None:
    return products.plain_operands(stage, _is_kn(stage))


def _is_kn(stage: Stage) -> bool:
    """Whether the weights are stored [K,N]."""
    return not product_of(stage).w.is_matrix()


@cache
def _instruction(bn: int, dtype: str, kn: bool) -> str:
    """Its operand list depends on the width, so no template can spell it."""
    count, operands = bn // 2, "bf16.bf16" if dtype == "bfloat16" else "f16.f16"
    registers = ",".join(f"%{i}" for i in range(count))
    outputs = ",".join(f'"+f"(d[{i}])' for i in range(count))
    return (
        "__device__ inline void wgmma(float* d, u64 a, u64 b) {\n"
        f'  asm volatile("wgmma.mma_async.sync.aligned.m64n{bn}k16.f32.{operands} {{{registers}}},'
        f' %{count}, %{count + 1}, 1, 1, 1, 0, {int(kn)};" : {outputs} : "l"(a), "l"(b));\n}}\n'
    )
