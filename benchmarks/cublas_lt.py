"""cuBLASLt's own candidate algorithms for a float16 linear task, through its C interface."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache, partial
from typing import Any

import torch
from cuda.pathfinder import load_nvidia_dynamic_lib

from costmodel.tasks.operators import GemmOperator

MAX_CANDIDATES = 16
WORKSPACE_BYTES = 64 << 20

# From cublasLt.h and the headers that it includes.
CUDA_R_32F = 0
CUDA_R_16F = 2
CUBLAS_COMPUTE_32F = 68
CUBLAS_OP_T = 1
MATMUL_DESC_TRANSA = 3
MATMUL_PREF_MAX_WORKSPACE_BYTES = 1
MATMUL_PREF_REDUCTION_SCHEME_MASK = 3
REDUCTION_SCHEME_COMPUTE_TYPE = 2


class HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("status", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


def candidates(task: GemmOperator, device: str) -> dict[str, Callable[..., torch.Tensor]]:
    """A function of x and w for each algorithm. Splits of K must be summed in float32, as ours are."""
    m, n, k = task.mnk
    matmul = create("MatmulDesc", CUBLAS_COMPUTE_32F, CUDA_R_32F)
    set_attribute("MatmulDesc", matmul, MATMUL_DESC_TRANSA, c_int(CUBLAS_OP_T))
    preference = create("MatmulPreference")
    set_preference = partial(set_attribute, "MatmulPreference", preference)
    set_preference(MATMUL_PREF_MAX_WORKSPACE_BYTES, c_uint64(WORKSPACE_BYTES))
    set_preference(MATMUL_PREF_REDUCTION_SCHEME_MASK, c_int(REDUCTION_SCHEME_COMPUTE_TYPE))

    # Its matrices are column-major, so it sees y^T = (w^T)^T x^T.
    w_layout = matrix_layout(k, n)
    x_layout = matrix_layout(k, m)
    y_layout = matrix_layout(n, m)
    layouts = (w_layout, x_layout, y_layout, y_layout)
    results = (HeuristicResult * MAX_CANDIDATES)()
    count = c_int()
    call("MatmulAlgoGetHeuristic", handle(device), matmul, *layouts, preference, MAX_CANDIDATES, results, byref(count))
    workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)

    def multiply(algorithm: Any, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        y = x.new_empty((m, n))
        product = (byref(c_float(1)), address(w), w_layout, address(x), x_layout)
        addend = (byref(c_float(0)), address(y), y_layout)
        output = (address(y), y_layout)
        scratch = (address(workspace), c_size_t(WORKSPACE_BYTES))
        stream = c_void_p(torch.cuda.current_stream(device).cuda_stream)
        call("Matmul", handle(device), matmul, *product, *addend, *output, algorithm, *scratch, stream)
        return y

    algorithms = [result.algorithm for result in results[: count.value] if result.status == 0]
    return {f"cuBLASLt {number}": partial(multiply, algorithm) for number, algorithm in enumerate(algorithms)}


def matrix_layout(rows: int, columns: int) -> c_void_p:
    return create("MatrixLayout", CUDA_R_16F, c_uint64(rows), c_uint64(columns), c_int64(rows))


def address(tensor: torch.Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


@cache
def handle(device: str) -> c_void_p:
    with torch.cuda.device(device):
        return create("")


def create(kind: str, *arguments: Any) -> c_void_p:
    created = c_void_p()
    call(f"{kind}Create", byref(created), *arguments)
    return created


def set_attribute(kind: str, target: c_void_p, attribute: int, value: Any) -> None:
    call(f"{kind}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def call(name: str, *arguments: Any) -> None:
    if status := library()[f"cublasLt{name}"](*arguments):
        raise RuntimeError(f"cublasLt{name} answered with status {status}")


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
