"""Made-up timings of library kernels: each is a multiple of its plan's estimate."""

import itertools

import numpy as np
import pandas as pd

from costmodel.kernels.library import Gemm
from costmodel.models.library.prediction import predict_kernels

SIDES = (128, 512, 1024, 2048, 4096, 8192)
GEMMS = [Gemm(dtype="bfloat16", m=m, n=n, k=k) for m in (1, 16, 256, 4096) for n, k in itertools.product(SIDES, SIDES)]


def times_us(kernels, gpu, model):
    return np.array([each.time_us for each in predict_kernels(kernels, gpu, model)])


def slowdown(model, gpu, kernels=GEMMS):
    return np.median(times_us(kernels, gpu, model) / times_us(kernels, gpu, "analytic"))


def write_table(path, slowdowns, kernels=GEMMS, device=None):
    """As aiconfigurator would."""
    rows = [
        {"device": device or name, "m": kernel.m, "n": kernel.n, "k": kernel.k, "latency": factor * time_us / 1e3}
        for name, factor in slowdowns.items()
        for kernel, time_us in zip(kernels, times_us(kernels, name, "analytic"), strict=True)
    ]
    pd.DataFrame(rows).assign(framework="trtllm", version=1, op_name="gemm", gemm_dtype="bfloat16").to_csv(path)
    return path
