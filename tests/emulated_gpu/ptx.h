// The PTX instructions that our kernels use, as the PTX manual describes them. inline_ptx.py turns each into a call.
namespace ptx {
using namespace host;
typedef unsigned short u16;
typedef unsigned long long u64;

struct f16 {
  static HOT float widen(u16 bits) {
    const float magnitude = (bits & 0x7C00) == 0x7C00 ? bits_as<float>(0x7F800000u | (bits & 0x3FF) << 13)
                                                      : bits_as<float>((bits & 0x7FFFu) << 13) * 0x1p112f;
    return bits & 0x8000 ? -magnitude : magnitude;
  }
  static u16 narrow(float value) { return bits_as<u16>((_Float16)value); }
};
struct bf16 {
  static HOT float widen(u16 bits) { return bits_as<float>((unsigned)bits << 16); }
  static u16 narrow(float value) {
    const unsigned bits = bits_as<unsigned>(value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
};
template <class T> unsigned pack(float high, float low) { return T::narrow(high) << 16 | T::narrow(low); }

inline void named_barrier(int id, unsigned count) { meet(blocks[me->rank].named[id], count); }
inline void cluster_wait() { meet(cluster_barrier, cluster * blockDim.x); }

// cp.async: the target is poisoned at once, and gets its bytes as late as a wait allows.
inline void cp_async(unsigned to, const void* from, unsigned size, unsigned bytes) {
  if (bytes && (size_t)from % 16) fail("cp.async is misaligned");
  if (me->copying == 512) fail("too many copies are in flight");
  me->copies[me->copying++] = {(char*)__builtin_memset(shared(to, size), 0xFF, size), (const char*)from, bytes, me->groups};
}
inline void cp_async_commit() { me->groups++; }
inline void cp_async_wait(unsigned allowed) {
  unsigned left = 0;
  for (unsigned i = 0; i < me->copying; i++)
    if (const Copy copy = me->copies[i]; copy.group + allowed >= me->groups) me->copies[left++] = copy;
    else __builtin_memcpy(__builtin_memset(copy.to, 0, 16), copy.from, copy.bytes);
  me->copying = left;
}

// Lane 8 m + r gives the address of row r of matrix m. Each lane holds two neighbours of row lane / 4 of each matrix.
inline void ldmatrix(bool transposed, unsigned* const (&to)[4], unsigned address) {
  const auto rows = exchange(&address, 1);
  const unsigned lane = threadIdx.x % 32;
  for (int m = 0; m < 4; m++) {
    auto at = [&](unsigned row, unsigned column) { return read<u16>(shared(rows[8 * m + row][0], 16) + 2 * column); };
    *to[m] = transposed ? at(lane % 4 * 2, lane / 4) | at(lane % 4 * 2 + 1, lane / 4) << 16
                        : at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
  }
  __syncwarp();
}
inline void stmatrix(unsigned address, const unsigned (&from)[4]) {
  const auto rows = exchange(&address, 1);
  for (unsigned m = 0, lane = threadIdx.x % 32; m < 4; m++) ((unsigned*)shared(rows[8 * m + lane / 4][0], 16))[lane % 4] = from[m];
}

template <class T> void mma(float* const (&d)[4], const unsigned (&operands)[6]) {
  const auto words = exchange(operands, 6);
  for (unsigned i = 0, lane = threadIdx.x % 32; i < 4; i++)
    for (unsigned k = 0, column = lane % 4 * 2 + i % 2; k < 16; k++) {
      const unsigned a = words[lane / 4 * 4 + k % 8 / 2][i / 2 + k / 8 * 2], b = words[column * 4 + k % 8 / 2][4 + k / 8];
      *d[i] += T::widen(a >> k % 2 * 16) * T::widen(b >> k % 2 * 16);
    }
}

// A phase ends when every arrival has come, and every byte that was announced.
struct Mbarrier { unsigned char expected, pending; u16 phase; int bytes; };
inline Mbarrier& mbarrier(unsigned address, unsigned rank) { return *(Mbarrier*)shared(address, 8, rank); }
inline void mbarrier_init(unsigned address, unsigned char count) { mbarrier(address, me->rank) = {count, count, 0, 0}; }
inline void mbarrier_update(unsigned address, unsigned rank, int arrivals, int bytes) {
  Mbarrier& barrier = mbarrier(address, rank);
  if (blocks[rank].alive == 0) fail("a block has ended before its neighbour's arrival");
  barrier.bytes += bytes, barrier.pending -= arrivals, progress++;
  if (!barrier.pending && !barrier.bytes) barrier.phase ^= 1, barrier.pending = barrier.expected;
}
inline void mbarrier_wait(unsigned address, int parity) { while (mbarrier(address, me->rank).phase == parity) yield(); progress++; }

// 16-byte chunks change places by the row that they are in, for rows of 32, 64 or 128 bytes.
HOT unsigned swizzled(unsigned address, unsigned row_bytes) { return address ^ (address >> 7 & row_bytes / 16 - 1) << 4; }

// What the stand-in for the driver encodes, innermost axis first.
struct Map { u16* base; long sizes[4], width, rows, lower, upper, stride; };

inline void deliver(unsigned to, const Map& map, unsigned rank, long row, const u16* line, long first) {
  if (to % 128) fail("a TMA box is misaligned");
  for (long i = 0; i < map.width; i++)
    *(u16*)shared(swizzled(to + 2 * (row * map.width + i), 2 * map.width), 2, rank) = line && first + i >= 0 && first + i < map.sizes[0] ? line[first + i] : 0;
}
inline void tma_load(unsigned to, const void* descriptor, int inner, int outer, unsigned barrier, unsigned ranks) {
  const Map map = read<Map>(descriptor);
  for (unsigned rank = 0; rank < cluster; rank++)
    if (ranks >> rank & 1) {
      for (long row = 0; row < map.rows; row++)
        deliver(to, map, rank, row, outer + row < map.sizes[1] ? map.base + (outer + row) * map.sizes[0] : 0, inner);
      mbarrier_update(barrier, rank, 0, -2 * map.rows * map.width);
    }
}
// A window's corner walks the bounding box, and the offsets pick one tap.
inline void tma_im2col(unsigned to, const void* descriptor, long c, long w, long h, long n, unsigned barrier, int s, int r) {
  const Map map = read<Map>(descriptor);
  for (long row = 0; row < map.rows; row++) {
    const long x = w + s, y = h + r;
    const bool inside = x >= 0 && x < map.sizes[1] && y >= 0 && y < map.sizes[2] && n < map.sizes[3];
    deliver(to, map, me->rank, row, inside ? map.base + ((n * map.sizes[2] + y) * map.sizes[1] + x) * map.sizes[0] : 0, c);
    if ((w += map.stride) >= map.sizes[1] + map.upper && (w = map.lower, (h += map.stride) >= map.sizes[2] + map.upper)) h = map.lower, n++;
  }
  mbarrier_update(barrier, me->rank, 0, -2 * map.rows * map.width);
}
inline void tma_store(const void* descriptor, int inner, int outer, unsigned from) {
  const Map map = read<Map>(descriptor);
  for (long row = 0; row < map.rows && outer + row < map.sizes[1]; row++)
    for (long i = 0; i < map.width && inner + i < map.sizes[0]; i++)
      map.base[(outer + row) * map.sizes[0] + inner + i] = read<u16>(shared(swizzled(from + 2 * (row * map.width + i), 2 * map.width), 2));
}

// One value of an operand in shared memory, with the 128-byte swizzle. A transposed one runs along its rows.
template <class T> HOT float operand(u64 descriptor, bool transposed, unsigned row, unsigned k) {
  if (descriptor >> 62 != 1) fail("only the 128-byte swizzle is emulated");
  const unsigned start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4, stride = (descriptor >> 32 & 0x3FFF) << 4;
  const unsigned offset = transposed ? row / 64 * leading + k / 8 * stride + k % 8 * 128 + row % 64 * 2 : row / 8 * stride + row % 8 * 128 + k * 2;
  return T::widen(read<u16>(shared(swizzled(start + offset, 128), 2)));
}
template <class T, int COUNT> void wgmma(float* const (&d)[COUNT], u64 a, u64 b, bool accumulate, bool a_transposed, bool b_transposed) {
  const unsigned lane = threadIdx.x % 32, top = threadIdx.x / 32 % 4 * 16 + lane / 4;
  float rows[2][16];
  for (int i = 0; i < 32; i++) rows[i / 16][i % 16] = operand<T>(a, a_transposed, top + i / 16 * 8, i % 16);
  for (int i = 0; i < COUNT; i += 1 + i % 2 * 2) {
    if (!accumulate) *d[i] = *d[i + 2] = 0;
    for (int k = 0; k < 16; k++) {
      const float value = operand<T>(b, b_transposed, i / 4 * 8 + lane % 4 * 2 + i % 2, k);
      *d[i] += rows[0][k] * value, *d[i + 2] += rows[1][k] * value;
    }
  }
  __syncwarp();  // the instruction is the whole warp's, and one lane releases the stage for all
}
}  // namespace ptx
