// Dot products: vectors run along K, so neither operand is transposed and b is read once for each block of rows.
// That suits a thin a. A bfloat16 b is read as it lies, and widened in registers. Knobs: LANES MR NR.

INLINE void multiply(const int rows, const float* const* a, const B_READ* const* b, long depth, float* c, long stride,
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
      vec column = load(b[j] + k, WHOLE);
      UNROLL for (int i = 0; i < rows; i++) sums[i][j] += row[i] * column;
    }
  }
  UNROLL for (int i = 0; i < rows; i++)
    UNROLL for (int j = 0; j < NR; j++) totals[i][j] = total(sums[i][j]);
  for (int i = 0; i < rows; i++)
    for (long j = 0; j < columns; j++) {
      float sum = totals[i][j];
      for (long tail = k; tail < depth; tail++) sum += a[i][tail] * scalar(b[j] + tail);
      c[i * stride + j] = accumulate ? c[i * stride + j] + sum : sum;
    }
}

// Kept out of `compute`, whose many live values would push the row pointers out of the registers.
OUTLINE void micro_kernel(long rows, const float* const* a, const B_READ* const* b, long depth, float* c, long stride,
                          long columns, long accumulate) {
  if (rows == MR) multiply(MR, a, b, depth, c, stride, columns, accumulate);
  else multiply(1, a, b, depth, c, stride, columns, accumulate);
}

static void prepare(struct Job job, long part, long parts) {}

// A block of a (mc by kc) stays in cache while strips of NR rows of b stream past it.
static void compute(struct Job job) {
  const Frame* f = job.f;
  const struct Problem* p = job.p;
  const struct Range rows = share(p->M, MR, job.row_part, p->row_parts),
                     columns = share(p->N, NR, job.column_part, p->column_parts);
  const long stride = copy_stride(p->nc), batch = job.batch;
  // `_blocking` in dot.py sizes these regions.
  float *a_copies = job.scratch,
        *b_copies = a_copies + p->mc * copy_stride(p->kc),
        *block = b_copies + NR * copy_stride(p->kc);
  const float* a[p->mc];
  const B_READ* b[NR];
  for (long i0 = rows.begin; i0 < rows.end; i0 += p->mc) {
    const long height = least(p->mc, rows.end - i0);
    for (long k = 0, depth; k < p->K; k += depth) {
      depth = block_depth(p, k);
      a_rows(f, batch, i0, height, height, k, depth, p->pack, a_copies, a);
      for (long j = columns.begin; j < columns.end; j += NR) {
        const long width = least(NR, columns.end - j);
        b_rows(f, batch, j, width, NR, k, depth, 0, (B_READ*)b_copies, b);
        float* c = block + (j - columns.begin);
        // With several tiles to a strip, the hardware prefetcher falls idle, so the next strip is fetched here.
        const long ahead = height < 2 * MR ? 0 : least(NR, columns.end - j - width);
        const long slice = ahead ? ceil_div(depth, height / MR) : 0;
        long i = 0;
        for (long fetched = 0, due = slice; i + MR <= height; i += MR, due += slice) {
          for (; fetched < least(due, depth); fetched += LINE_VALUES)
            for (long r = 0; r < ahead; r++) PREFETCH(b_address(f, batch, j + NR + r, k, fetched));
          micro_kernel(MR, a + i, b, depth, c + i * stride, stride, width, k);
        }
        for (; i < height; i++) micro_kernel(1, a + i, b, depth, c + i * stride, stride, width, k);
      }
    }
    finish_block(f, batch, i0, height, columns.begin, columns.end - columns.begin, block, stride);
  }
}
