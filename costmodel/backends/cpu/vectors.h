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

// Accumulators must have the aligned type: with the other, GCC copies and spills them.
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
INLINE vec only(lanes mask, int u, vec a, vec b) {
  return PART(mask, u) == WHOLE ? a : choose(chosen(PART(mask, u)), a, b);
}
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
