"""The vector instruction sets that CPU kernels are compiled for."""

from typing import NamedTuple

import numpy as np

from costmodel.kernels.plan import Column

# Kernels compute in float32, whatever their tensors' dtype. Lanes, accumulators and scratch all hold it.
COMPUTE_DTYPE = "float32"
COMPUTE_BYTES = 4
LINE_BYTES = 64
LINE_VALUES = LINE_BYTES // COMPUTE_BYTES  # in a cache line


class Isa(NamedTuple):
    lanes: int
    registers: int
    options: tuple[str, ...]  # for the compiler


ISAS = {
    "avx512": Isa(lanes=16, registers=32, options=("-mavx512f", "-mavx2", "-mfma")),
    "avx2": Isa(lanes=8, registers=16, options=("-mavx2", "-mfma")),
    "portable": Isa(lanes=4, registers=16, options=()),
}
MAX_LANES = max(isa.lanes for isa in ISAS.values())


def lanes_of(isa: Column) -> Column:
    """The lanes of an instruction set, given by name, or of each in an array of names."""
    return _looked_up(isa, "lanes")


def registers_of(isa: Column) -> Column:
    """The vector registers of an instruction set, given by name, or of each in an array of names."""
    return _looked_up(isa, "registers")


def _looked_up(isa: Column, field: str) -> Column:
    if isinstance(isa, str):
        return getattr(ISAS[isa], field)
    return np.select([isa == name for name in ISAS], [getattr(facts, field) for facts in ISAS.values()])
