// The GPU timer's own kernels. No toolkit header is included, which keeps NVRTC fast.
typedef unsigned long long u64;

#define FOR_EACH(i, count) for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)

// Empties L2 by reading, so that it leaves no dirty lines for the timed kernel to write back.
extern "C" __global__ void evict(const uint4* data, u64 count, unsigned* sink) {
  unsigned x = 0;
  FOR_EACH(i, count) x |= data[i].x;
  if (x) *sink = x;
}

// Keeps the stream waiting while the host queues what is to be timed.
extern "C" __global__ void hold(u64 cycles) {
  const long long start = clock64();
  while (clock64() - start < cycles) {}
}

// Fixed arithmetic on every SM, so it slows with the clock and with any other user of the GPU.
extern "C" __global__ void probe(float factor, float* sink) {
  float x = threadIdx.x;
  for (int i = 0; i < 8192; i++) x = x * factor + factor;
  if (x < 0) *sink = x;
}

__device__ inline float from_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

constexpr unsigned INFINITE = 0x7F800000;

// Errors are compared by their bits, which are ordered like the non-negative floats that they stand for.
template <class T> __device__ inline unsigned error_bits(T got, T want) {
  const float difference = got == want ? 0 : got - want;  // an infinity may be the right answer
  return difference == difference ? __float_as_uint(fabsf(difference)) : INFINITE;
}

// Leaves the largest error in *worst. A NaN, or any wrong integer, counts as infinite.
#define COMPARE(name, Got, Want, error)                                                                  \
  extern "C" __global__ void compare_##name(const Got* got, const Want* want, u64 count, unsigned* worst) { \
    unsigned bits = 0;                                                                                   \
    FOR_EACH(i, count) bits = max(bits, (unsigned)(error));                                              \
    if (bits > *(volatile unsigned*)worst) atomicMax(worst, bits);                                       \
  }

COMPARE(f2, unsigned short, float, error_bits(from_half(got[i]), want[i]))
COMPARE(bf2, unsigned short, float, error_bits(__uint_as_float((unsigned)got[i] << 16), want[i]))
COMPARE(f4, float, float, error_bits(got[i], want[i]))
COMPARE(f8, double, double, error_bits(got[i], want[i]))
COMPARE(i1, char, char, got[i] == want[i] ? 0 : INFINITE)
COMPARE(i4, int, int, got[i] == want[i] ? 0 : INFINITE)
COMPARE(i8, u64, u64, got[i] == want[i] ? 0 : INFINITE)
