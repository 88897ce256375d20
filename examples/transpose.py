"""A kernel of your own: a blocked matrix transpose in C.

costmodel collect kernel=examples/transpose.py programs=all out=runs/transpose
costmodel train dataset=runs/transpose model=trees out=runs/transpose-model
costmodel tune kernel=examples/transpose.py model=runs/transpose-model trials=8
"""

import numpy as np

import costmodel

transpose = costmodel.CustomKernel(
    name="transpose",
    language="c",
    source="""
    void transpose(const float* x, float* y, long rows, long columns) {
      #pragma omp parallel for if (PARALLEL)
      for (long i0 = 0; i0 < rows; i0 += TILE_ROWS)
        for (long j0 = 0; j0 < columns; j0 += TILE_COLUMNS)
          for (long j = j0; j < j0 + TILE_COLUMNS && j < columns; j++)
            for (long i = i0; i < i0 + TILE_ROWS && i < rows; i++) y[j * rows + i] = x[i * columns + j];
    }
    """,
    knobs={"TILE_ROWS": [1, 8, 16, 64, 256], "TILE_COLUMNS": [1, 8, 16, 64, 256], "PARALLEL": [0, 1]},
    constraints=[lambda p: p.TILE_ROWS * p.TILE_COLUMNS <= 16384, lambda p: p.rows >= p.TILE_ROWS],
    arguments=lambda random, rows, columns: [
        random.standard_normal((rows, columns), np.float32),
        costmodel.Output((columns, rows), "float32"),
        np.int64(rows),
        np.int64(columns),
    ],
    reference=lambda x, rows, columns: x.T,
)

TASKS = [transpose.task(rows=rows, columns=columns) for rows in (100, 512, 1500) for columns in (300, 1024)]

if __name__ == "__main__":
    result = costmodel.tune(transpose.task(rows=1000, columns=700), trials=16, device="cpu")
    x = np.arange(700_000, dtype=np.float32).reshape(1000, 700)
    print(result.schedule, f"{result.latency_us:.0f} µs", np.array_equal(result.kernel(x), x.T))
