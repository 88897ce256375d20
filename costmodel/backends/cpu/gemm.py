"""Turns a contraction into the program of a CPU GEMM kernel, whose entry point is in gemm.h."""

from collections.abc import Collection, Mapping, Sequence

from collectors.program import Argument, Launch, Pointer, Program, Scratch, Step, Value
from costmodel.backends.cpu import sources
from costmodel.backends.cpu.blocking import Blocking
from costmodel.backends.cpu.isas import COMPUTE_BYTES, LINE_VALUES
from costmodel.backends.cpu.threads import row_threads
from costmodel.kernels.codegen.accessors import epilogue_functions, operand_functions
from costmodel.kernels.codegen.frame import Frame
from costmodel.kernels.family import gemm_of
from costmodel.kernels.lowering.contraction import Access
from costmodel.kernels.plan import round_up
from costmodel.kernels.schedule import Schedule

# The kernel's second argument, which says what a call does.
COMPUTE = Value(b"\0")
PREPARE = Value(b"\1")
UNUSED = Value(b"")  # in the place of a tensor that a step does not touch


def accessors(frame: Frame, a: Access, b: Access) -> str:
    """The generated functions through which a kernel reads its operands and applies the epilogue."""
    operands = operand_functions(frame, "a", a) + operand_functions(frame, "b", b)
    return operands + epilogue_functions(frame, gemm_of(frame.stage).epilogue_access)


def gemm_program(
    frame: Frame,
    schedule: Schedule,
    blocks: Blocking,
    *,
    generated: str,
    files: Sequence[str],
    knobs: Mapping[str, object],
    packed_tensors: Collection[str] = (),
) -> Program:
    """The step that multiplies, after a step that packs b if there are `packed_tensors`.

    The packing step runs only once if all of those tensors are frozen. The other arguments are as in
    `sources.assemble`.
    """
    scratch_values = int(round_up(blocks.scratch_values, LINE_VALUES))  # so that no two threads share a line
    fields = (
        *(blocks.m, blocks.n, blocks.k, blocks.batches),
        *(blocks.mc, blocks.nc, blocks.kc, blocks.span),
        schedule.get("pack", 0),
        *(schedule["batch_threads"], row_threads(schedule), schedule["column_threads"]),
        scratch_values,
    )
    source, problem = sources.assemble(
        frame, schedule, generated=generated, files=("gemm.h", *files), knobs=knobs, problem=fields
    )
    scratch_bytes = COMPUTE_BYTES * scratch_values * schedule["threads"]
    packed = Scratch("packed", COMPUTE_BYTES * int(blocks.packed_values), zeroed=False)
    compute = Launch((problem, COMPUTE, Scratch("blocks", scratch_bytes), packed, *frame.arguments()))
    if not packed_tensors:
        return Program.of(source, compute)

    prepare = Launch(
        (problem, PREPARE, Scratch("packing", scratch_bytes), packed, *_arguments_with_only(frame, packed_tensors)),
        once=all(frame.stage.tensor(name).frozen for name in packed_tensors),
    )
    return Program((Step(source, prepare), Step(source, compute)))


def _arguments_with_only(frame: Frame, names: Collection[str]) -> list[Argument]:
    """The frame's arguments without its other tensors, so that the packing can run before those exist."""
    others = {Pointer(position) for position, tensor in enumerate(frame.stage.tensors) if tensor.name not in names}
    return [UNUSED if argument in others else argument for argument in frame.arguments()]
