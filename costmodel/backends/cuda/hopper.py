"""What the two wgmma families share: the GEMMs that TMA can feed, their tensor maps, and the wgmma instruction."""

from functools import cache

from collectors.device import Device
from collectors.program import TensorMap
from costmodel.backends.cuda import gemm
from costmodel.backends.cuda.sources import HOPPER_CAPABILITY
from costmodel.kernels.family import gemm_of
from costmodel.kernels.lowering.contraction import Image
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column
from costmodel.kernels.schedule import Schedule

WGMMA_ROWS = 64  # the M of one instruction
SLAB = 64  # the values of K in one swizzled row of 128 bytes
TILE_ALIGNMENT_BYTES = 1024  # where the swizzle's pattern starts again
BARRIER_BYTES = 8
STORE_ROWS = 16  # of the box that one warp stores
STORE_WIDTHS = (64, 32, 16)  # of that box: the first that divides the tile's width
# What an im2col tensor map of a four-dimensional tensor can hold.
MAX_IM2COL_STRIDE = 8
MAX_IM2COL_CORNER = 127


def can_feed(stage: Stage, device: Device) -> bool:
    """Whether the device is a Hopper, and the stage a 16-bit GEMM whose operands TMA can load."""
    if device.capability != HOPPER_CAPABILITY or stage.item_bytes != gemm.OPERAND_BYTES:
        return False
    if not gemm.supports(stage) or not _operands(stage):
        return False
    contraction = gemm_of(stage)
    if contraction.x.image and not _fits_im2col(contraction.x.image):
        return False
    _, n, _ = contraction.mnk
    return gemm.contiguous_values(stage) % gemm.CHUNK_VALUES == 0 and n % gemm.CHUNK_VALUES == 0


def is_kn(stage: Stage) -> bool:
    """Whether the weights are stored [K, N], and not [N, K]."""
    return not gemm_of(stage).w.is_matrix()


def tensor_maps(stage: Stage, schedule: Schedule) -> tuple[TensorMap, TensorMap, TensorMap]:
    """The tensor maps of x, w and the output. Each block of a cluster loads a part of the operand that they share."""
    contraction = gemm_of(stage)
    m, n, k = contraction.mnk
    x, w = _operands(stage) or (0, 1)

    if image := contraction.x.image:
        window = (image.filter, image.stride, image.padding)
        x_map = TensorMap(x, stage.tensors[x].shape, width=SLAB, rows=schedule["bm"], window=window)
    else:
        x_map = TensorMap(x, (m, k), width=SLAB, rows=schedule["bm"] // schedule.get("cluster_n", 1))

    if is_kn(stage):
        w_map = TensorMap(w, (k, n), width=SLAB, rows=SLAB // schedule["cluster"])
    else:
        w_map = TensorMap(w, (n, k), width=SLAB, rows=schedule["bn"] // schedule["cluster"])

    store_width = next(width for width in STORE_WIDTHS if schedule["bn"] % width == 0)
    output_map = TensorMap(len(stage.tensors) - 1, (m, n), width=store_width, rows=STORE_ROWS)
    return x_map, w_map, output_map


def shared_read_bytes(rows: Column, columns: Column, bk: Column) -> Column:
    """What a tile's instructions read in one step of K: each reads its own rows, and all the columns."""
    return rows // WGMMA_ROWS * (WGMMA_ROWS + columns) * bk * gemm.OPERAND_BYTES


@cache
def instruction(columns: int, dtype: str, kn: bool) -> str:
    """The device function `wgmma`, for a tile of so many columns.

    It is generated because its list of registers depends on the width, which no C++ template can spell.
    """
    accumulators = columns // 2  # of each of a warpgroup's 128 threads, for 64 rows
    operand_types = "bf16.bf16" if dtype == "bfloat16" else "f16.f16"
    registers = ",".join(f"%{index}" for index in range(accumulators))
    outputs = ",".join(f'"+f"(d[{index}])' for index in range(accumulators))
    # After the two descriptors: add to d, scale neither operand, do not transpose a, and whether to transpose b.
    return (
        "__device__ inline void wgmma(float* d, u64 a, u64 b) {\n"
        f'  asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{operand_types} {{{registers}}},'
        f' %{accumulators}, %{accumulators + 1}, 1, 1, 1, 0, {int(kn)};" : {outputs} : "l"(a), "l"(b));\n}}\n'
    )


def _fits_im2col(image: Image) -> bool:
    return (
        image.channels % SLAB == 0
        and image.stride <= MAX_IM2COL_STRIDE
        and max(image.filter, image.padding) <= MAX_IM2COL_CORNER
    )


def _operands(stage: Stage) -> tuple[int, int] | None:
    return gemm.plain_operands(stage, is_kn(stage))
