// Dot products: vectors run along K, so neither operand is transposed and w is read once for each block of rows.
// That suits a thin x. Knobs: LANES MR NR.

INLINE float total(vec v) {
  union { vec whole; quad parts[LANES / 4]; } split = {v};
  quad sum = split.parts[0];
  UNROLL for (int i = 1; i < LANES / 4; i++) sum += split.parts[i];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE void multiply(const int rows, const float* const* a, const float* const* b, long depth, float* c, long stride,
                     long columns, long accumulate) {
  vec sums[MR][NR];
  float totals[MR][NR];
  UNROLL for (int i = 0; i < rows; i++)
    UNROLL for (int j = 0; j < NR; j++) sums[i][j] = (vec){0};
  long k = 0;
  for (; k + LANES <= depth; k += LANES) {
    vec row[MR];
    UNROLL for (int i = 0; i < rows; i++) row[i] = AT(a[i] + k);
    UNROLL for (int j = 0; j < NR; j++) {
      vec column = AT(b[j] + k);
      UNROLL for (int i = 0; i < rows; i++) sums[i][j] += row[i] * column;
    }
  }
  UNROLL for (int i = 0; i < rows; i++)
    UNROLL for (int j = 0; j < NR; j++) totals[i][j] = total(sums[i][j]);
  for (int i = 0; i < rows; i++)
    for (long j = 0; j < columns; j++) {
      float sum = totals[i][j];
      for (long tail = k; tail < depth; tail++) sum += a[i][tail] * b[j][tail];
      c[i * stride + j] = accumulate ? c[i * stride + j] + sum : sum;
    }
}

// Kept out of `compute`, whose many live values would push the row pointers out of the registers.
static __attribute__((noinline)) void micro_kernel(long rows, const float* const* a, const float* const* b, long depth,
                                                   float* c, long stride, long columns, long accumulate) {
  if (rows == MR) multiply(MR, a, b, depth, c, stride, columns, accumulate);
  else multiply(1, a, b, depth, c, stride, columns, accumulate);
}

// A block of x (mc by kc) stays in cache while strips of NR rows of w stream past it.
static void compute(struct Operand x, struct Operand w, float* y, float* scratch, const struct Problem* p, long row_part,
                    long column_part) {
  const struct Range rows = share(p->M, MR, row_part, p->row_parts), columns = share(p->N, NR, column_part, p->column_parts);
  const float *a[p->mc], *b[NR];
  for (long i0 = rows.begin; i0 < rows.end; i0 += p->mc) {
    const long height = least(p->mc, rows.end - i0);
    for (long k = 0, depth; k < p->K; k += depth) {
      depth = block_depth(p, k);
      find_rows(x, p, i0, height, height, k, depth, p->pack, scratch, a);
      for (long j = columns.begin; j < columns.end; j += NR) {
        const long width = least(NR, columns.end - j);
        find_rows(w, p, j, width, NR, k, depth, 0, scratch, b);
        float* c = y + i0 * p->N + j;
        // With several tiles to a strip, the hardware prefetcher falls idle, so the next strip is fetched here.
        const long ahead = height < 2 * MR ? 0 : least(NR, columns.end - j - width);
        const long slice = ahead ? ceil_div(depth, height / MR) : 0;
        long i = 0;
        for (long fetched = 0, due = slice; i + MR <= height; i += MR, due += slice) {
          for (; fetched < least(due, depth); fetched += 16)
            for (long r = 0; r < ahead; r++) __builtin_prefetch(w.data + (j + NR + r) * p->K + k + fetched, 0, 2);
          micro_kernel(MR, a + i, b, depth, c + i * p->N, p->N, width, k);
        }
        for (; i < height; i++) micro_kernel(1, a + i, b, depth, c + i * p->N, p->N, width, k);
      }
    }
  }
}
