// Winograd's 3x3 convolution: TILE by TILE outputs from SIDE by SIDE pixels take SIDE^2 products, not 9 TILE^2.
// Knobs: LANES MR NV TILE. Here a gives a pixel's channels, M counts tiles, K channels, and mc the tiles in a block.
// The points are 0, +-A, +-B and infinity. Those of the usual +-1 and +-2 lose three times as much to rounding.
#define SIDE (TILE + 2)
#define POINTS (SIDE * SIDE)
#define A (TILE == 2 ? 1.0f : 0.625f)
#define B 1.5f
#define AA (A * A)
#define BB (B * B)

// Each transforms one line of a square, whose values lie `from_step` and `to_step` apart.
INLINE void transform_filter(const vec* g, int from_step, vec* to, int to_step) {
  const vec g0 = g[0], g1 = g[from_step], g2 = g[2 * from_step];
  const float at_a = 1 / (2 * AA * (TILE == 2 ? 1 : AA - BB)), at_b = 1 / (2 * BB * (BB - AA));
  to[0] = g0 * (TILE == 2 ? -1 / AA : 1 / (AA * BB));
  to[to_step] = (g0 + AA * g2 + A * g1) * at_a, to[2 * to_step] = (g0 + AA * g2 - A * g1) * at_a;
#if TILE == 4
  to[3 * to_step] = (g0 + BB * g2 + B * g1) * at_b, to[4 * to_step] = (g0 + BB * g2 - B * g1) * at_b;
#endif
  to[(SIDE - 1) * to_step] = g2;
}

INLINE void transform_pixels(const vec* d, vec* to, long step) {
#if TILE == 2
  to[0] = d[2] - d[0], to[step] = d[2] + d[1], to[2 * step] = d[2] - d[1], to[3 * step] = d[3] - d[1];
#else
  const vec even_a = d[4] - BB * d[2], odd_a = d[3] - BB * d[1], even_b = d[4] - AA * d[2], odd_b = d[3] - AA * d[1];
  to[0] = even_a - AA * (d[2] - BB * d[0]), to[5 * step] = d[5] - BB * d[3] - AA * odd_a;
  to[step] = even_a + A * odd_a, to[2 * step] = even_a - A * odd_a;
  to[3 * step] = even_b + B * odd_b, to[4 * step] = even_b - B * odd_b;
#endif
}

INLINE void transform_sums(const vec* m, long from_step, vec* to, int to_step) {
  const vec sum_a = m[from_step] + m[2 * from_step], gap_a = m[from_step] - m[2 * from_step];
#if TILE == 2
  to[0] = m[0] + sum_a, to[to_step] = gap_a + m[3 * from_step];
#else
  const vec sum_b = m[3 * from_step] + m[4 * from_step], gap_b = m[3 * from_step] - m[4 * from_step];
  to[0] = m[0] + sum_a + sum_b, to[to_step] = A * gap_a + B * gap_b, to[2 * to_step] = AA * sum_a + BB * sum_b;
  to[3 * to_step] = m[5 * from_step] + A * AA * gap_a + B * BB * gap_b;
#endif
}

// The panels of one batch lie in the order in which they are read: [N / NR][POINTS][K][NR].
INLINE float* packed_panel(struct Job job, long j) {
  return job.packed + (job.batch * ceil_div(job.p->N, NR) + j / NR) * POINTS * job.p->K * NR;
}

// The filter transform, into packed panels.
static void prepare(struct Job job, long part, long parts) {
  const struct Range columns = share(job.p->N, NR, part, parts);
  const long K = job.p->K;
  // `_prepare_scratch` in winograd.py sizes these regions.
  float *copies = job.scratch, *taps = copies + MAX_LANES * copy_stride(9 * K + NR);
  for (long j = columns.begin; j < columns.end; j += NR) {
    pack_panels(job.f, job.batch, j, least(NR, columns.end - j), 0, 9 * K, copies, taps, 0);
    // A line of points at a time: all at once would be more streams of stores than a core can follow.
    UNROLL for (int r = 0; r < SIDE; r++) {
      float* to = packed_panel(job, j) + r * SIDE * K * NR;
      for (long at = 0; at < K * NR; at += LANES) {
        vec g[3], half[3][SIDE], line[SIDE];
        UNROLL for (int s = 0; s < 3; s++) {
          UNROLL for (int tap = 0; tap < 3; tap++) g[tap] = AT(taps + (tap * 3 + s) * K * NR + at);
          transform_filter(g, 1, half[s], 1);
        }
        transform_filter(half[0] + r, SIDE, line, 1);
        UNROLL for (int s = 0; s < SIDE; s++) AT(to + s * K * NR + at) = line[s];
      }
    }
  }
}

// Where a tile starts.
struct Corner { long image, top, left; };

INLINE struct Corner corner(const Frame* f, count tile) {
  const count down = ceil_div(IMAGE_ROWS, TILE), across = ceil_div(IMAGE_COLUMNS, TILE);
  return (struct Corner){tile / (down * across), tile / across % down * TILE, tile % across * TILE};
}

// The input transform: one tile's channels go to each of the points' planes, which lie `apart` vectors.
OUTLINE void spread(const Frame* f, long batch, long tile, long K, float* copies, const float* zeros, vec* to,
                    long apart) {
  const struct Corner c = corner(f, tile);
  const long rows = IMAGE_ROWS + 2, columns = IMAGE_COLUMNS + 2, valid = least(SIDE, columns - c.left);
  const float* pixels[SIDE][SIDE];
  for (long r = 0; r < SIDE; r++) {
    const long found = c.top + r < rows ? valid : 0;
    a_rows(f, batch, (c.image * rows + c.top + r) * columns + c.left, found, 0, 0, K, K % LANES,
           copies + r * SIDE * copy_stride(K), pixels[r]);
    for (long s = found; s < SIDE; s++) pixels[r][s] = zeros;
  }
  for (long k = 0; k < K; k += LANES, to++) {
    vec half[SIDE][SIDE], line[SIDE];
    for (int s = 0; s < SIDE; s++) {
      UNROLL for (int r = 0; r < SIDE; r++) line[r] = AT(pixels[r][s] + k);
      transform_pixels(line, half[0] + s, SIDE);
    }
    for (int r = 0; r < SIDE; r++) transform_pixels(half[r], to + r * SIDE * apart, apart);
  }
}

// The output transform and the epilogue, for `width` channels of one tile.
OUTLINE void collect(const Frame* given, long batch, long tile, long left, long width, const vec* sums, long apart) {
  const Frame frame = *given, *f = &frame;
  const struct Corner c = corner(f, tile);
  const long rows = least(TILE, IMAGE_ROWS - c.top), columns = least(TILE, IMAGE_COLUMNS - c.left);
  vec half[TILE][SIDE], outputs[TILE][TILE][NV];
  for (int v = 0; v < NV && v * LANES < width; v++) {
    for (int s = 0; s < SIDE; s++) transform_sums(sums + s * apart + v, SIDE * apart, half[0] + s, SIDE);
    for (int r = 0; r < TILE; r++) transform_sums(half[r], 1, outputs[r][0] + v, NV);
  }
  for (long r = 0; r < rows; r++) {
    const long pixel = (c.image * IMAGE_ROWS + c.top + r) * IMAGE_COLUMNS + c.left;
    if (width < NR) finish_block(f, batch, pixel, columns, left, width, (const float*)outputs[r], NR);
    else for (long s = 0; s < columns; s++) {
      UNROLL for (int v = 0; v < NV; v++) finish(f, batch, pixel + s, left, v * LANES, ALL, outputs[r][s] + v);
      prefetch_finish(f, batch, pixel + s, left, 2 * NR - 1);
    }
  }
}

// A block of transformed tiles stays in L2 while the panels stream past it once.
static void compute(struct Job job) {
  const struct Problem* p = job.p;
  const struct Range tiles = share(p->M, 1, job.row_part, p->row_parts),
                     columns = share(p->N, NR, job.column_part, p->column_parts);
  // The planes lie an odd number of cache lines apart, so that one tile's points fall in different sets.
  const long K = p->K, line = ceil_div(K, LINE_VALUES) * LINE_VALUES,
             plane = p->mc * line | LINE_VALUES,
             sums_plane = p->mc * NR + 15 & ~15 | LINE_VALUES;
  // `_compute_scratch` in winograd.py sizes these regions.
  float *copies = job.scratch,
        *zeros = copies + POINTS * copy_stride(K),
        *planes = zeros + line,
        *sums = planes + POINTS * plane;
  const float* found[MR];
  struct Tile tile = {.a = found, .depth = K, .stride = NR};
  for (long k = 0; k < line; k++) zeros[k] = 0;
  for (long i0 = tiles.begin; i0 < tiles.end; i0 += p->mc) {
    const long height = least(p->mc, tiles.end - i0);
    tile.pace = least(64, ceil_div(16 * NR, ceil_div(height, MR)));
    for (long i = 0; i < height; i++)
      spread(job.f, job.batch, i0 + i, K, copies, zeros, (vec*)(planes + i * line), plane / LANES);
    for (long j = columns.begin; j < columns.end; j += NR) {
      const long width = least(NR, columns.end - j);
      tile.b = packed_panel(job, j);
      for (long point = 0; point < POINTS; point++, tile.b += K * NR) {
        tile.ahead = (const char*)(tile.b + K * NR);
        for (long i = 0; i < height; i += MR, tile.ahead += K / 4 * tile.pace) {
          UNROLL for (int r = 0; r < MR; r++) found[r] = planes + point * plane + least(i + r, height - 1) * line;
          tile.c = sums + point * sums_plane + i * NR;
          micro_kernel(least(MR, height - i), ceil_div(width, LANES), &tile);
        }
      }
      for (long i = 0; i < height; i++)
        collect(job.f, job.batch, i0 + i, j, width, (const vec*)(sums + i * NR), sums_plane / LANES);
    }
  }
}
