// Enough of CUDA to run our kernels on the host. The threads of a cluster are coroutines, which switch whenever one
// must wait. It checks results only: nothing here is timed.
typedef unsigned long size_t;
extern "C" {
void* mmap(void*, size_t, int, int, int, long);
int dprintf(int, const char*, ...);
[[noreturn]] void abort();
float fabsf(float), sqrtf(float), expf(float), logf(float), sinf(float), cosf(float), tanhf(float), erff(float), powf(float, float);
}

// For the helpers of the innermost loops, since -Og inlines nothing by itself.
#define HOT __attribute__((always_inline)) inline

// __global__ is left as it is, because host_library.py finds the kernels by it.
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __shared__ static
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(n) __attribute__((aligned(n)))
#ifndef __CUDA_ARCH__
#define __CUDA_ARCH__ 900
#endif

struct Index { unsigned x, y, z; };
struct alignas(16) float4 { float x, y, z, w; };
struct uint4 { unsigned x, y, z, w; };
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace host {
constexpr unsigned MAX_THREADS = 2048, STACK_BYTES = 1 << 16, SHARED_BYTES = 1 << 18, SHARED_BASE = 1024;

[[noreturn]] inline void fail(const char* cause) { dprintf(2, "emulated GPU: %s\n", cause), abort(); }

struct Barrier { unsigned arrived, generation; };
struct Copy { char* to; const char* from; unsigned bytes, group; };  // of cp.async, which lands only when waited for
struct Warp { Barrier barrier; unsigned words[2][32][6]; };
struct Block { alignas(1024) char shared[SHARED_BYTES]; Barrier named[16]; unsigned alive; };
struct Thread { void* context[5]; unsigned rank, index, turn, groups, copying; bool started, done; Copy* copies; };

static Thread threads[MAX_THREADS], *me;
static Warp warps[MAX_THREADS / 32];
static Block blocks[2];
static Barrier cluster_barrier;
static void* scheduler[5];
static unsigned cluster, shared_bytes;
static unsigned long progress;
static void (*body)();

__attribute__((noinline)) static void jump(void** context) { __builtin_longjmp(context, 1); }
__attribute__((noinline)) static void yield() { if (!__builtin_setjmp(me->context)) jump(scheduler); }

HOT char* shared(unsigned address, unsigned bytes, unsigned rank) {
  if (address < SHARED_BASE || address - SHARED_BASE + bytes > shared_bytes) fail("shared memory is out of bounds");
  if (address % (bytes < 16 ? bytes : 16)) fail("shared memory is misaligned");
  return blocks[rank].shared + address;
}
HOT char* shared(unsigned address, unsigned bytes) { return shared(address, bytes, me->rank); }
inline char* dynamic_shared() { return blocks[me->rank].shared + SHARED_BASE; }

inline void meet(Barrier& barrier, const unsigned& count) {
  const unsigned generation = barrier.generation;
  for (barrier.arrived++, progress++; barrier.generation == generation; yield())
    if (barrier.arrived >= count) return barrier.arrived = 0, barrier.generation++, progress++, void();
}

// Every lane offers some words, and gets those of all. Turns alternate, so that one barrier is enough.
inline const unsigned (*exchange(const unsigned* mine, int count))[6] {
  Warp& warp = warps[(me - threads) / 32];
  const auto words = warp.words[me->turn ^= 1];
  for (int i = 0; i < count; i++) words[me->index % 32][i] = mine[i];
  meet(warp.barrier, 32);
  return words;
}

template <class T> HOT T read(const void* at) { T value; __builtin_memcpy(&value, at, sizeof value); return value; }
template <class To, class From> HOT To bits_as(From from) { return read<To>(&from); }

static void enter() {
  body();
  me->done = true, blocks[me->rank].alive--, progress++;
  jump(scheduler);
}

__attribute__((noinline)) static void resume(char* stack_top) {
  if (__builtin_setjmp(scheduler)) return;
  if (me->started) jump(me->context);
  me->started = true;
#if __x86_64__
  asm volatile("mov %0, %%rsp; call *%1" ::"r"(stack_top), "r"(enter) : "memory");
#else
  asm volatile("mov sp, %0; blr %1" ::"r"(stack_top), "r"(enter) : "memory");
#endif
}

// Threads take their turns in either order, by block, so that a missing barrier shows whichever side it guards.
inline void run_cluster(unsigned first_block, char* stacks) {
  const unsigned count = cluster * blockDim.x;
  for (unsigned rank = 0; rank < cluster; rank++) {
    __builtin_memset(blocks[rank].shared, 0xFF, SHARED_BASE + shared_bytes);  // NaN, until it is written
    blocks[rank].alive = blockDim.x;
  }
  for (unsigned t = 0; t < count; t++)
    threads[t] = {{}, t / blockDim.x, t % blockDim.x, 0, 0, 0, false, false, (Copy*)(stacks + t * (size_t)STACK_BYTES)};
  while (blocks[0].alive + blocks[cluster - 1].alive) {
    const unsigned long before = progress;
    for (unsigned turn = 0; turn < count; turn++) {
      const unsigned t = first_block / cluster % 2 ? count - 1 - turn : turn;
      if ((me = threads + t)->done) continue;
      threadIdx = {me->index, 0, 0}, blockIdx = {first_block + me->rank, 0, 0};
      resume(stacks + (t + 1) * (size_t)STACK_BYTES);
    }
    if (progress == before) fail("deadlock");
  }
}

struct Shape { unsigned grid, block, cluster, shared_bytes; };
template <size_t... I> struct Indices {};
template <class... Parameters> Indices<__integer_pack(sizeof...(Parameters))...> indices(void (*)(Parameters...)) { return {}; }

// Lists the size of each parameter, and returns their number.
template <class... Parameters> int parameters(void (*)(Parameters...), long* bytes) {
  ((*bytes++ = sizeof(Parameters)), ...);
  return sizeof...(Parameters);
}

inline void run_grid(Shape shape) {
  if (shape.grid % shape.cluster) fail("the grid is not made of whole clusters");
  gridDim = {shape.grid, 1, 1}, blockDim = {shape.block, 1, 1}, cluster = shape.cluster, shared_bytes = shape.shared_bytes;
  static char* stacks = (char*)mmap(0, (size_t)MAX_THREADS * STACK_BYTES, 3, 0x4022, -1, 0);
  for (unsigned block = 0; block < shape.grid; block += cluster) run_cluster(block, stacks);
}

template <class... Parameters, size_t... I>
void launch(void (*kernel)(Parameters...), Shape shape, void** values, Indices<I...>) {
  static void (*called)(Parameters...);
  static void** given;
  called = kernel, given = values, body = [] { called(read<Parameters>(given[I])...); };
  run_grid(shape);
}
}  // namespace host

inline void __syncthreads() { host::meet(host::blocks[host::me->rank].named[0], host::blocks[host::me->rank].alive); }
inline void __syncwarp() { host::exchange(0, 0); }
inline void __threadfence() {}
template <class T> T __shfl_sync(unsigned, T value, int lane) {
  const unsigned word = host::bits_as<unsigned>(value);
  return host::bits_as<T>(host::exchange(&word, 1)[lane][0]);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int apart) { return __shfl_sync(mask, value, threadIdx.x % 32 ^ apart); }

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class T> T replaced(T* at, T value) { const T old = *at; *at = value; return old; }
template <class T> T atomicAdd(T* at, T value) { return replaced(at, *at + value); }
template <class T> T atomicMax(T* at, T value) { return replaced(at, max(*at, value)); }
inline unsigned atomicInc(unsigned* at, unsigned last) { return replaced(at, *at >= last ? 0 : *at + 1); }
template <class T> T __ldcg(const T* at) { return *at; }
template <class T> void __stcg(T* at, T value) { *at = value; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline size_t __cvta_generic_to_shared(const void* at) { return (const char*)at - host::blocks[host::me->rank].shared; }
inline long long clock64() { static long long now; return now += 1 << 20; }
inline unsigned __float_as_uint(float value) { return host::bits_as<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return host::bits_as<float>(bits); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
