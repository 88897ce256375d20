"""The lengths past which a sum is no longer added up in one float32 accumulator.

Each addition rounds, and over equal terms the errors add up: by about 1e-8 of the sum for each term that an accumulator
takes. The sweep families cascade a longer sum, and a longer GEMM is taken in shares.
"""

from costmodel.tasks.affine import volume
from costmodel.tasks.dtypes import DTYPES
from costmodel.tasks.formula import Reduce

MAX_NEST_TERMS = 4096  # one accumulator takes them all
MAX_ROW_TERMS = 32768  # the lanes of a vector, or the threads of a row, share them out
MAX_GEMM_TERMS = {4: 2**16, 2: 2**18}  # by the dtype's bytes, since a 16-bit result hides more drift


def is_long_for_nest(reduction: Reduce) -> bool:
    """A sum with one result is work for a row family. So its slow nests keep their code, and their shipped records."""
    return _is_longer_sum(reduction, MAX_NEST_TERMS if volume(reduction.free) > 1 else MAX_ROW_TERMS)


def is_long_for_row(reduction: Reduce) -> bool:
    return _is_longer_sum(reduction, MAX_ROW_TERMS)


def is_long_for_gemm(reduction: Reduce, dtype: str) -> bool:
    return _is_longer_sum(reduction, MAX_GEMM_TERMS[DTYPES[dtype].item_bytes])


def _is_longer_sum(reduction: Reduce, max_terms: int) -> bool:
    return reduction.kind in ("sum", "mean") and volume(reduction.indices) > max_terms
