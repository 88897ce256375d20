// Outer products for gemv.c, where b is packed into panels, or is a [K,N] matrix whose columns serve as panels.
// Several panels are multiplied at once, so that the FMAs do not wait for each other and memory has several streams.
#define PANELS(rows) (rows * NV > OUTER_ACCUMULATORS ? 1 : least(MAX_STREAMS, OUTER_ACCUMULATORS / (rows * NV)))

// Values [k, k + depth) of some panels that lie `apart`. A step along K is `pitch`, and `ahead` is where to prefetch.
struct Strip { const PANEL_TYPE* b; long panels, apart, pitch, ahead, k, depth; };

// If the strip has too few panels, the last is computed again.
INLINE void multiply_strip(const int rows, const float* const* given, struct Strip s, float* c, long stride) {
  const int panels = PANELS(rows);
  vec sums[MAX_STREAMS][MR][NV];
  const float* a[MR];
  const PANEL_TYPE* b[MAX_STREAMS];
  float* to[MAX_STREAMS];
  UNROLL for (int i = 0; i < rows; i++) a[i] = given[i] + s.k;
  UNROLL for (int n = 0; n < panels; n++) {
    b[n] = s.b + least(n, s.panels - 1) * s.apart;
    to[n] = c + least(n, s.panels - 1) * NR;
    UNROLL for (int i = 0; i < rows; i++)
      UNROLL for (int j = 0; j < NV; j++) sums[n][i][j] = s.k ? AT(to[n] + i * stride + j * LANES) : (vec){0};
  }
  for (long k = 0, at = 0; k < s.depth; k++, at += s.pitch)
    UNROLL for (int n = 0; n < panels; n++) {
      UNROLL for (int j = 0; j < NR; j += LINE_BYTES / sizeof *s.b) PREFETCH(b[n] + at + s.ahead + j);
      step(rows, NV, sums[n], a, k, b[n] + at);
    }
  UNROLL for (int n = 0; n < panels; n++)
    UNROLL for (int i = 0; i < rows; i++)
      UNROLL for (int j = 0; j < NV; j++) AT(to[n] + i * stride + j * LANES) = sums[n][i][j];
}

#if PACKED
INLINE void multiply_block(const int rows, struct Job job, const float* const* a, long left, long width, float* block,
                           long stride) {
  const long K = job.p->K;
  struct Strip s = {.apart = K * NR, .pitch = NR, .ahead = AHEAD_BYTES / sizeof *s.b, .depth = K};
  for (long j = 0; j < width; j += PANELS(rows) * NR) {
    s.b = packed_panel(job, left + j, 0);
    s.panels = ceil_div(width - j, NR);
    multiply_strip(rows, a, s, block + j, stride);
  }
}
#else
// One vector of the columns that fill no panel.
OUTLINE void multiply_edge(long rows, const float* const* a, struct Strip s, unsigned mask, float* c, long stride) {
  for (long i = 0; i < rows; i++, c += stride) {
    vec sum = s.k ? AT(c) : (vec){0};
    for (long k = 0; k < s.depth; k++) sum += a[i][s.k + k] * load(s.b + k * s.pitch, mask);
    AT(c) = sum;
  }
}

// `kc` rows of b at a time are read along their length, while the next `kc` are fetched.
INLINE void multiply_block(const int rows, struct Job job, const float* const* a, long left, long width, float* block,
                           long stride) {
  const PANEL_TYPE* b = b_address(job.f, job.batch, 0, left, 0);
  const long K = job.p->K, kc = job.p->kc, whole = width / NR * NR;
  const long pitch = (const PANEL_TYPE*)b_address(job.f, job.batch, 1, left, 0) - b;
  struct Strip s = {.apart = NR, .pitch = pitch, .ahead = kc * pitch};
  for (; s.k < K; s.k += kc, b += kc * pitch) {
    s.depth = least(kc, K - s.k);
    for (long j = 0; j < whole; j += PANELS(rows) * NR) {
      s.b = b + j;
      s.panels = (whole - j) / NR;
      multiply_strip(rows, a, s, block + j, stride);
    }
    for (long j = whole; j < width; j += LANES) {
      s.b = b + j;
      multiply_edge(rows, a, s, first(width - j, 1), block + j, stride);
    }
  }
}
#endif
