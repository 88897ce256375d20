"""Instruction sets, and how a CPU kernel's source is put together."""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from collectors.program import Source, Value
from costmodel.kernels.codegen.frame import Frame
from costmodel.kernels.family import defines, device_code
from costmodel.kernels.plan import Column


class Isa(NamedTuple):
    lanes: int
    registers: int
    options: tuple[str, ...]


ISAS = {
    "avx512": Isa(16, 32, ("-mavx512f", "-mavx2", "-mfma")),
    "avx2": Isa(8, 16, ("-mavx2", "-mfma")),
    "portable": Isa(4, 16, ()),
}
# The code is vectorised by hand. GCC's own attempt only slows the build.
OPTIONS = ("-ffp-contract=fast", "-fno-math-errno", "-fno-tree-loop-vectorize", "-Wno-psabi")


def isa_column(isa: Column, field: str) -> Column:
    if isinstance(isa, str):
        return getattr(ISAS[isa], field)
    return sum(np.where(isa == name, getattr(facts, field), 0) for name, facts in ISAS.items())


def source(frame: Frame, generated: str, files: Sequence[str], isa: str, knobs: Mapping[str, object]) -> Source:
    text = defines({"lanes": ISAS[isa].lanes, **knobs}) + frame.declaration()
    text += device_code("cpu/vectors.h", "cpu/math.h", "../kernels/codegen/functions.h") + generated
    return Source("c", text + device_code(*(f"cpu/{file}" for file in files)), (*OPTIONS, *ISAS[isa].options))


def problem(sizes: Sequence[Column], fixed: bool) -> tuple[Value, dict[str, str]]:
    """A `struct Problem` as an argument, and the definition that compiles it in."""
    numbers = list(map(int, sizes))
    return Value(struct.pack(f"{len(numbers)}q", *numbers)), {"fixed": ", ".join(map(str, numbers))} if fixed else {}
