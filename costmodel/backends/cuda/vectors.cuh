// What generated CUDA is written in. A value is U floats, which one thread loads and stores together.
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define EACH UNROLL for (int u = 0; u < U; u++)
#define LANES 1
#define ALL (~0u)
#define INFINITE __uint_as_float(0x7F800000)
#define CHOOSE(test, a, b) ((test) ? (a) : (b))
#define LOAD(v, address, mask) load<U>(v, address, mask)
#define STORE(v, address, mask) store<U>(v, address, mask)
#define GATHER(v, address, step, mask) EACH v[u] = (mask) >> u & 1 ? to_float((address)[u * (step)]) : 0
#define SCATTER(v, address, step, mask) EACH if ((mask) >> u & 1) from_float((address)[u * (step)], v[u])

typedef float vec;
typedef unsigned lanes;

INLINE float to_float(float value) { return value; }
INLINE float to_float(Brain value) { return __uint_as_float((unsigned)value.bits << 16); }
INLINE float to_float(Half value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

INLINE void from_float(float& to, float value) { to = value; }
INLINE void from_float(Half& to, float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(value)); }
INLINE void from_float(Brain& to, float value) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(value));
#else
  const unsigned bits = __float_as_uint(value);
  to.bits = value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}

// Its alignment lets the compiler move it in accesses of up to 16 bytes.
template <int U, class T> struct alignas(U * sizeof(T) < 16 ? U * sizeof(T) : 16) Packet { T values[U]; };

template <int U, class T> INLINE void load(float* v, const T* address, lanes mask) {
  if (~mask << (32 - U)) {
    GATHER(v, address, 1, mask);
  } else {
    const Packet<U, T> packet = *(const Packet<U, T>*)address;
    EACH v[u] = to_float(packet.values[u]);
  }
}

template <int U, class T> INLINE void store(const float* v, T* address, lanes mask) {
  if (~mask << (32 - U)) {
    SCATTER(v, address, 1, mask);
  } else {
    Packet<U, T> packet;
    EACH from_float(packet.values[u], v[u]);
    *(Packet<U, T>*)address = packet;
  }
}

INLINE offset least(offset a, offset b) { return a < b ? a : b; }
INLINE float splat(float value) { return value; }
template <class T> INLINE float broadcast(const T* address) { return to_float(*address); }
INLINE float only(lanes mask, int u, float a, float b) { return mask >> u & 1 ? a : b; }
INLINE float ramp(offset start, offset step, int u) { return start + u * step; }
INLINE float above(float a, float b) { return a > b ? a : b; }
INLINE float below(float a, float b) { return a < b ? a : b; }

INLINE float abs_(float x) { return fabsf(x); }
INLINE float sqrt_(float x) { return sqrtf(x); }
INLINE float rsqrt_(float x) { return rsqrtf(x); }
INLINE float exp_(float x) { return expf(x); }
INLINE float log_(float x) { return logf(x); }
INLINE float sin_(float x) { return sinf(x); }
INLINE float cos_(float x) { return cosf(x); }
INLINE float pow_(float x, float y) { return powf(x, y); }
INLINE float tanh_(float x) { return tanhf(x); }
INLINE float erf_(float x) { return erff(x); }
INLINE float gelu_(float x) { return 0.5f * x * (1 + erff(0.70710678f * x)); }
