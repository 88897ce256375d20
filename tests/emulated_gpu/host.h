// Enough of CUDA to run simple kernels on the host: a block's threads are coroutines that switch at barriers.
// It checks results only.
#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))

struct Index { unsigned x, y, z; };
struct alignas(16) float4 { float x, y, z, w; };
struct uint4 { unsigned x, y, z, w; };
static Index threadIdx, blockIdx, blockDim, gridDim;
static ucontext_t scheduler, *running;
static std::function<void()> body;
static bool finished;

static void __syncthreads() { swapcontext(running, &scheduler); }
static void __threadfence() {}
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class T> T atomicAdd(T* at, T value) { return std::exchange(*at, *at + value); }
template <class T> T atomicMax(T* at, T value) { return std::exchange(*at, max(*at, value)); }
static unsigned atomicInc(unsigned* at, unsigned last) { return std::exchange(*at, *at >= last ? 0 : *at + 1); }
template <class T> T __ldcg(const T* at) { return *at; }
template <class T> void __stcg(T* at, T value) { *at = value; }
static float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
static unsigned long __cvta_generic_to_shared(const void*) { return 0; }
static long long clock64() { static long long now; return now += 1 << 20; }
template <class To, class From> To bits_as(From from) { To to; std::memcpy(&to, &from, sizeof to); return to; }
static unsigned __float_as_uint(float value) { return bits_as<unsigned>(value); }
static float half_to_float(unsigned short bits) { return bits_as<_Float16>(bits); }
static unsigned float_to_half(float value) { return bits_as<unsigned short>((_Float16)value); }

static void run_block() {
  static std::vector<char> stacks(1024 << 16);
  static std::vector<ucontext_t> threads(1024);
  std::vector<bool> done(blockDim.x);
  for (unsigned t = 0; t < blockDim.x; t++) {
    getcontext(&threads[t]);
    threads[t].uc_stack = {&stacks[(size_t)t << 16], 0, 1 << 16}, threads[t].uc_link = &scheduler;
    makecontext(&threads[t], [] { body(), finished = true; }, 0);
  }
  for (unsigned left = blockDim.x; left;)
    for (unsigned t = 0; t < blockDim.x; t++)
      if (!done[t]) {
        threadIdx = {t, 0, 0}, running = &threads[t], finished = false;
        swapcontext(&scheduler, running);
        if (finished) done[t] = true, left--;
      }
}

template <class... Parameters, size_t... I>
int launch(void (*kernel)(Parameters...), unsigned grid, unsigned block, void** values, long* sizes, long count,
           std::index_sequence<I...>) {
  if (count != sizeof...(I) || ((sizes[I] != sizeof(Parameters)) || ...) || block > 1024) return 1;
  body = [&] { kernel(*(Parameters*)values[I]...); };
  gridDim = {grid, 1, 1}, blockDim = {block, 1, 1};
  for (blockIdx = {0, 0, 0}; blockIdx.x < grid; blockIdx.x++) run_block();
  return 0;
}

template <class... Parameters> auto indices(void (*)(Parameters...)) { return std::index_sequence_for<Parameters...>(); }

#define EXPORT(name)                                                                                  \
  extern "C" int launch_##name(unsigned grid, unsigned block, void** values, long* sizes, long count) { \
    return launch(name, grid, block, values, sizes, count, indices(name));                            \
  }
