"""Turns a contraction into the program of a CPU GEMM kernel, whose entry point is in gemm.h."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from collectors.program import Argument, Launch, Pointer, Program, Scratch, Step, Value
from costmodel.backends.cpu import sources
from costmodel.backends.cpu.blocking import Blocking
from costmodel.backends.cpu.conversions import stored_dtype
from costmodel.backends.cpu.isas import COMPUTE_BYTES, COMPUTE_DTYPE, LINE_VALUES
from costmodel.backends.cpu.threads import row_threads
from costmodel.kernels.codegen.accessors import Accessor, gemm_code
from costmodel.kernels.codegen.dialects import C_DIALECT, C_TYPES
from costmodel.kernels.codegen.frame import GeneratedCode
from costmodel.kernels.family import defines, gemm_of
from costmodel.kernels.lowering.contraction import Access
from costmodel.kernels.lowering.loops import loads
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import round_up
from costmodel.kernels.schedule import Schedule
from costmodel.tasks.symbols import plain_size

# The kernel's second argument, which says what a call does.
COMPUTE = Value(b"\0")
PREPARE = Value(b"\1")
UNUSED = Value(b"")  # in the place of a tensor that a step does not touch


def accessors(
    stage: Stage, schedule: Schedule, a: Access, b: Access, sizes: tuple[int, ...] = (), b_as_stored: bool = False
) -> GeneratedCode:
    """The generated functions through which a kernel reads its operands and applies the epilogue.

    The kernel is given rows of float32, except that with `b_as_stored` those of b keep their tensor's dtype.
    """
    code = gemm_code(stage, C_DIALECT, schedule.fixed, (Accessor("a", a), Accessor("b", b)), kernel_sizes=sizes)
    dtypes = {"a_stored": stored_dtype(stage, a), "b_stored": stored_dtype(stage, b)}
    dtypes["b_read"] = dtypes["b_stored"] if b_as_stored else COMPUTE_DTYPE
    types = defines({name: C_TYPES[dtype] for name, dtype in dtypes.items()})
    return replace(code, declarations=code.declarations + types)


def gemm_program(
    code: GeneratedCode,
    schedule: Schedule,
    blocks: Blocking,
    *,
    files: Sequence[str],
    knobs: Mapping[str, object],
    packed_tensors: Collection[str] = (),
) -> Program:
    """The step that multiplies, after a step that packs b if there are `packed_tensors`.

    The packing step runs only once if all of those tensors are frozen. The other arguments are as in
    `sources.assemble`.
    """
    scratch_values = plain_size(round_up(blocks.scratch_values, LINE_VALUES))  # so that no two threads share a line
    fields = (
        *(blocks.m, blocks.n, blocks.k, blocks.batches),
        *(blocks.mc, blocks.nc, blocks.kc, blocks.span),
        schedule.get("pack", 0),
        *(schedule["batch_threads"], row_threads(schedule), schedule["column_threads"]),
        scratch_values,
    )
    source, problem = sources.assemble(code, schedule, files=("gemm.h", *files), knobs=knobs, problem=fields)
    scratch_bytes = COMPUTE_BYTES * scratch_values * schedule["threads"]
    packed = Scratch("packed", code.stage.item_bytes * plain_size(blocks.packed_values), zeroed=False)
    # A network frees a merged or folded weight after packing, unless the compute step still takes it.
    unread = _replaced_by_panels(code.stage, packed_tensors)
    compute = Launch((problem, COMPUTE, Scratch("blocks", scratch_bytes), packed, *_arguments_without(code, unread)))
    if not packed_tensors:
        return Program.of(source, compute)

    # Packing may run before the other tensors exist.
    others = {tensor.name for tensor in code.stage.tensors} - set(packed_tensors)
    prepare = Launch(
        (problem, PREPARE, Scratch("packing", scratch_bytes), packed, *_arguments_without(code, others)),
        once=all(code.stage.tensor(name).frozen for name in packed_tensors),
    )
    return Program((Step(source, prepare), Step(source, compute)))


def _replaced_by_panels(stage: Stage, packed_tensors: Collection[str]) -> set[str]:
    """The packed tensors that neither the other operand nor the epilogue reads."""
    gemm = gemm_of(stage)
    in_both_operands = gemm.x.tensors & gemm.w.tensors
    in_epilogue = {load.tensor for load in loads(gemm.epilogue)}
    return set(packed_tensors) - in_both_operands - in_epilogue


def _arguments_without(code: GeneratedCode, names: Collection[str]) -> list[Argument]:
    unused = {Pointer(position) for position, tensor in enumerate(code.stage.tensors) if tensor.name in names}
    return [UNUSED if argument in unused else argument for argument in code.arguments]
