#define LANES 4
#define MR 2
#define NR 4
typedef long offset;
typedef unsigned count;
typedef struct { float* t0; float* t1; float* t2; const long* s; } Frame;
#define FRAME(at) {at[0], at[1], at[2], at[3]}
// What generated C is written in: vectors of LANES floats, masks of lanes, and the functions that need their own code.
// LANES is 16 for AVX-512, 8 for AVX2, and 4 for the portable form. `sum += a * b` compiles to their FMA.
// No system header is included, which keeps the compiler fast.
#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline, unused))
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif
#define AVX512 (LANES == 16 && __AVX512F__)
#define AVX2 (LANES == 8 && __AVX2__)

// Sums must have the aligned type: with the other, GCC copies and spills them.
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int ivec __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef float quad __attribute__((vector_size(16), aligned(4)));
typedef unsigned long long lanes;

#define AT(address) (*(unaligned_vec*)(address))
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)
#define INFINITE __builtin_inff()
#define ALL (~(lanes)0)
#define WHOLE ((1u << LANES) - 1)
#define CHOOSE(test, a, b) choose(test, a, b)

// A value is U vectors.
#define EACH UNROLL for (int u = 0; u < U; u++)
#define PART(mask, u) ((unsigned)((mask) >> (u) * LANES) & WHOLE)
#define LOAD(v, address, mask) EACH v[u] = load((address) + u * LANES, PART(mask, u))
#define STORE(v, address, mask) EACH store((address) + u * LANES, PART(mask, u), v[u])
#define GATHER(v, address, step, mask) EACH v[u] = gather((address) + u * LANES * (step), step, PART(mask, u))
#define SCATTER(v, address, step, mask) EACH scatter((address) + u * LANES * (step), step, PART(mask, u), v[u])
#define EACH_ROW(i) for (offset i = top; i < bottom; i++)
#define EACH_WHOLE(i, end) for (offset i = begin, last = (end) - U * LANES; i <= last; i += U * LANES)
#define THE_REST(i, end) for (offset i = (end) - (count)((end) - begin) % (U * LANES), once = i < (end); once; once = 0)

struct Range { long begin, end; };

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long ceil_div(long a, long b) { return (a + b - 1) / b; }

// One of `parts` nearly equal shares of `size`, in whole tiles.
INLINE struct Range share(long size, long tile, long part, long parts) {
  long tiles = ceil_div(size, tile);
  return (struct Range){tiles * part / parts * tile, least(size, tiles * (part + 1) / parts * tile)};
}

static const union { int each[16]; ivec all; } LANE = {{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}};

INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec broadcast(const float* address) { return splat(*address); }
INLINE ivec chosen(unsigned mask) { return ((int)mask & 1 << LANE.all) != 0; }
INLINE vec choose(ivec test, vec a, vec b) { return (vec)((test & (ivec)a) | (~test & (ivec)b)); }
INLINE vec only(lanes mask, int u, vec a, vec b) { return PART(mask, u) == WHOLE ? a : choose(chosen(PART(mask, u)), a, b); }
INLINE vec ramp(long start, long step, int u) {
  return (float)(start + u * LANES * step) + __builtin_convertvector(LANE.all, vec) * (float)step;
}

OUTLINE vec gather_some(const float* address, long step, unsigned mask) {
  vec v = {0};
  for (int i = 0; i < LANES; i++)
    if (mask >> i & 1) v[i] = address[i * step];
  return v;
}
OUTLINE void scatter_some(float* address, long step, unsigned mask, vec v) {
  for (int i = 0; i < LANES; i++)
    if (mask >> i & 1) address[i * step] = v[i];
}
INLINE vec gather(const float* address, long step, unsigned mask) {
  if (mask != WHOLE) return gather_some(address, step, mask);
  vec v = {0};
  UNROLL for (int i = 0; i < LANES; i++) v[i] = address[i * step];
  return v;
}
INLINE void scatter(float* address, long step, unsigned mask, vec v) {
  if (mask != WHOLE) return scatter_some(address, step, mask, v);
  UNROLL for (int i = 0; i < LANES; i++) address[i * step] = v[i];
}

INLINE vec load(const float* address, unsigned mask) {
  if (mask == WHOLE) return AT(address);
#if AVX512
  return __builtin_ia32_loadups512_mask(address, (vec){0}, mask);
#elif AVX2
  return __builtin_ia32_maskloadps256((const vec*)address, chosen(mask));
#else
  return gather_some(address, 1, mask);
#endif
}
INLINE void store(float* address, unsigned mask, vec v) {
  if (mask == WHOLE) AT(address) = v;
#if AVX512
  else __builtin_ia32_storeups512_mask(address, v, mask);
#elif AVX2
  else if (mask) __builtin_ia32_maskstoreps256((vec*)address, chosen(mask), v);
#else
  else scatter_some(address, 1, mask, v);
#endif
}

// `b` where either is a NaN.
#if AVX512  // GCC and Clang name these built-ins differently, but agree on assembly
INLINE vec above(vec a, vec b) { __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b)); return a; }
INLINE vec below(vec a, vec b) { __asm__("vminps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b)); return a; }
#elif AVX2
INLINE vec above(vec a, vec b) { return __builtin_ia32_maxps256(a, b); }
INLINE vec below(vec a, vec b) { return __builtin_ia32_minps256(a, b); }
#else
INLINE vec above(vec a, vec b) { return choose(a > b, a, b); }
INLINE vec below(vec a, vec b) { return choose(a < b, a, b); }
#endif

// Leaves the combination of all of a value's lanes in every lane of its first vector.
#define TOTAL(v, combine)                                                             \
  do {                                                                                \
    UNROLL for (int u = 1; u < U; u++) v[0] = combine(v[0], v[u]);                    \
    UNROLL for (int apart = 1; apart < LANES; apart *= 2) v[0] = combine(v[0], exchanged(v[0], apart)); \
  } while (0)
INLINE vec exchanged(vec v, int apart) {
  vec other = v;
  UNROLL for (int i = 0; i < LANES; i++) other[i] = v[i ^ apart];
  return other;
}

// Values that one sweep of a row leaves for the next.
typedef struct { float* values; long stride; } Kept;
#define KEPT(which, i) AT(kept.values + (which) * kept.stride + (i) + u * LANES)
// Functions of vectors, each within a few units in the last place of float32; gelu and erf within 3e-7.
// The polynomials are minimax fits.
#define LANE_BY_LANE(call) ({ vec result = x; for (int i = 0; i < LANES; i++) result[i] = call; result; })

INLINE vec abs_(vec x) { return (vec)((ivec)x & 0x7FFFFFFF); }
INLINE vec with_sign(vec magnitude, vec x) { return (vec)((ivec)magnitude | ((ivec)x & ~0x7FFFFFFF)); }
OUTLINE vec sin_(vec x) { return LANE_BY_LANE(__builtin_sinf(x[i])); }
OUTLINE vec cos_(vec x) { return LANE_BY_LANE(__builtin_cosf(x[i])); }
OUTLINE vec pow_(vec x, vec y) { return LANE_BY_LANE(__builtin_powf(x[i], y[i])); }
#if AVX512
INLINE vec sqrt_(vec x) { __asm__("vsqrtps %0, %0" : "+v"(x)); return x; }
#elif AVX2
INLINE vec sqrt_(vec x) { return __builtin_ia32_sqrtps256(x); }
#else
INLINE vec sqrt_(vec x) { return LANE_BY_LANE(__builtin_sqrtf(x[i])); }
#endif
INLINE vec rsqrt_(vec x) { return 1.0f / sqrt_(x); }

// Adding this rounds to a whole number, and leaves it in the low bits with the bias of an exponent, less 1.
#define ROUNDING (12582912.0f + 126)

// 2 to the power of a rounded whole number plus `rest`, which is within a half. At -126 it is 0.
INLINE vec power_of_two(vec rounded, vec rest) {
  const vec twice = 2.0f + rest * (1.38629396f + rest * (0.48044484f + rest * (0.111014675f + rest * (0.019343036f + rest * 0.00265294846f))));
  return twice * (vec)((ivec)rounded << 23);
}

INLINE vec exp_(vec x) {
  x = above(splat(-87.5f), below(splat(88.9f), x));
  const vec rounded = x * 1.44269504f + ROUNDING, whole = rounded - ROUNDING;
  return power_of_two(rounded, (x - whole * 0.693359375f + whole * 2.12194440e-4f) * 1.44269504f);
}

INLINE vec log_(vec x) {
  const ivec tiny = x < 1.17549435e-38f, bits = (ivec)choose(tiny, x * 8388608.0f, x) - 0x3F3504F3;
  const vec mantissa = (vec)((bits & 0x7FFFFF) + 0x3F3504F3), exponent = __builtin_convertvector((bits >> 23) - (tiny & 23), vec);
  const vec z = (mantissa - 1.0f) / (mantissa + 1.0f), zz = z * z;
  const vec result = exponent * 0.693147181f + z * (2.0f + zz * (2.0f / 3 + zz * (0.4f + zz * (2.0f / 7 + zz * (2.0f / 9)))));
  return choose(x == 0.0f, splat(-INFINITE), choose(x < 0.0f, splat(__builtin_nanf("")), choose(x < INFINITE, result, x)));
}

INLINE vec tanh_(vec x) {
  const vec xx = x * x;
  const vec small = x + x * xx * (-1.0f / 3 + xx * (2.0f / 15 + xx * (-17.0f / 315 + xx * (62.0f / 2835))));
  return choose(xx < 0.09f, small, with_sign(1.0f - 2.0f / (exp_(2.0f * abs_(x)) + 1.0f), x));
}

// The share of a normal distribution that lies beyond t, from 0 to 6.
INLINE vec normal_tail(vec t) {
  const vec power = -0.999999547f + t * (-1.15112885f + t * (-0.459014044f + t * (-0.0530703388f + t * (0.00785381693f + t * (-0.000699169053f + t * 2.50347681e-05f)))));
  const vec rounded = power + ROUNDING;
  return power_of_two(rounded, power - (rounded - ROUNDING));
}

INLINE vec gelu_(vec x) {
  const vec t = below(splat(6), abs_(x));
  return above(splat(0), x) - t * normal_tail(t);
}

INLINE vec erf_(vec x) {
  const vec xx = x * x;
  const vec small = x * (1.12837917f + xx * (-0.376126389f + xx * (0.112837917f + xx * (-0.0268661706f + xx * (0.00522397763f - xx * 0.000854832702f)))));
  return choose(xx < 0.25f, small, with_sign(1.0f - 2.0f * normal_tail(below(splat(6), 1.41421356f * abs_(x))), x));
}
// The language's functions that C and CUDA define alike, from those of their own headers.
INLINE vec add_(vec a, vec b) { return a + b; }
INLINE vec square_(vec x) { return x * x; }
INLINE vec lt_(vec a, vec b) { return CHOOSE(a < b, splat(1), splat(0)); }
INLINE vec le_(vec a, vec b) { return CHOOSE(a <= b, splat(1), splat(0)); }
INLINE vec eq_(vec a, vec b) { return CHOOSE(a == b, splat(1), splat(0)); }
INLINE vec ne_(vec a, vec b) { return CHOOSE(a != b, splat(1), splat(0)); }
INLINE vec where_(vec test, vec a, vec b) { return CHOOSE(test != splat(0), a, b); }

// A NaN wins, as in NumPy and PyTorch.
INLINE vec maximum_(vec a, vec b) { return CHOOSE(a != a, a, above(a, b)); }
INLINE vec minimum_(vec a, vec b) { return CHOOSE(a != a, a, below(a, b)); }
INLINE vec relu_(vec x) { return above(splat(0), x); }

INLINE vec sigmoid_(vec x) { return 1.0f / (1.0f + exp_(-x)); }
INLINE vec silu_(vec x) { return x / (1.0f + exp_(-x)); }
INLINE vec gelu_tanh_(vec x) { return x / (1.0f + exp_(x * (-1.5957691216f - 0.0713548163f * x * x))); }

INLINE int inside(offset position, offset size) { return position >= 0 && position < size; }
INLINE lanes first(offset many, int vectors) { return ~(lanes)0 >> (8 * sizeof(lanes) - least(many, vectors * LANES)); }

// The lanes whose position lies inside. If both ends do, all do.
INLINE lanes within(offset position, offset step, offset size, int vectors) {
  if (inside(position, size) && inside(position + (vectors * LANES - 1) * step, size)) return ~(lanes)0;
  if (step == 1) {
    if (position >= size || position <= -vectors * LANES) return 0;
    return first(size - position, vectors) & ~(lanes)0 << (position < 0 ? -position : 0);
  }
  lanes found = 0;
  for (int lane = 0; lane < vectors * LANES; lane++) found |= (lanes)inside(position + lane * step, size) << lane;
  return found;
}
INLINE offset a_run(const Frame* f, count start, offset length) { return length; }
INLINE void a_values(const Frame* f, count batch, count across, count start, offset step, lanes mask, vec* out) {
  enum { U = 1 };
  offset i0 = batch;
  offset i1 = across;
  offset i2 = start;
  i2 += step;
  vec v0[U];
  LOAD(v0, f->t0 + (i1 * f->s[0] + i2), mask);
  EACH out[u] = v0[u];
}
INLINE const void* a_address(const Frame* f, count batch, count across, count start, offset step) {
  enum { U = 1 };
  offset i0 = batch;
  offset i1 = across;
  offset i2 = start;
  i2 += step;
  return f->t0 + (i1 * f->s[1] + i2);
}
INLINE int a_inside(const Frame* f, count batch, count across, count start, offset step, offset length) {
  enum { U = 1 };
  offset i0 = batch;
  offset i1 = across;
  offset i2 = start;
  i2 += step;
  return 1;
}
INLINE offset b_run(const Frame* f, count start, offset length) { return length; }
INLINE void b_values(const Frame* f, count batch, count across, count start, offset step, lanes mask, vec* out) {
  enum { U = 1 };
  offset i0 = batch;
  offset i1 = across;
  offset i2 = start;
  i2 += step;
  vec v0[U];
  LOAD(v0, f->t1 + (i1 * f->s[3] + i2), mask);
  EACH out[u] = v0[u];
}
INLINE const void* b_address(const Frame* f, count batch, count across, count start, offset step) {
  enum { U = 1 };
  offset i0 = batch;
  offset i1 = across;
  offset i2 = start;
  i2 += step;
  return f->t1 + (i1 * f->s[4] + i2);
}
INLINE int b_inside(const Frame* f, count batch, count across, count start, offset step, offset length) {
  enum { U = 1 };
  offset i0 = batch;
  offset i1 = across;
  offset i2 = start;
  i2 += step;
  return 1;
}
INLINE offset finish_run(const Frame* f, count start, offset length) { return length; }
INLINE void finished(const Frame* f, count batch, count across, count start, offset step, lanes mask, vec* sums) {
  enum { U = 1 };
  offset i0 = batch;
  offset i1 = across;
  offset i2 = start;
  i2 += step;
  EACH sums[u] = sums[u];
}
INLINE void finish(const Frame* f, count batch, count across, count start, offset step, lanes mask, vec* sums) {
  const count given[] = {batch, across, start};
  enum { U = 1 };
  offset i0 = batch;
  offset i1 = across;
  offset i2 = start;
  i2 += step;
  finished(f, given[0], given[1], given[2], step, mask, sums);
  vec v0[U]; EACH v0[u] = sums[u];
  STORE(v0, f->t2 + (i1 * f->s[6] + i2), mask);
}
INLINE void prefetch_finish(const Frame* f, count batch, count across, count start, offset step) {
  enum { U = 1 };
  offset i0 = batch;
  offset i1 = across;
  offset i2 = start;
  i2 += step;
  PREFETCH(f->t2 + (i1 * f->s[7] + i2));
}
// Shared by the product families: sums[M,N] = a[M,K] * b[N,K]^T for each of some batches, in float32. The operands and
// the epilogue are generated functions, so an image's windows are never stored whole. Sizes, blocks and threads are
// run-time values, so one binary serves every task of a form.

// No block of K crosses a multiple of `span`.
struct Problem { long M, N, K, batches, mc, nc, kc, span, pack, batch_parts, row_parts, column_parts, scratch; };

INLINE long block_depth(const struct Problem* p, long k) { return least(p->kc, p->span - k % p->span); }

// Copied rows lie a cache line further apart than they need, so that they do not compete for the same sets.
INLINE long copy_stride(long length) { return ceil_div(length, 16) * 16 + 16; }

// It may write up to a vector too many.
INLINE void copy_values(float* to, const float* from, long length) {
  long at = 0;
  for (; at + LANES <= length; at += LANES) AT(to + at) = AT(from + at);
  if (at < length) AT(to + at) = load(from + at, first(length - at, 1));
}

// NAME_span gives `length` values of an operand: in place where they are contiguous and `copy` is off, else in `to`.
// NAME_rows does so for `wanted` rows. Those past `valid` repeat the last, so that edge tiles read nothing out of bounds.
#define DEFINE_OPERAND(name)                                                                                          \
  INLINE const float* name##_span(const Frame* f, long batch, long across, long start, long length, long copy,        \
                                  float* to) {                                                                        \
    for (long done = 0, run; done < length; done += run) {                                                            \
      run = name##_run(f, start + done, length - done);                                                               \
      if (name##_inside(f, batch, across, start + done, 0, run)) {                                                    \
        const float* from = name##_address(f, batch, across, start + done, 0);                                        \
        if (run == length && !copy) return from;                                                                      \
        copy_values(to + done, from, run);                                                                            \
      } else {                                                                                                        \
        for (long step = 0; step < run; step += LANES) {                                                              \
          vec values;                                                                                                 \
          name##_values(f, batch, across, start + done, step, first(run - step, 1), &values);                         \
          AT(to + done + step) = values;                                                                              \
        }                                                                                                             \
      }                                                                                                               \
    }                                                                                                                 \
    return to;                                                                                                        \
  }                                                                                                                   \
  OUTLINE void name##_rows(const Frame* f, long batch, long top, long valid, long wanted, long start, long length,    \
                           long copy, float* copies, const float** rows) {                                            \
    for (long i = 0; i < valid; i++)                                                                                  \
      rows[i] = name##_span(f, batch, top + i, start, length, copy, copies + i * copy_stride(length));                \
    for (long i = valid; i < wanted; i++) rows[i] = rows[valid - 1];                                                  \
  }
DEFINE_OPERAND(a)
DEFINE_OPERAND(b)

// The epilogue, for a rectangle of the output whose sums lie `stride` apart and may be read a vector too far.
OUTLINE void finish_block(const Frame* f, long batch, long top, long height, long left, long width, const float* sums,
                          long stride) {
  for (long i = top; i < top + height; i++, sums += stride)
    for (long done = 0, run; done < width; done += run) {
      long step = 0;
      for (run = finish_run(f, left + done, width - done); step + LANES <= run; step += LANES) {
        vec values = AT(sums + done + step);
        finish(f, batch, i, left + done, step, ALL, &values);
      }
      if (step < run) {
        vec values = AT(sums + done + step);
        finish(f, batch, i, left + done, step, first(run - step, 1), &values);
      }
    }
}

// A thread's share of one batch, and of packing that batch's b in advance.
struct Job { const Frame* f; const struct Problem* p; float *scratch, *packed; long batch, row_part, column_part; };
static void compute(struct Job job);
static void prepare(struct Job job, long part, long parts);

// Arguments: the problem, whether to prepare, scratch, the packed b, and the frame.
// Each thread owns a rectangle of the output, so threads never wait for each other.
void kernel(void** arguments) {
#ifdef FIXED
  static const struct Problem fixed = {FIXED}, *const p = &fixed;
#else
  const struct Problem* p = arguments[0];
#endif
  const Frame frame = FRAME((arguments + 4));
  const long in_batch = p->row_parts * p->column_parts, parts = p->batch_parts * in_batch;
#pragma omp parallel for num_threads(parts) schedule(static, 1) if (parts > 1)
  for (long part = 0; part < parts; part++) {
    const struct Range batches = share(p->batches, 1, part / in_batch, p->batch_parts);
    for (long batch = batches.begin; batch < batches.end; batch++) {
      const struct Job job = {&frame, p, (float*)arguments[2] + part * p->scratch, arguments[3], batch,
                              part % in_batch / p->column_parts, part % p->column_parts};
      if (*(const char*)arguments[1]) prepare(job, part % in_batch, in_batch);
      else compute(job);
    }
  }
}
// Dot products: vectors run along K, so neither operand is transposed and b is read once for each block of rows.
// That suits a thin a. Knobs: LANES MR NR.

INLINE float total(vec v) {
  union { vec whole; quad parts[LANES / 4]; } split = {v};
  quad sum = split.parts[0];
  UNROLL for (int i = 1; i < LANES / 4; i++) sum += split.parts[i];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE void multiply(const int rows, const float* const* a, const float* const* b, long depth, float* c, long stride,
                     long columns, long accumulate) {
  vec sums[MR][NR];
  float totals[MR][NR];
  UNROLL for (int i = 0; i < rows; i++)
    UNROLL for (int j = 0; j < NR; j++) sums[i][j] = (vec){0};
  long k = 0;
  for (; k + LANES <= depth; k += LANES) {
    vec row[MR];
    UNROLL for (int i = 0; i < rows; i++) row[i] = AT(a[i] + k);
    UNROLL for (int j = 0; j < NR; j++) {
      vec column = AT(b[j] + k);
      UNROLL for (int i = 0; i < rows; i++) sums[i][j] += row[i] * column;
    }
  }
  UNROLL for (int i = 0; i < rows; i++)
    UNROLL for (int j = 0; j < NR; j++) totals[i][j] = total(sums[i][j]);
  for (int i = 0; i < rows; i++)
    for (long j = 0; j < columns; j++) {
      float sum = totals[i][j];
      for (long tail = k; tail < depth; tail++) sum += a[i][tail] * b[j][tail];
      c[i * stride + j] = accumulate ? c[i * stride + j] + sum : sum;
    }
}

// Kept out of `compute`, whose many live values would push the row pointers out of the registers.
OUTLINE void micro_kernel(long rows, const float* const* a, const float* const* b, long depth, float* c, long stride,
                          long columns, long accumulate) {
  if (rows == MR) multiply(MR, a, b, depth, c, stride, columns, accumulate);
  else multiply(1, a, b, depth, c, stride, columns, accumulate);
}

static void prepare(struct Job job, long part, long parts) {}

// A block of a (mc by kc) stays in cache while strips of NR rows of b stream past it.
static void compute(struct Job job) {
  const Frame* f = job.f;
  const struct Problem* p = job.p;
  const struct Range rows = share(p->M, MR, job.row_part, p->row_parts), columns = share(p->N, NR, job.column_part, p->column_parts);
  const long stride = copy_stride(p->nc), batch = job.batch;
  float *a_copies = job.scratch, *b_copies = a_copies + p->mc * copy_stride(p->kc), *block = b_copies + NR * copy_stride(p->kc);
  const float *a[p->mc], *b[NR];
  for (long i0 = rows.begin; i0 < rows.end; i0 += p->mc) {
    const long height = least(p->mc, rows.end - i0);
    for (long k = 0, depth; k < p->K; k += depth) {
      depth = block_depth(p, k);
      a_rows(f, batch, i0, height, height, k, depth, p->pack, a_copies, a);
      for (long j = columns.begin; j < columns.end; j += NR) {
        const long width = least(NR, columns.end - j);
        b_rows(f, batch, j, width, NR, k, depth, 0, b_copies, b);
        float* c = block + (j - columns.begin);
        // With several tiles to a strip, the hardware prefetcher falls idle, so the next strip is fetched here.
        const long ahead = height < 2 * MR ? 0 : least(NR, columns.end - j - width);
        const long slice = ahead ? ceil_div(depth, height / MR) : 0;
        long i = 0;
        for (long fetched = 0, due = slice; i + MR <= height; i += MR, due += slice) {
          for (; fetched < least(due, depth); fetched += 16)
            for (long r = 0; r < ahead; r++) PREFETCH(b_address(f, batch, j + NR + r, k, fetched));
          micro_kernel(MR, a + i, b, depth, c + i * stride, stride, width, k);
        }
        for (; i < height; i++) micro_kernel(1, a + i, b, depth, c + i * stride, stride, width, k);
      }
    }
    finish_block(f, batch, i0, height, columns.begin, columns.end - columns.begin, block, stride);
  }
}
