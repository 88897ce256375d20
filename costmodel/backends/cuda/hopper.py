"""What the two wgmma families share: what TMA can feed, its descriptors, and the instruction."""

from functools import cache

from collectors.device import Device
from collectors.program import TensorMap
from costmodel.backends.cuda import products
from costmodel.backends.cuda.grid import contiguous_values
from costmodel.kernels.family import product_of
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.schedule import Schedule

SLAB = 64  # the values of K in one swizzled row
# What an im2col descriptor of a four-dimensional tensor can hold.
LARGEST_STRIDE = 8
LARGEST_CORNER = 127


def can_feed(stage: Stage, device: Device) -> bool:
    if device.capability != 90 or stage.item_bytes != 2 or not products.fits(stage) or not _operands(stage):
        return False
    product = product_of(stage)
    if (image := product.x.image) and (
        image.channels % SLAB or image.stride > LARGEST_STRIDE or max(image.filter, image.padding) > LARGEST_CORNER
    ):
        return False
    return contiguous_values(product) % 8 == product.mnk[1] % 8 == 0


def is_kn(stage: Stage) -> bool:
    """Whether the weights are stored [K,N]."""
    return not product_of(stage).w.is_matrix()


def tensor_maps(stage: Stage, schedule: Schedule) -> tuple[TensorMap, ...]:
    """Of x, w and the output. Each block of a cluster loads a part of the operand that they share."""
    product, bm, bn, cluster = product_of(stage), schedule["bm"], schedule["bn"], schedule["cluster"]
    (m, n, k), image, (x, w) = product.mnk, product.x.image, _operands(stage) or (0, 1)
    return (
        TensorMap(x, stage.tensors[x].shape, SLAB, bm, image[-3:])
        if image
        else TensorMap(x, (m, k), SLAB, bm // schedule.get("cluster_n", 1)),
        TensorMap(w, (k, n), SLAB, SLAB // cluster) if is_kn(stage) else TensorMap(w, (n, k), SLAB, bn // cluster),
        TensorMap(len(stage.tensors) - 1, (m, n), next(width for width in (64, 32, 16) if bn % width == 0), 16),
    )


@cache
def instruction(columns: int, dtype: str, kn: bool) -> str:
    """Its operand list depends on the width, so no template can spell it."""
    count, operands = columns // 2, "bf16.bf16" if dtype == "bfloat16" else "f16.f16"
    registers = ",".join(f"%{i}" for i in range(count))
    outputs = ",".join(f'"+f"(d[{i}])' for i in range(count))
    return (
        "__device__ inline void wgmma(float* d, u64 a, u64 b) {\n"
        f'  asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{operands} {{{registers}}},'
        f' %{count}, %{count + 1}, 1, 1, 1, 0, {int(kn)};" : {outputs} : "l"(a), "l"(b));\n}}\n'
    )


def _operands(stage: Stage) -> tuple[int, int] | None:
    return products.plain_operands(stage, is_kn(stage))
