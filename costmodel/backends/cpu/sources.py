"""Puts a CPU kernel's source together."""

from collections.abc import Mapping, Sequence

from collectors.program import Source, Value
from costmodel.backends.cpu.isas import ISAS, LINE_VALUES, MAX_LANES
from costmodel.kernels.codegen.frame import GeneratedCode, sizes_argument
from costmodel.kernels.family import defines, device_code
from costmodel.kernels.plan import Column
from costmodel.kernels.schedule import Schedule
from costmodel.tasks.symbols import plain_size

# The code is vectorised by hand. GCC's own attempt only slows the build.
OPTIONS = ("-ffp-contract=fast", "-fno-math-errno", "-fno-tree-loop-vectorize", "-Wno-psabi")
PRELUDE = ("cpu/vectors.h", "cpu/bfloat16.h", "cpu/math.h", "../kernels/codegen/functions.h")


def assemble(
    code: GeneratedCode,
    schedule: Schedule,
    *,
    files: Sequence[str],
    knobs: Mapping[str, object],
    problem: Sequence[Column],
) -> tuple[Source, Value]:
    """Puts a family's kernel together with the code that was generated for a stage.

    Args:
        files: The kernel's own files in this folder, in order.
        knobs: The macros that it is compiled with.
        problem: The fields of its `struct Problem`. They are compiled in if the schedule's sizes are fixed.

    Returns:
        The source, and `struct Problem` as an argument.
    """
    isa = ISAS[schedule["isa"]]
    fields = list(map(plain_size, problem))
    # The C code cuts its scratch up by the same constants that size it here.
    macros = {"lanes": isa.lanes, "max_lanes": MAX_LANES, "line_values": LINE_VALUES, **knobs}
    if schedule.fixed:
        macros["fixed"] = ", ".join(map(str, fields))
    kernel = device_code(*(f"cpu/{file}" for file in files))
    text = defines(macros) + code.declarations + device_code(*PRELUDE) + code.functions + kernel
    return Source("c", text, (*OPTIONS, *isa.options)), sizes_argument(fields)
