"""How a contraction reaches the product kernels: as the plain matrices that they know, or through generated code."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from collectors.device import Device
from collectors.program import Argument, Pointer, Scratch, Source, Value
from costmodel.backends.cuda.grid import MOST_SPLIT_BLOCKS, Grid, architecture
from costmodel.kernels.codegen.accessors import epilogue_functions, operand_functions
from costmodel.kernels.codegen.body import aligned
from costmodel.kernels.codegen.frame import CUDA_TYPES, Frame
from costmodel.kernels.family import defines, device_code, product_of
from costmodel.kernels.lowering.contraction import SUMS, Access, Operand
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.schedule import Schedule
from costmodel.tasks.formula import Guard, walk
from costmodel.tasks.parsing import LARGEST_SIZE

CHUNK = 8  # the values that cp.async copies at once


@dataclass(frozen=True)
class Loading:
    """How a generated operand gets into shared memory."""

    access: Access
    transposed: bool
    width: int
    asynchronous: bool

    @classmethod
    def of(cls, stage: Stage, operand: Operand, widest: int) -> "Loading":
        access = operand.along_own if operand.transposed else operand.along_k
        along, load = access.along[-1], access.in_memory
        whole = access.run % widest == 0
        ragged_bounds = any(along in a.indices for p in walk(*access.values) if isinstance(p, Guard) for a in p.affines)
        stored = load is not None and stage.tensor(load.tensor).dtype == stage.dtype and aligned(load, along, widest)
        width = widest if whole or len(access.along) == 1 else 1
        return cls(access, operand.transposed, width, widest == CHUNK and whole and stored and not ragged_bounds)


@lru_cache(maxsize=1024)
def plain_operands(stage: Stage, w_transposed: bool = False) -> tuple[int, int] | None:
    """Which tensors x and w are, if they are a dense matrix or image and dense weights, of the task's dtype."""
    product = product_of(stage)
    if product.x.batch or not (product.x.image or product.x.is_matrix()) or not product.w.is_matrix(w_transposed):
        return None
    x, w = (stage.tensor(name) for operand in (product.x, product.w) for name in operand.tensors)
    return (stage.tensors.index(x), stage.tensors.index(w)) if x.dtype == w.dtype == stage.dtype else None


def has_plain_output(stage: Stage) -> bool:
    return product_of(stage).stores_matrix and stage.output.dtype == stage.dtype


def fits(stage: Stage) -> bool:
    return bool(stage.contraction) and max(product_of(stage).mnk) <= LARGEST_SIZE


def finish_width(stage: Stage) -> int:
    """Fragments hold pairs of sums."""
    return 2 - product_of(stage).finish.run % 2


def assemble(
    stage: Stage,
    schedule: Schedule,
    device: Device,
    knobs: Mapping[str, object],
    kernel: str,
    *,
    operand_width: int = 0,
    finish: int = 2,
) -> tuple[Source, tuple[Argument, ...]]:
    """The source, and the arguments from the output on. `operand_width` asks for generated operands."""
    product, splits, frame = product_of(stage), schedule["splits"], Frame(stage, "cuda", schedule.fixed)
    image = product.x.image if product.x.image and not operand_width else (0,) * 8
    sizes = (*product.mnk, splits, *image)
    knobs = {"conv": int(any(image)), **knobs} | ({"fixed": ", ".join(map(str, sizes))} if schedule.fixed else {})
    knobs |= {"bf16": 1} if stage.dtype == "bfloat16" else {}
    parked = Grid.of(product, schedule).tiles * splits if splits > 1 else 0
    arguments: tuple[Argument, ...] = (
        Pointer(len(stage.tensors) - 1),
        Scratch("partials", 4 * parked * schedule["bm"] * schedule["bn"]),
        Scratch("counters", 4 * MOST_SPLIT_BLOCKS * (splits > 1)),
        Value(struct.pack("12i", *sizes)),
    )
    generated = ""
    if operand_width or product.epilogue is not SUMS or not has_plain_output(stage):
        width = min(finish, finish_width(stage))
        knobs |= {"fused": 1, "finish_width": width, "operand": CUDA_TYPES[stage.dtype]}
        for name, operand in (("a", product.x), ("b", product.w)) if operand_width else ():
            way = Loading.of(stage, operand, operand_width)
            generated += operand_functions(frame, name, way.access, way.width)
            knobs |= {"generated": 1, f"{name}_width": way.width}
            knobs |= {f"{name}_transposed": int(way.transposed), f"{name}_async": int(way.asynchronous)}
        generated += epilogue_functions(frame, product.finish, width) + device_code("cuda/fused.cuh")
        generated, arguments = prelude(frame) + generated, (*arguments, *frame.arguments())
    text = defines(knobs) + device_code("cuda/common.cuh") + generated + kernel
    return Source("cuda", text, (architecture(device),)), arguments


def prelude(frame: Frame) -> str:
    return frame.declaration() + device_code("cuda/vectors.cuh", "../kernels/codegen/functions.h")


def register_loads(stage: Stage) -> int:
    """How many of the operands are not copied asynchronously."""
    product = product_of(stage)
    return sum(not Loading.of(stage, operand, CHUNK).asynchronous for operand in (product.x, product.w))
