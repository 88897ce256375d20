// Generated operands for mma.cu, in any layout. A tile has a line for each row, or if TRANSPOSED for each value of K.
// An operand that lies in memory in aligned chunks of 8 is copied asynchronously. Any other goes through registers.
template <int CHUNKS> INLINE u32 line_and_chunk(int line, int chunk) {
  return (line * CHUNKS + (chunk ^ (CHUNKS >= 8 ? line & 7 : line / (8 / CHUNKS) % CHUNKS))) * 16;
}

#define DEFINE_FETCH(name, NAME, ROWS)                                                                                 \
  INLINE void name##_fetch(const Frame* f, char* tile, int batch, int row0, int rows, int k0, int depth) {             \
    constexpr int CHUNKS = (NAME##_TRANSPOSED ? ROWS : BK) / 8, U = 8;                                                 \
    const int lines = NAME##_TRANSPOSED ? depth : rows, length = NAME##_TRANSPOSED ? rows : depth;                     \
    _Pragma("unroll") for (int pass = 0; pass * THREADS < ROWS * BK / 8; pass++) {                                     \
      const int at = pass * THREADS + threadIdx.x, line = at / CHUNKS, chunk = at % CHUNKS;                            \
      if (ROWS * BK / 8 % THREADS && at >= ROWS * BK / 8) break;                                                       \
      const int across = (NAME##_TRANSPOSED ? k0 : row0) + line, start = (NAME##_TRANSPOSED ? row0 : k0) + chunk * 8;  \
      char* to = tile + line_and_chunk<CHUNKS>(line, chunk);                                                           \
      const bool valid = across < lines && start < length;                                                             \
      if (NAME##_ASYNC) {                                                                                              \
        copy_or_zero(shared_address(to), (const f16*)name##_address(f, batch, across, start, 0),                       \
                     valid && name##_inside(f, batch, across, start, 0, 8));                                           \
      } else {                                                                                                         \
        float values[8] = {};                                                                                          \
        _Pragma("unroll") for (int i = 0; i < 8; i += NAME##_WIDTH)                                                    \
          if (valid && start + i < length)                                                                             \
            name##_values(f, batch, across, start + i, 0, first(length - start - i, NAME##_WIDTH), values + i);        \
        EACH values[u] = valid && start + u < length ? values[u] : 0;                                                  \
        store<8>(values, (OPERAND*)to, ALL);                                                                           \
      }                                                                                                                \
    }                                                                                                                  \
  }
DEFINE_FETCH(a, A, BM)
DEFINE_FETCH(b, B, BN)

// The four 8x8 matrices of 16 rows by 16 values of K. For a they go down first, and for b along K first.
template <int ROWS, bool TRANSPOSED, bool DOWN_FIRST> INLINE void load_fragment(u32* r, u32 tile, int row, int k) {
  const int lane = threadIdx.x % 32, low = lane / 8 % 2 * 8, high = lane / 16 * 8;
  row += DOWN_FIRST ? low : high, k += DOWN_FIRST ? high : low;
  if (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(tile + line_and_chunk<ROWS / 8>(k + lane % 8, row / 8)));
  else
    load_matrices(r, tile + line_and_chunk<BK / 8>(row + lane % 8, k / 8));
}
