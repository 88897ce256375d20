// bfloat16 in memory: the upper half of a float32. Values are widened as they are loaded, and rounded as they are
// stored. After this header, the memory accesses of vectors.h take the address of either type.
typedef struct bfloat16 { unsigned short bits; } bfloat16;
typedef unsigned uvec __attribute__((vector_size(4 * LANES)));
typedef unsigned short halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

INLINE vec widened(const halves* address) {
#if AVX512
  uvec bits;
  __asm__("vpmovzxwd %1, %0" : "=v"(bits) : "m"(*address));
  return (vec)(bits << 16);
#elif AVX2
  // The load fills both halves of the register, so one shuffle is all that competes with the FMAs. Its order stays in
  // memory, since a micro-kernel has no register to spare.
  static const struct { signed char bytes[32]; } __attribute__((aligned(32))) order = {
      {-1, -1, 0, 1, -1, -1, 2,  3,  -1, -1, 4,  5,  -1, -1, 6,  7,
       -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15}};
  vec v;
  __asm__("vbroadcasti128 %1, %0; vpshufb %2, %0, %0" : "=x"(v) : "m"(*address), "m"(order));
  return v;
#else
  return (vec)(__builtin_convertvector(*address, uvec) << 16);
#endif
}

// To the nearest, and to even on a tie. A NaN is made quiet instead, since a carry could turn it into a number.
INLINE halves rounded(vec v) {
  const uvec bits = (uvec)v, nearest = bits + 0x7FFF + (bits >> 16 & 1), quiet = bits | 0x400000;
  return __builtin_convertvector((uvec)choose(v != v, (vec)quiet, (vec)nearest) >> 16, halves);
}

INLINE float scalar(const float* address) { return *address; }
INLINE float scalar_bfloat16(const bfloat16* address) {
  return (union { unsigned bits; float value; }){(unsigned)address->bits << 16}.value;
}
INLINE vec broadcast_bfloat16(const bfloat16* address) { return splat(scalar_bfloat16(address)); }

// Neither AVX2 nor AVX-512F has masked loads of 16 bits, so a ragged vector goes lane by lane.
OUTLINE vec gather_some_bfloat16(const bfloat16* address, long step, unsigned mask) {
  vec v = {0};
  for (; mask; mask &= mask - 1) v[__builtin_ctz(mask)] = scalar_bfloat16(address + __builtin_ctz(mask) * step);
  return v;
}
OUTLINE void scatter_some_bfloat16(bfloat16* address, long step, unsigned mask, vec v) {
  const halves bits = rounded(v);
  for (; mask; mask &= mask - 1) address[__builtin_ctz(mask) * step].bits = bits[__builtin_ctz(mask)];
}
INLINE vec gather_bfloat16(const bfloat16* address, long step, unsigned mask) {
  if (mask != WHOLE) return gather_some_bfloat16(address, step, mask);
  uvec bits = {0};
  UNROLL for (int i = 0; i < LANES; i++) bits[i] = address[i * step].bits;
  return (vec)(bits << 16);
}
INLINE void scatter_bfloat16(bfloat16* address, long step, unsigned mask, vec v) {
  if (mask != WHOLE) return scatter_some_bfloat16(address, step, mask, v);
  const halves bits = rounded(v);
  UNROLL for (int i = 0; i < LANES; i++) address[i * step].bits = bits[i];
}

INLINE vec load_bfloat16(const bfloat16* address, unsigned mask) {
  return mask == WHOLE ? widened((const halves*)address) : gather_some_bfloat16(address, 1, mask);
}
INLINE void store_bfloat16(bfloat16* address, unsigned mask, vec v) {
  if (mask == WHOLE) *(halves*)address = rounded(v);
  else scatter_some_bfloat16(address, 1, mask, v);
}

#define BY_TYPE(function, address) _Generic(*(address), bfloat16: function##_bfloat16, float: function)
#define scalar(address) BY_TYPE(scalar, address)(address)
#define broadcast(address) BY_TYPE(broadcast, address)(address)
#define load(address, mask) BY_TYPE(load, address)(address, mask)
#define store(address, mask, v) BY_TYPE(store, address)(address, mask, v)
#define gather(address, step, mask) BY_TYPE(gather, address)(address, step, mask)
#define scatter(address, step, mask, v) BY_TYPE(scatter, address)(address, step, mask, v)
