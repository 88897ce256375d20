"""cuBLASLt's own candidate algorithms for a float16 linear task, through its C interface."""

import ctypes
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache, partial

import torch
from cuda.pathfinder import load_nvidia_dynamic_lib

CANDIDATES = 16
WORKSPACE_BYTES = 64 << 20
# From cublasLt.h and the headers that it includes.
R_32F, R_16F, COMPUTE_32F, OP_T, DESC_TRANSA = 0, 2, 68, 1, 3
PREF_MAX_WORKSPACE_BYTES, PREF_REDUCTION_SCHEME_MASK, REDUCTION_IN_COMPUTE_TYPE = 1, 3, 2


class Candidate(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("status", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


def candidates(task, place: str) -> dict:
    """A function of x and w for each. Splits of K must be summed in float32, as ours are."""
    m, n, k = task.mnk
    product, preference = created("MatmulDesc", COMPUTE_32F, R_32F), created("MatmulPreference")
    for kind, target, attribute, value in (
        ("MatmulDesc", product, DESC_TRANSA, c_int(OP_T)),
        ("MatmulPreference", preference, PREF_MAX_WORKSPACE_BYTES, c_uint64(WORKSPACE_BYTES)),
        ("MatmulPreference", preference, PREF_REDUCTION_SCHEME_MASK, c_int(REDUCTION_IN_COMPUTE_TYPE)),
    ):
        call(f"{kind}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))
    # It counts by columns, so it sees y^T = (w^T)^T x^T.
    of_w, of_x, of_y = (
        created("MatrixLayout", R_16F, c_uint64(rows), c_uint64(columns), c_int64(rows))
        for rows, columns in ((k, n), (k, m), (n, m))
    )
    workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=place)
    found, count, layouts = (Candidate * CANDIDATES)(), c_int(), (of_w, of_x, of_y, of_y)
    call("MatmulAlgoGetHeuristic", handle(place), product, *layouts, preference, CANDIDATES, found, byref(count))

    def multiply(algorithm, x, w):
        y, stream = x.new_empty((m, n)), c_void_p(torch.cuda.current_stream(place).cuda_stream)
        at_w, at_x, at_y, spare = (c_void_p(tensor.data_ptr()) for tensor in (w, x, y, workspace))
        operands = (byref(c_float(1)), at_w, of_w, at_x, of_x, byref(c_float(0)), at_y, of_y, at_y, of_y)
        call("Matmul", handle(place), product, *operands, algorithm, spare, c_size_t(WORKSPACE_BYTES), stream)
        return y

    usable = [candidate.algorithm for candidate in found[: count.value] if not candidate.status]
    return {f"cuBLASLt {at}": partial(multiply, algorithm) for at, algorithm in enumerate(usable)}


@cache
def handle(place: str) -> c_void_p:
    with torch.cuda.device(place):
        return created("")


def created(kind: str, *arguments) -> c_void_p:
    call(f"{kind}Create", byref(made := c_void_p()), *arguments)
    return made


def call(name: str, *arguments) -> None:
    if status := library()[f"cublasLt{name}"](*arguments):
        raise RuntimeError(f"cublasLt{name} answered with status {status}")


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
