// Outer products: MR values of one operand are broadcast against NV vectors of the other, which is first transposed
// into panels. Knobs: LANES MR NV SWAP. With SWAP, x is the one transposed and w is read in place, which suits a
// small M; "rows" and "columns" then mean those of y's transpose.
#define NR (NV * LANES)

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef int quad_index __attribute__((vector_size(16)));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (quad_index){__VA_ARGS__})
#endif

// to[k * stride + i] = rows[i][first + k], for four rows.
INLINE void transpose(const float* const* rows, long first, long count, float* to, long stride) {
  const float *r0 = rows[0] + first, *r1 = rows[1] + first, *r2 = rows[2] + first, *r3 = rows[3] + first;
  long k = 0;
  for (; k + 4 <= count; k += 4, to += 4 * stride) {
    quad a = *(const quad*)(r0 + k), b = *(const quad*)(r1 + k), c = *(const quad*)(r2 + k), d = *(const quad*)(r3 + k);
    quad ab_low = SHUFFLE(a, b, 0, 4, 1, 5), ab_high = SHUFFLE(a, b, 2, 6, 3, 7);
    quad cd_low = SHUFFLE(c, d, 0, 4, 1, 5), cd_high = SHUFFLE(c, d, 2, 6, 3, 7);
    *(quad*)to = SHUFFLE(ab_low, cd_low, 0, 1, 4, 5);
    *(quad*)(to + stride) = SHUFFLE(ab_low, cd_low, 2, 3, 6, 7);
    *(quad*)(to + 2 * stride) = SHUFFLE(ab_high, cd_high, 0, 1, 4, 5);
    *(quad*)(to + 3 * stride) = SHUFFLE(ab_high, cd_high, 2, 3, 6, 7);
  }
  for (; k < count; k++, to += stride) *(quad*)to = (quad){r0[k], r1[k], r2[k], r3[k]};
}

// Transposes 16 values of K at a time, so that whole cache lines are read and written.
static void pack_panel(const float* const* rows, long count, long depth, float* panel) {
  for (long k = 0; k < depth; k += 16)
    for (long i = 0; i < count; i += 4) transpose(rows + i, k, least(16, depth - k), panel + k * NR + i, NR);
}

INLINE void step(const int rows, const int vectors, vec sums[MR][NV], const float* const* a, long k, const float* b) {
  vec column[NV];
  UNROLL for (int j = 0; j < vectors; j++) column[j] = AT(b + j * LANES);
  UNROLL for (int i = 0; i < rows; i++) {
    const vec value = a[i][k] - (vec){0};  // a broadcast
    UNROLL for (int j = 0; j < vectors; j++) sums[i][j] += value * column[j];
  }
}

INLINE void multiply(const int rows, const int vectors, const float* const* a, const float* b, long depth, float* c,
                     long stride, long accumulate) {
  vec sums[MR][NV];
  const float* row[MR];
  UNROLL for (int i = 0; i < rows; i++) {
    row[i] = a[i];
    UNROLL for (int j = 0; j < vectors; j++) {
      sums[i][j] = (vec){0};
      __builtin_prefetch(c + i * stride + j * LANES + LANES - 1, 1);
    }
  }
  long k = 0;
  for (; k + 4 <= depth; k += 4, b += 4 * NR)
    UNROLL for (int u = 0; u < 4; u++) step(rows, vectors, sums, row, k + u, b + u * NR);
  for (; k < depth; k++, b += NR) step(rows, vectors, sums, row, k, b);
  UNROLL for (int i = 0; i < rows; i++, c += stride)
    UNROLL for (int j = 0; j < vectors; j++) {
      if (accumulate) sums[i][j] += AT(c + j * LANES);
      AT(c + j * LANES) = sums[i][j];
    }
}

// Edge tiles get smaller micro-kernels: half the rows, or fewer vectors.
static __attribute__((noinline)) void micro_kernel(long rows, long vectors, const float* const* a, const float* b,
                                                   long depth, float* c, long stride, long accumulate) {
  if (vectors == NV && rows > MR / 2) multiply(MR, NV, a, b, depth, c, stride, accumulate);
  else if (rows <= MR / 2) multiply(MR / 2, NV, a, b, depth, c, stride, accumulate);
  else if (vectors == 1) multiply(MR, 1, a, b, depth, c, stride, accumulate);
  else if (NV > 3 && vectors == 2) multiply(MR, least(2, NV), a, b, depth, c, stride, accumulate);
  else if (NV > 2) multiply(MR, NV - 1, a, b, depth, c, stride, accumulate);
}

INLINE void tile(long rows, long columns, const float* const* a, const float* b, long depth, float* c, long stride,
                 long accumulate) {
  if (SWAP || (rows == MR && columns == NR))  // with SWAP, c is padded to whole tiles
    return micro_kernel(rows, ceil_div(columns, LANES), a, b, depth, c, stride, accumulate);
  float edge[MR * NR];
  micro_kernel(rows, ceil_div(columns, LANES), a, b, depth, edge, NR, 0);
  for (long i = 0; i < rows; i++)
    for (long j = 0; j < columns; j++) c[i * stride + j] = edge[i * NR + j] + (accumulate ? c[i * stride + j] : 0);
}

static void store_transposed(const float* block, long stride, long rows, long columns, float* y, long y_stride) {
  for (long j = 0; j < columns; j += 16) {
    const long count = least(16, columns - j);
    long i = 0;
    for (; i + 4 <= rows; i += 4) {
      const float* from = block + i * stride;
      const float* four[4] = {from, from + stride, from + 2 * stride, from + 3 * stride};
      transpose(four, j, count, y + j * y_stride + i, y_stride);
    }
    for (; i < rows; i++)
      for (long at = j; at < j + count; at++) y[at * y_stride + i] = block[i * stride + at];
  }
}

// A block of panels (kc by nc) stays in L2 while each strip of MR rows, which stays in L1, passes over it.
static void compute(struct Operand x, struct Operand w, float* y, float* scratch, const struct Problem* p, long row_part,
                    long column_part) {
  const struct Operand a = SWAP ? w : x, b = SWAP ? x : w;
  const struct Range rows = share(a.rows, MR, row_part, p->row_parts);
  const struct Range columns = share(b.rows, LANES, column_part, p->column_parts);
  float *copies = scratch, *panels = copies + (MR + NR) * copy_stride(p), *block = panels + p->nc * p->kc;
  const long stride = SWAP ? p->nc + 16 : p->N;
  const float* found[MR + NR];

  for (long j0 = columns.begin; j0 < columns.end; j0 += p->nc)
    for (long i0 = rows.begin; i0 < rows.end; i0 += p->mc) {
      const long width = least(p->nc, columns.end - j0), height = least(p->mc, rows.end - i0);
      float* c = SWAP ? block : y + i0 * stride + j0;
      for (long k = 0, depth; k < p->K; k += depth) {
        depth = block_depth(p, k);
        if (i0 == rows.begin || depth < p->K)  // panels that hold all of K serve every block of rows
          for (long j = 0; j < width; j += NR) {
            find_rows(b, p, j0 + j, least(NR, width - j), NR, k, depth, 0, copies, found);
            pack_panel(found, NR, depth, panels + j * depth);
          }
        for (long i = 0; i < height; i += MR) {
          const long count = least(MR, height - i);
          find_rows(a, p, i0 + i, count, MR, k, depth, p->pack, copies, found);
          // The next strip is fetched a little before each tile, so that no burst of misses stalls the FMAs.
          const long ahead = a.image ? 0 : least(MR, height - i - count), slice = ceil_div(depth, ceil_div(width, NR));
          for (long j = 0, fetched = 0, due = slice; j < width; j += NR, due += slice) {
            for (; fetched < least(due, depth); fetched += 16)
              for (long r = 0; r < ahead; r++) __builtin_prefetch(a.data + (i0 + i + MR + r) * p->K + k + fetched, 0, 2);
            tile(count, least(NR, width - j), found, panels + j * depth, depth, c + i * stride + j, stride, k);
          }
        }
      }
      if (SWAP) store_transposed(block, stride, height, width, y + j0 * p->N + i0, p->N);
    }
}
