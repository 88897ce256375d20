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
  const vec twice = 2.0f + rest * (1.38629396f + rest * (0.48044484f +
                    rest * (0.111014675f + rest * (0.019343036f + rest * 0.00265294846f))));
  return twice * (vec)((ivec)rounded << 23);
}

INLINE vec exp_(vec x) {
  x = above(splat(-87.5f), below(splat(88.9f), x));
  const vec rounded = x * 1.44269504f + ROUNDING, whole = rounded - ROUNDING;
  return power_of_two(rounded, (x - whole * 0.693359375f + whole * 2.12194440e-4f) * 1.44269504f);
}

INLINE vec log_(vec x) {
  const ivec tiny = x < 1.17549435e-38f, bits = (ivec)choose(tiny, x * 8388608.0f, x) - 0x3F3504F3;
  const vec mantissa = (vec)((bits & 0x7FFFFF) + 0x3F3504F3),
            exponent = __builtin_convertvector((bits >> 23) - (tiny & 23), vec);
  const vec z = (mantissa - 1.0f) / (mantissa + 1.0f), zz = z * z;
  const vec result = exponent * 0.693147181f +
                     z * (2.0f + zz * (2.0f / 3 + zz * (0.4f + zz * (2.0f / 7 + zz * (2.0f / 9)))));
  return choose(x == 0.0f, splat(-INFINITE),
                choose(x < 0.0f, splat(__builtin_nanf("")), choose(x < INFINITE, result, x)));
}

INLINE vec tanh_(vec x) {
  const vec xx = x * x;
  const vec small = x + x * xx * (-1.0f / 3 + xx * (2.0f / 15 + xx * (-17.0f / 315 + xx * (62.0f / 2835))));
  return choose(xx < 0.09f, small, with_sign(1.0f - 2.0f / (exp_(2.0f * abs_(x)) + 1.0f), x));
}

// The share of a normal distribution that lies beyond t, from 0 to 6.
INLINE vec normal_tail(vec t) {
  const vec power = -0.999999547f + t * (-1.15112885f + t * (-0.459014044f + t * (-0.0530703388f +
                    t * (0.00785381693f + t * (-0.000699169053f + t * 2.50347681e-05f)))));
  const vec rounded = power + ROUNDING;
  return power_of_two(rounded, power - (rounded - ROUNDING));
}

INLINE vec gelu_(vec x) {
  const vec t = below(splat(6), abs_(x));
  return above(splat(0), x) - t * normal_tail(t);
}

INLINE vec erf_(vec x) {
  const vec xx = x * x;
  const vec small = x * (1.12837917f + xx * (-0.376126389f + xx * (0.112837917f +
                    xx * (-0.0268661706f + xx * (0.00522397763f - xx * 0.000854832702f)))));
  return choose(xx < 0.25f, small, with_sign(1.0f - 2.0f * normal_tail(below(splat(6), 1.41421356f * abs_(x))), x));
}
