"""Turns a contraction into the source and arguments of a CUDA GEMM kernel.

The kernels read dense matrices and NHWC images, and store a dense matrix, by themselves. Any other operand, and any
epilogue, reaches them as generated functions.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from collectors.device import Device
from collectors.program import Argument, Pointer, Scratch, Source, Value
from costmodel.backends.cuda.grid import MAX_SPLIT_BLOCKS, Grid
from costmodel.backends.cuda.sources import architecture, prelude
from costmodel.kernels.codegen.accessors import Accessor, gemm_code
from costmodel.kernels.codegen.body import aligned
from costmodel.kernels.codegen.dialects import CUDA_DIALECT
from costmodel.kernels.codegen.frame import GeneratedCode
from costmodel.kernels.family import defines, device_code, gemm_of
from costmodel.kernels.lowering.contraction import ACCUMULATOR, Access, Image, Operand
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.schedule import Schedule
from costmodel.tasks.dtypes import DTYPES
from costmodel.tasks.formula import Guard, walk
from costmodel.tasks.limits import MAX_SIZE

OPERAND_BYTES = 2  # of a tensor core's operand: float16 or bfloat16
ACCUMULATOR_BYTES = 4  # float32
COUNTER_BYTES = 4  # of the count of a tile's splits that have finished
CHUNK_VALUES = 8  # the operand values in 16 bytes, which is what cp.async copies and TMA aligns to
FRAGMENT_WIDTH = 2  # the neighbouring accumulators that a thread holds in a tensor core's fragment
INSTRUCTION_K = 16  # the values of K that one mma.sync or wgmma takes
NO_IMAGE = Image(0, 0, 0, 0, 0, 0, 0, 0)


@dataclass(frozen=True, kw_only=True)
class OperandLoader:
    """How a generated operand gets into shared memory."""

    access: Access
    transposed: bool  # whether its vectors run along its rows, and not along K
    width: int  # the values that one call of the generated function gives
    asynchronous: bool  # whether cp.async copies it. Otherwise it goes through registers

    @classmethod
    def of(cls, stage: Stage, operand: Operand, max_width: int) -> "OperandLoader":
        access = operand.along_own if operand.transposed else operand.along_k
        whole_vectors = access.run % max_width == 0
        # A vector cannot reach from one run of an index into the next.
        has_one_run = len(access.along) == 1
        return cls(
            access=access,
            transposed=operand.transposed,
            width=max_width if whole_vectors or has_one_run else 1,
            asynchronous=max_width == CHUNK_VALUES and whole_vectors and _lies_in_chunks(stage, access),
        )


def supports(stage: Stage) -> bool:
    """Whether the stage is a GEMM whose sizes fit the kernels' 32-bit arithmetic."""
    return stage.contraction is not None and max(stage.contraction.mnk) <= MAX_SIZE


@lru_cache(maxsize=1024)
def plain_operands(stage: Stage, w_transposed: bool = False) -> tuple[int, int] | None:
    """The positions of x and w among the stage's tensors, or None if the kernels cannot read them by themselves.

    They can if x is a dense matrix or image, w is a dense matrix, and both have the task's dtype.
    """
    gemm = gemm_of(stage)
    x_is_dense = gemm.x.image or gemm.x.is_matrix()
    if gemm.x.batch or not x_is_dense or not gemm.w.is_matrix(w_transposed):
        return None
    (x,) = map(stage.tensor, gemm.x.tensors)
    (w,) = map(stage.tensor, gemm.w.tensors)
    if x.dtype != stage.dtype or w.dtype != stage.dtype:
        return None
    return stage.tensors.index(x), stage.tensors.index(w)


def operand_pointers(operands: tuple[int, int] | None) -> tuple[Pointer, Pointer]:
    """A kernel's first two arguments. One with generated operands ignores them, so any tensor will do."""
    x, w = operands or (0, 0)
    return Pointer(x), Pointer(w)


def has_plain_output(stage: Stage) -> bool:
    """Whether the output is a dense [M, N] matrix of the task's dtype."""
    return gemm_of(stage).stores_matrix and stage.output.dtype == stage.dtype


def contiguous_values(stage: Stage) -> int:
    """How many values of x lie together along K, which decides how wide a copy may be."""
    x = gemm_of(stage).x
    return x.image.channels if x.image else x.along_k.run


def has_windows(stage: Stage) -> bool:
    """Whether K runs over several indices, as in a convolution, so that x's addresses take more arithmetic."""
    return len(gemm_of(stage).x.summed) > 1


def copies_asynchronously(stage: Stage) -> bool:
    """Whether cp.async can copy both operands."""
    gemm = gemm_of(stage)
    return all(OperandLoader.of(stage, operand, CHUNK_VALUES).asynchronous for operand in (gemm.x, gemm.w))


def assemble(
    stage: Stage,
    schedule: Schedule,
    device: Device,
    knobs: Mapping[str, object],
    kernel: str,
    *,
    operand_width: int | None = None,
    max_epilogue_width: int = FRAGMENT_WIDTH,
) -> tuple[Source, tuple[Argument, ...]]:
    """Puts a family's kernel together with the code that the stage needs around it.

    Args:
        knobs: The macros that the kernel is compiled with.
        kernel: Its text.
        operand_width: Asks for generated operands, of at most so many values a call. None means plain operands.
        max_epilogue_width: How many neighbouring accumulators a thread of the kernel holds.

    Returns:
        The source, and the arguments that follow the operands: the output, split-K's partial tiles and counters,
        `struct Problem`, and the frame if any code is generated.
    """
    gemm = gemm_of(stage)
    image = None if operand_width else gemm.x.image
    problem = (*gemm.mnk, schedule["splits"], *(image or NO_IMAGE))
    arguments: list[Argument] = [
        Pointer(len(stage.tensors) - 1),
        *_split_k_scratch(stage, schedule),
        Value(struct.pack(f"{len(problem)}i", *problem)),
    ]

    macros = {"conv": int(image is not None), **knobs}
    if schedule.fixed:
        macros["fixed"] = ", ".join(map(str, problem))
    if stage.dtype == "bfloat16":
        macros["bf16"] = 1

    generated = ""
    if operand_width or gemm.epilogue is not ACCUMULATOR or not has_plain_output(stage):
        code, generated_macros = _generate(stage, schedule.fixed, operand_width, max_epilogue_width)
        generated = prelude(code) + code.functions + device_code("cuda/fused.cuh")
        macros |= generated_macros
        arguments += code.arguments

    text = defines(macros) + device_code("cuda/common.cuh") + generated + kernel
    return Source("cuda", text, (architecture(device),)), tuple(arguments)


def _split_k_scratch(stage: Stage, schedule: Schedule) -> tuple[Scratch, Scratch]:
    """A partial tile for each split of each tile, and the counters by which the last split to finish knows it."""
    if schedule["splits"] == 1:
        return Scratch("partials", 0), Scratch("counters", 0)
    partial_tiles = Grid.of(gemm_of(stage), schedule).tiles * schedule["splits"]
    tile_bytes = ACCUMULATOR_BYTES * schedule["bm"] * schedule["bn"]
    partials = Scratch("partials", partial_tiles * tile_bytes, zeroed=False)
    return partials, Scratch("counters", COUNTER_BYTES * MAX_SPLIT_BLOCKS)


def _generate(
    stage: Stage, fixed: bool, operand_width: int | None, max_epilogue_width: int
) -> tuple[GeneratedCode, dict[str, object]]:
    """The functions of the epilogue and, if asked for, of the operands; and the macros that describe them."""
    gemm = gemm_of(stage)
    epilogue_width = max_epilogue_width if gemm.epilogue_access.run % max_epilogue_width == 0 else 1
    macros: dict[str, object] = {"fused": 1, "finish_width": epilogue_width, "operand": DTYPES[stage.dtype].tensor_type}
    operands = []
    if operand_width:
        macros["generated"] = 1
        for name, operand in (("a", gemm.x), ("b", gemm.w)):
            loader = OperandLoader.of(stage, operand, operand_width)
            operands.append(Accessor(name, loader.access, loader.width))
            macros[f"{name}_width"] = loader.width
            macros[f"{name}_transposed"] = int(loader.transposed)
            macros[f"{name}_async"] = int(loader.asynchronous)
    return gemm_code(stage, CUDA_DIALECT, fixed, tuple(operands), epilogue_width), macros


def _lies_in_chunks(stage: Stage, access: Access) -> bool:
    """Whether an operand is stored in the task's dtype, in aligned chunks that no padding cuts through."""
    along = access.along[-1]
    load = access.in_memory
    if load is None or stage.tensor(load.tensor).dtype != stage.dtype or not aligned(load, along, CHUNK_VALUES):
        return False
    guards = [part for part in walk(*access.values) if isinstance(part, Guard)]
    return not any(along in bound.indices for guard in guards for bound in guard.affines)
