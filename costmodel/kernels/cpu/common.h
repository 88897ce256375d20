// Shared by both CPU families: y[M,N] = x[M,K] * w[N,K]^T in float32. For a convolution, x is the im2col view of an
// NHWC image, which is never stored whole. Sizes, blocks and threads are run-time values, so one binary serves all.
// LANES is 16 for AVX-512, 8 for AVX2, and 4 for the portable form. `sum += a * b` compiles to their FMA.
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif
#define AT(address) (*(unaligned_vec*)(address))

// Sums must have the aligned type: with the other, GCC copies and spills them.
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef vec unaligned_vec __attribute__((aligned(4), may_alias));
typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

// S is 0 when x is a plain matrix. No block of K crosses a multiple of `span`.
struct Problem { long M, N, K, H, W, C, P, Q, S, stride, pad, mc, nc, kc, span, pack, row_parts, column_parts, scratch; };
struct Operand { const float* data; long rows, image; };
struct Range { long begin, end; };

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long ceil_div(long a, long b) { return (a + b - 1) / b; }
INLINE long block_depth(const struct Problem* p, long k) { return least(p->kc, p->span - k % p->span); }

// Copied rows lie a cache line further apart than they need, so that they do not compete for the same sets.
INLINE long copy_stride(const struct Problem* p) { return ceil_div(p->kc, 16) * 16 + 16; }

// One of `parts` nearly equal shares of `size`, in whole tiles.
INLINE struct Range share(long size, long tile, long part, long parts) {
  long tiles = ceil_div(size, tile);
  return (struct Range){tiles * part / parts * tile, least(size, tiles * (part + 1) / parts * tile)};
}

// Copies `depth` values of the window at (top, left), from `offset` into its filter row `r`, with zeros for padding.
static void gather(const float* image, const struct Problem* p, long top, long left, long r, long offset, long depth,
                   float* to) {
  for (; depth; r++, offset = 0) {
    long count = least(depth, p->S * p->C - offset), at = left * p->C + offset;
    long before = top + r < 0 || top + r >= p->H ? count : least(count, at < 0 ? -at : 0);
    long inside = least(count, p->W * p->C - at) - before;
    if (inside < count) memset(to, 0, 4 * count);
    if (inside > 0) memcpy(to + before, image + (top + r) * p->W * p->C + at + before, 4 * inside);
    to += count, depth -= count;
  }
}

// Points `rows` at values [k, k + depth) of `count` rows: in place where they are contiguous and `copy` is off, else in
// `copies`. Rows past `valid` repeat the last, so that edge tiles read nothing out of bounds.
static void find_rows(struct Operand from, const struct Problem* p, long first, long valid, long count, long k,
                      long depth, long copy, float* copies, const float** rows) {
  const long stride = copy_stride(p);
  if (!from.image) {
    for (long i = 0; i < valid; i++) {
      rows[i] = from.data + (first + i) * p->K + k;
      if (copy) rows[i] = memcpy(copies + i * stride, rows[i], 4 * depth);
    }
  } else {
    const unsigned run = p->S * p->C, line = (unsigned)first / (unsigned)p->Q;
    const long r = (unsigned)k / run, offset = (unsigned)k % run;
    long column = first - line * p->Q, row = line % (unsigned)p->P, image = line / (unsigned)p->P;
    for (long i = 0; i < valid; i++) {
      const float* pixels = from.data + image * p->H * p->W * p->C;
      const long top = row * p->stride - p->pad, left = column * p->stride - p->pad, at = left * p->C + offset;
      if (!copy && offset + depth <= run && top + r >= 0 && top + r < p->H && at >= 0 && at + depth <= p->W * p->C) {
        rows[i] = pixels + (top + r) * p->W * p->C + at;
      } else {
        gather(pixels, p, top, left, r, offset, depth, copies + i * stride);
        rows[i] = copies + i * stride;
      }
      if (++column == p->Q && (column = 0, ++row == p->P)) row = 0, image++;
    }
  }
  for (long i = valid; i < count; i++) rows[i] = rows[valid - 1];
}

static void compute(struct Operand x, struct Operand w, float* y, float* scratch, const struct Problem* p, long row_part,
                    long column_part);

// Arguments: x, w, y, scratch, problem. Each thread owns a rectangle of y, so threads never wait for each other.
void kernel(void** arguments) {
  const struct Problem* p = arguments[4];
  const struct Operand x = {arguments[0], p->M, p->S}, w = {arguments[1], p->N, 0};
  const long parts = p->row_parts * p->column_parts;
#pragma omp parallel for num_threads(parts) schedule(static, 1) if (parts > 1)
  for (long part = 0; part < parts; part++)
    compute(x, w, arguments[2], (float*)arguments[3] + part * p->scratch, p, part / p->column_parts,
            part % p->column_parts);
}
