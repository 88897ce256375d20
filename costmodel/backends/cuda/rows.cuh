// ACROSS threads sweep a row together. With ITEMS, each keeps that many vectors in registers, so memory is read once.
#if ITEMS
#define EACH_VECTOR(i, end) \
  _Pragma("unroll") for (int item = 0; item < ITEMS; item++) \
    if (const offset i = (item * ACROSS + threadIdx.x % ACROSS) * U; i < (end))
#else
#define EACH_VECTOR(i, end) for (offset i = threadIdx.x % ACROSS * U; i < (end); i += ACROSS * U)
#endif

typedef float Kept[2][ITEMS ? ITEMS : 1][U];
#define KEPT(which, i) kept[which][item][u]

// Leaves the combination of the values of all of a row's threads in v[0] of each.
#define TOTAL(v, combine) v[0] = total(v, [](float a, float b) { return combine(a, b); })
template <class Combine> INLINE float total(const float* v, Combine combine) {
  float result = v[0];
  EACH if (u) result = combine(result, v[u]);
#pragma unroll
  for (int apart = 1; apart < 32 && apart < ACROSS; apart *= 2)
    result = combine(result, __shfl_xor_sync(~0u, result, apart));
  if (ACROSS > 32) {
    __shared__ float warps[32];
    const int mine = threadIdx.x / ACROSS * (ACROSS / 32);
    __syncthreads();  // the last total may still be being read
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = result;
    __syncthreads();
    result = warps[mine];
#pragma unroll
    for (int warp = 1; warp < ACROSS / 32; warp++) result = combine(result, warps[mine + warp]);
  }
  return result;
}
