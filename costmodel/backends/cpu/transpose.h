// Shuffles, and the transposition of LANES rows.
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
