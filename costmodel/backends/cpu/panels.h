// The outer-product micro-kernel: MR values of a are broadcast against NV vectors of b, which is first packed into
// panels of NR columns. Panels hold PANEL_TYPE.
#define NR (NV * LANES)

#include "transpose.h"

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
  const PANEL_TYPE* b;
  long depth;
  const char* ahead;
  long pace;
  float* c;
  long stride, accumulate;
  const Frame* finishing;  // with it, the accumulators go through the epilogue to the output, and not to c
  long batch, top, left;
};

INLINE void step(const int rows, const int vectors, vec sums[MR][NV], const float* const* a, long k,
                 const PANEL_TYPE* b) {
  vec column[NV];
  UNROLL for (int j = 0; j < vectors; j++) column[j] = load(b + j * LANES, WHOLE);
  UNROLL for (int i = 0; i < rows; i++) {
    const vec value = splat(a[i][k]);
    UNROLL for (int j = 0; j < vectors; j++)
#if AVX2  // with bfloat16 panels, GCC's own FMAs move the accumulators from register to register, and spill some
      if (sizeof *b < sizeof(float)) __asm__("vfmadd231ps %2, %1, %0" : "+x"(sums[i][j]) : "x"(value), "x"(column[j]));
      else
#endif
        sums[i][j] += value * column[j];
  }
}

INLINE void multiply(const int rows, const int vectors, const struct Tile* t) {
  vec sums[MR][NV];
  const float* row[MR];
  const PANEL_TYPE* b = t->b;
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
