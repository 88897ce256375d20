// Dot products for gemv.c, where b is an [N,K] matrix. A block's rows are cut into a few sections, and one row of each
// is multiplied at a time. So memory is read in a few long streams, however short K is.
#define STREAMS(rows) least(MAX_STREAMS, DOT_ACCUMULATORS / rows)

INLINE void step(const int rows, vec sums[MR][MAX_STREAMS], const float* const* a, const B_STORED* const* b, long k) {
  vec column[MAX_STREAMS];
  UNROLL for (int j = 0; j < STREAMS(rows); j++) column[j] = load(b[j] + k, WHOLE);
  UNROLL for (int i = 0; i < rows; i++) {
    const vec row = AT(a[i] + k);
    UNROLL for (int j = 0; j < STREAMS(rows); j++) sums[i][j] += row * column[j];
  }
}

// Past the block's end, its last row is computed again. `block` has room for those sums.
INLINE void multiply_block(const int rows, struct Job job, const float* const* given, long left, long width,
                           float* block, long stride) {
  const B_STORED* matrix = b_address(job.f, job.batch, left, 0, 0);
  const int streams = STREAMS(rows), line = LINE_BYTES / sizeof *matrix;
  const long pitch = (const B_STORED*)b_address(job.f, job.batch, left + 1, 0, 0) - matrix;
  const long K = job.p->K, section = ceil_div(width, streams);
  const float* a[MR];
  UNROLL for (int i = 0; i < rows; i++) a[i] = given[i];
  for (long n = 0; n < section; n++) {
    vec sums[MR][MAX_STREAMS];
    const B_STORED* b[MAX_STREAMS];
    UNROLL for (int j = 0; j < streams; j++) {
      b[j] = matrix + least(j * section + n, width - 1) * pitch;
      UNROLL for (int i = 0; i < rows; i++) sums[i][j] = (vec){0};
    }
    long k = 0;
    for (; k + line <= K; k += line) {
      UNROLL for (int j = 0; j < streams; j++) PREFETCH((const char*)(b[j] + k) + AHEAD_BYTES);
      UNROLL for (int v = 0; v < line; v += LANES) step(rows, sums, a, b, k + v);
    }
    for (; k + LANES <= K; k += LANES) step(rows, sums, a, b, k);
    UNROLL for (int i = 0; i < rows; i++)
      UNROLL for (int j = 0; j < streams; j++) block[i * stride + j * section + n] = total(sums[i][j]);
    for (; k < K; k++)
      UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int j = 0; j < streams; j++) block[i * stride + j * section + n] += a[i][k] * scalar(b[j] + k);
  }
}

static void prepare(struct Job job, long part, long parts) {}
