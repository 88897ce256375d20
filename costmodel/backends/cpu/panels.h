// The outer-product micro-kernel: MR values of a are broadcast against NV vectors of b, which is first packed into
// panels of NR columns.
#define NR (NV * LANES)

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ivec){__VA_ARGS__})
#endif

// Transposes each quad of four vectors.
#if LANES == 4
#define QUADS(a, b, c, d) a, b, c, d
#elif LANES == 8
#define QUADS(a, b, c, d) LANE_OF(a, 0), LANE_OF(b, 0), LANE_OF(c, 0), LANE_OF(d, 0), \
                          LANE_OF(a, 4), LANE_OF(b, 4), LANE_OF(c, 4), LANE_OF(d, 4)
#else
#define QUAD(a, b, c, d, at) LANE_OF(a, at), LANE_OF(b, at), LANE_OF(c, at), LANE_OF(d, at)
#define QUADS(a, b, c, d) QUAD(a, b, c, d, 0), QUAD(a, b, c, d, 4), QUAD(a, b, c, d, 8), QUAD(a, b, c, d, 12)
#endif
#define LANE_OF(lane, at) ((lane) % 4 + (lane) / 4 * LANES + (at))

// Values [k, k + 4) of rows i, i + 4, and so on, a quad from each.
INLINE vec quads(const float* const* rows, long k) {
#define QUAD_OF(i) *(const quad*)(rows[i] + k)
#if AVX512
  vec v;
  __asm__("vbroadcastf32x4 %1, %0; vinsertf32x4 $1, %2, %0, %0; vinsertf32x4 $2, %3, %0, %0; vinsertf32x4 $3, %4, %0, %0"
          : "=v"(v) : "m"(QUAD_OF(0)), "m"(QUAD_OF(4)), "m"(QUAD_OF(8)), "m"(QUAD_OF(12)));
  return v;
#elif AVX2
  return __builtin_ia32_vinsertf128_ps256(__builtin_shufflevector(QUAD_OF(0), QUAD_OF(0), 0, 1, 2, 3, -1, -1, -1, -1),
                                          QUAD_OF(4), 1);
#else
  vec v = {0};
  UNROLL for (int i = 0; i < LANES; i++) v[i] = rows[i / 4 * 4][k + i % 4];
  return v;
#endif
}

// to[k * stride + i] = rows[i][start + k], for LANES rows.
OUTLINE void transpose(const float* const* given, long start, long length, float* to, long stride) {
  const float* rows[LANES];
  UNROLL for (int i = 0; i < LANES; i++) rows[i] = given[i];
  long k = start;
  for (; k + 4 <= start + length; k += 4, to += 4 * stride) {
    const vec a = quads(rows, k), b = quads(rows + 1, k), c = quads(rows + 2, k), d = quads(rows + 3, k);
    const vec ab_low = SHUFFLE(a, b, QUADS(0, 4, 1, 5)), ab_high = SHUFFLE(a, b, QUADS(2, 6, 3, 7));
    const vec cd_low = SHUFFLE(c, d, QUADS(0, 4, 1, 5)), cd_high = SHUFFLE(c, d, QUADS(2, 6, 3, 7));
    AT(to) = SHUFFLE(ab_low, cd_low, QUADS(0, 1, 4, 5));
    AT(to + stride) = SHUFFLE(ab_low, cd_low, QUADS(2, 3, 6, 7));
    AT(to + 2 * stride) = SHUFFLE(ab_high, cd_high, QUADS(0, 1, 4, 5));
    AT(to + 3 * stride) = SHUFFLE(ab_high, cd_high, QUADS(2, 3, 6, 7));
  }
  for (; k < start + length; k++, to += stride)
    for (int i = 0; i < LANES; i++) to[i] = given[i][k];
}

// Values [k, k + depth) of `width` rows of b, as panels that lie `apart`.
OUTLINE void pack_panels(const Frame* f, long batch, long left, long width, long k, long depth, float* copies,
                         float* panels, long apart) {
#if B_TRANSPOSED
  for (long at = 0; at < depth; at++) {
    const float* line = b_span(f, batch, k + at, left, width, 0, copies);
    float* to = panels + at * NR;
    long j = 0;
    for (; j + NR <= width; j += NR, to += apart)
      UNROLL for (int v = 0; v < NR; v += LANES) AT(to + v) = AT(line + j + v);
    for (int v = 0; v < NR && j < width; v += LANES)
      AT(to + v) = j + v < width ? load(line + j + v, first(width - j - v, 1)) : splat(0);
  }
#else
  const float* rows[LANES];
  for (long j = 0; j < ceil_div(width, NR) * NR; j += LANES) {
    if (j < width) b_rows(f, batch, left + j, least(LANES, width - j), LANES, k, depth, 0, copies, rows);
    transpose(rows, 0, depth, panels + j / NR * apart + j % NR, NR);
  }
#endif
}

// One call of the micro-kernel. While it multiplies, it fetches from `ahead`, going `pace` bytes for four values of K.
struct Tile {
  const float* const* a;
  const float* b;
  long depth;
  const char* ahead;
  long pace;
  float* c;
  long stride, accumulate;
  const Frame* finishing;  // with it, the accumulators go through the epilogue to the output, and not to c
  long batch, top, left;
};

INLINE void step(const int rows, const int vectors, vec sums[MR][NV], const float* const* a, long k, const float* b) {
  vec column[NV];
  UNROLL for (int j = 0; j < vectors; j++) column[j] = AT(b + j * LANES);
  UNROLL for (int i = 0; i < rows; i++) {
    const vec value = splat(a[i][k]);
    UNROLL for (int j = 0; j < vectors; j++) sums[i][j] += value * column[j];
  }
}

INLINE void multiply(const int rows, const int vectors, const struct Tile* t) {
  vec sums[MR][NV];
  const float *row[MR], *b = t->b;
  const char* ahead = t->ahead;
  const long depth = t->depth, pace = t->pace;
  UNROLL for (int i = 0; i < rows; i++) {
    row[i] = t->a[i];
    UNROLL for (int j = 0; j < vectors; j++)
      sums[i][j] = t->accumulate ? AT(t->c + i * t->stride + j * LANES) : (vec){0};
  }
  long k = 0;
  if (rows * vectors > MR * NV / 2)  // small edge tiles are not worth the compiler's time
    for (; k + 4 <= depth; k += 4, b += 4 * NR, ahead += pace) {
      PREFETCH(ahead);
      UNROLL for (int u = 0; u < 4; u++) step(rows, vectors, sums, row, k + u, b + u * NR);
    }
  for (; k < depth; k++, b += NR) step(rows, vectors, sums, row, k, b);
  if (FINISH_IN_REGISTERS && rows == MR && vectors == NV && t->finishing) {
    const Frame frame = *t->finishing;
    const long batch = t->batch, top = t->top, left = t->left;
    UNROLL for (int i = 0; i < rows; i++)
      UNROLL for (int j = 0; j < vectors; j++) finish(&frame, batch, top + i, left, j * LANES, ALL, &sums[i][j]);
    return;
  }
  float* c = t->c;
  const long stride = t->stride;
  UNROLL for (int i = 0; i < rows; i++, c += stride)
    UNROLL for (int j = 0; j < vectors; j++) AT(c + j * LANES) = sums[i][j];
}

// Edge tiles get smaller micro-kernels: fewer rows, or fewer vectors.
OUTLINE void micro_kernel(long rows, long vectors, const struct Tile* t) {
  if (vectors == NV && rows > MR / 2) multiply(MR, NV, t);
  else if (rows == 1) multiply(1, NV, t);
  else if (rows <= MR / 2) multiply(MR / 2, NV, t);
  else if (vectors == 1) multiply(MR, 1, t);
  else if (NV > 3 && vectors == 2) multiply(MR, least(2, NV), t);
  else if (NV > 2) multiply(MR, NV - 1, t);
}
