"""A kernel of your own: a sum in CUDA, whose output is an accumulator.

costmodel tune kernel=examples/total.py trials=8
"""

import numpy as np

import costmodel

total = costmodel.CustomKernel(
    name="total",
    language="cuda",
    source="""
    extern "C" __global__ void total(const float* x, float* sum, long long n) {
      __shared__ float parts[THREADS];
      float mine = 0;
      for (int j = 0; j < PER_THREAD; j++) {
        const long long i = ((long long)blockIdx.x * PER_THREAD + j) * THREADS + threadIdx.x;
        if (i < n) mine += x[i];
      }
      parts[threadIdx.x] = mine;
      for (int half = THREADS / 2; half; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) parts[threadIdx.x] += parts[threadIdx.x + half];
      }
      if (threadIdx.x == 0) atomicAdd(sum, parts[0]);
    }
    """,
    knobs={"THREADS": [32, 64, 128, 256], "PER_THREAD": [1, 4, 16, 64]},
    block=lambda p: p.THREADS,
    grid=lambda p: -(-p.n // (p.THREADS * p.PER_THREAD)),
    arguments=lambda random, n: [
        random.random(n, np.float32),
        costmodel.Output(1, "float32", zeroed=True),
        np.int64(n),
    ],
    reference=lambda x, n: x.sum(dtype=np.float64),
)

TASKS = [total.task(n=n) for n in (100_000, 3_000_000)]
