// Any GPU, size and alignment: FMAs on CUDA cores, in float32 or (with HALF) float16 with float32 accumulation.
// Knobs: BM BN BK TM TN CONV HALF. A thread owns TM by TN outputs, in groups of 4 so that it reads float4s.
constexpr int ROW_THREADS = BM / TM, COLUMN_THREADS = BN / TN, THREADS = ROW_THREADS * COLUMN_THREADS;
constexpr int PASS = THREADS / BK;  // rows copied at once, by threads that run along K as memory does
constexpr int A_PASSES = (BM + PASS - 1) / PASS, B_PASSES = (BN + PASS - 1) / PASS;

#if HALF
typedef f16 Element;
__device__ inline float widen(f16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
__device__ inline f16 narrow(float value) {  // not pack_f16, which needs sm_80
  f16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#else
typedef float Element;
__device__ inline float widen(float value) { return value; }
__device__ inline float narrow(float value) { return value; }
#endif

// Neighbouring threads copy what lies together in memory: values of K, or rows if TRANSPOSED.
#define EACH_COPY(PASSES, ROWS, TRANSPOSED)                                                                     \
  _Pragma("unroll") for (int i = 0; i < PASSES; i++)                                                            \
    if (const int at = i * THREADS + threadIdx.x, row = TRANSPOSED ? at % ROWS : at / BK,                       \
                  k = TRANSPOSED ? at / ROWS : at % BK;                                                         \
        at < ROWS * BK)
#define FETCH(name, next, PASSES, ROWS, TRANSPOSED, row0, rows)                                                 \
  EACH_COPY(PASSES, ROWS, TRANSPOSED) {                                                                         \
    const int down = row0 + row, deep = step * BK + k;                                                          \
    next[i] = 0;                                                                                                \
    if (down < rows && deep < p.K)                                                                              \
      name##_values(&frame, batch, TRANSPOSED ? deep : down, TRANSPOSED ? down : deep, 0, ALL, next + i);       \
  }

extern "C" __global__ void __launch_bounds__(THREADS)
kernel(const Element* a, const Element* w, Element* c, float4* partials, int* counters, PROBLEM AND_FRAME) {
  FIX_SIZES
  // Stored K-major, and padded so that the transposing stores spread over the banks.
  __shared__ __align__(16) float a_tiles[2][BK][BM + 4];
  __shared__ __align__(16) float w_tiles[2][BK][BN + 4];
  __shared__ int arrived;
#if FUSED
  const Frame frame = FRAME;
  int batch;
  const Work work = locate_in_batch(blockIdx.x, ceil_div(p.M, BM), ceil_div(p.N, BN), p, batch);
#else
  const Work work = locate(blockIdx.x, ceil_div(p.M, BM), ceil_div(p.N, BN), p);
#endif
  const int m0 = work.m * BM, n0 = work.n * BN, copy_row = threadIdx.x / BK, copy_k = threadIdx.x % BK;
  const int row0 = threadIdx.x / COLUMN_THREADS * 4, column0 = threadIdx.x % COLUMN_THREADS * 4;
#if CONV
  int top[A_PASSES], left[A_PASSES], image[A_PASSES];
#pragma unroll
  for (int i = 0; i < A_PASSES; i++) {
    const int m = m0 + copy_row + i * PASS;
    top[i] = m / p.Q % p.P * p.stride - p.pad, left[i] = m % p.Q * p.stride - p.pad, image[i] = m / (p.P * p.Q);
  }
#endif

  // The next step's values wait in registers while this step's are multiplied.
  Element a_next[A_PASSES], w_next[B_PASSES];
  auto fetch = [&](int step) {
#if GENERATED
    FETCH(a, a_next, A_PASSES, BM, A_TRANSPOSED, m0, p.M)
    FETCH(b, w_next, B_PASSES, BN, B_TRANSPOSED, n0, p.N)
#else
    const int k = step * BK + copy_k;
#if CONV
    const int tap = k / p.C, channel = k - tap * p.C, r = tap / p.S, s = tap - r * p.S;
#endif
#pragma unroll
    for (int i = 0; i < A_PASSES; i++) {
      const int row = copy_row + i * PASS;
      const bool inside = k < p.K && row < BM && m0 + row < p.M;
#if CONV
      const int y = top[i] + r, x = left[i] + s;
      a_next[i] = inside && (u32)y < p.H && (u32)x < p.W ? a[(u64)((image[i] * p.H + y) * p.W + x) * p.C + channel] : 0;
#else
      a_next[i] = inside ? a[(u64)(m0 + row) * p.K + k] : 0;
#endif
    }
#pragma unroll
    for (int i = 0; i < B_PASSES; i++) {
      const int row = copy_row + i * PASS;
      w_next[i] = k < p.K && row < BN && n0 + row < p.N ? w[(u64)(n0 + row) * p.K + k] : 0;
    }
#endif
  };

  float acc[TM * TN] = {};
  fetch(work.k_begin);
  // With two stages, one barrier a step is enough: a stage is refilled only after the barrier that follows its use.
  for (int step = work.k_begin, stage = 0; step < work.k_end; step++, stage ^= 1) {
#if GENERATED
    EACH_COPY(A_PASSES, BM, A_TRANSPOSED) a_tiles[stage][k][row] = a_next[i];
    EACH_COPY(B_PASSES, BN, B_TRANSPOSED) w_tiles[stage][k][row] = w_next[i];
#else
#pragma unroll
    for (int i = 0; i < A_PASSES; i++)
      if (copy_row + i * PASS < BM) a_tiles[stage][copy_k][copy_row + i * PASS] = widen(a_next[i]);
#pragma unroll
    for (int i = 0; i < B_PASSES; i++)
      if (copy_row + i * PASS < BN) w_tiles[stage][copy_k][copy_row + i * PASS] = widen(w_next[i]);
#endif
    __syncthreads();
    if (step + 1 < work.k_end) fetch(step + 1);
#pragma unroll
    for (int k = 0; k < BK; k++) {
      float rows[TM], columns[TN];
#pragma unroll
      for (int i = 0; i < TM; i += 4) {
        const float4 v = *(const float4*)&a_tiles[stage][k][row0 + i * ROW_THREADS];
        rows[i] = v.x, rows[i + 1] = v.y, rows[i + 2] = v.z, rows[i + 3] = v.w;
      }
#pragma unroll
      for (int j = 0; j < TN; j += 4) {
        const float4 v = *(const float4*)&w_tiles[stage][k][column0 + j * COLUMN_THREADS];
        columns[j] = v.x, columns[j + 1] = v.y, columns[j + 2] = v.z, columns[j + 3] = v.w;
      }
#pragma unroll
      for (int i = 0; i < TM; i++)
#pragma unroll
        for (int j = 0; j < TN; j++) acc[i * TN + j] += rows[i] * columns[j];
    }
  }

  if (p.splits > 1 &&
      !reduce_splits<TM * TN, THREADS>(acc, partials, counters, &arrived, work.tile, work.split, p.splits))
    return;
#pragma unroll
  for (int i = 0; i < TM; i++)
#pragma unroll
    for (int j = 0; j < TN; j++) {
      const int m = m0 + row0 + i / 4 * 4 * ROW_THREADS + i % 4, n = n0 + column0 + j / 4 * 4 * COLUMN_THREADS + j % 4;
#if FUSED
      if (m < p.M && n < p.N) finish(&frame, batch, m, n, 0, ALL, acc + i * TN + j);
#else
      if (m < p.M && n < p.N) c[(u64)m * p.N + n] = narrow(acc[i * TN + j]);
#endif
    }
}
