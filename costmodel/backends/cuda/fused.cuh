// How the GEMM kernels call generated code. The epilogue works on FINISH_WIDTH neighbouring accumulators at a time.

// Turns a warp's 16x8 fragment into results: in place, or in the output if STORING.
template <bool STORING>
INLINE void finish_fragment(const Frame* f, int batch, float* d, int row, int column, const Problem& p) {
  row += threadIdx.x % 32 / 4, column += threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < 4; i += FINISH_WIDTH) {
    const int m = row + i / 2 * 8, n = column + i % 2;
    if (m < p.M && n < p.N) (STORING ? finish : finished)(f, batch, m, n, 0, ALL, d + i);
  }
}

// Each batch has its own run of work items, and of split-K's tiles.
INLINE Work locate_in_batch(int item, int tiles_m, int tiles_n, const Problem& p, int& batch) {
  const int items = tiles_m * tiles_n * p.splits;
  Work work = locate(item % items, tiles_m, tiles_n, p);
  batch = item / items, work.tile += batch * tiles_m * tiles_n;
  return work;
}
