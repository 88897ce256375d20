// Attention for a few rows, as in decoding. Vectors run along the depth, so keys and values are read once, in place.
#define MAX_DECODE_ROWS 4
#define QUAD_KEYS 4                            // scored together
#define MAX_VALUE_VECTORS 4                    // of one row's results, summed together
#define SCORE_PITCH (KEY_BLOCK + LINE_VALUES)  // a whole vector is stored for each quad

INLINE int suits_decoding(const struct Call* c) {
  const struct Problem* p = &c->p;
  const int has_whole_vectors = p->depth % LANES == 0 && p->value_depth % LANES == 0;
  return c->rows <= MAX_DECODE_ROWS && has_whole_vectors && p->k.column == 1 && p->v.column == 1;
}

INLINE vec plus(vec a, vec b) { return a + b; }

// Each quad of the result has the sums of the lanes of four vectors.
INLINE vec four_totals(const vec v[QUAD_KEYS]) {
  const vec low = SHUFFLE(v[0], v[1], QUADS(0, 4, 1, 5)) + SHUFFLE(v[0], v[1], QUADS(2, 6, 3, 7));
  const vec high = SHUFFLE(v[2], v[3], QUADS(0, 4, 1, 5)) + SHUFFLE(v[2], v[3], QUADS(2, 6, 3, 7));
  vec totals = SHUFFLE(low, high, QUADS(0, 1, 4, 5)) + SHUFFLE(low, high, QUADS(2, 3, 6, 7));
  UNROLL for (int apart = QUAD_KEYS; apart < LANES; apart *= 2) totals += exchanged(totals, apart);
  return totals;
}

INLINE void prefetch_row(const element* row, long length) {
  for (long at = 0; at < length; at += LINE_VALUES * sizeof(float) / sizeof(element)) PREFETCH(row + at);
}

// It also fetches the keys' values, since a model's weights push its cache of keys and values out to memory.
INLINE void dot_keys(const int rows, const struct Call* c, const float* queries, const element* keys,
                     const element* values, long count, float* scores) {
  const long depth = c->p.depth;
  for (long key = 0; key < count; key += QUAD_KEYS) {
    const element* key_rows[QUAD_KEYS];
    vec sums[MAX_DECODE_ROWS][QUAD_KEYS];
    UNROLL for (int j = 0; j < QUAD_KEYS; j++) {
      const long row = least(key + j, count - 1);
      key_rows[j] = keys + row * c->p.k.row;
      prefetch_row(values + row * c->p.v.row, c->p.value_depth);
      UNROLL for (int i = 0; i < rows; i++) sums[i][j] = splat(0);
    }
    for (long at = 0; at < depth; at += LANES) {
      vec query[MAX_DECODE_ROWS];
      UNROLL for (int i = 0; i < rows; i++) query[i] = AT(queries + i * pitch(depth) + at);
      UNROLL for (int j = 0; j < QUAD_KEYS; j++) {
        const vec part = load(key_rows[j] + at, WHOLE);
        UNROLL for (int i = 0; i < rows; i++) sums[i][j] += query[i] * part;
      }
    }
    UNROLL for (int i = 0; i < rows; i++) AT(scores + i * SCORE_PITCH + key) = four_totals(sums[i]) * c->scale;
  }
}

// Masks a row's scores and turns them into weights. Returns by how much its earlier weights shrink.
OUTLINE float weigh_row(const struct Call* c, struct Tile* t, long row, struct Visible keys, float* scores) {
  enum { U = 1 };
  const long count = keys.end - keys.begin;
  for (long at = 0; MASK_BYTES && at < count; at += SEGMENT) {
    if (!(keys.masked >> at / SEGMENT & 1)) continue;
    mask_bits gathered[SEGMENT];
    const mask_bits* segment = mask_segment(c, t->mask[row], keys.begin + at, least(SEGMENT, count - at), gathered);
    UNROLL for (int i = 0; i < SEGMENT; i += LANES) AT(scores + at + i) += mask_addend(segment + i);
  }
  const long seen = c->p.causal ? least(count, t->first_query + t->query[row] + 1 - keys.begin) : count;
  for (long at = most(seen, 0); at < count; at += LANES) AT(scores + at) = splat(-INFINITE);
  AT(scores + count) = splat(-INFINITE);

  const vec old_max = splat(t->max[row]);
  vec max[U] = {old_max};
  for (long at = 0; at < count; at += LANES) max[0] = above(AT(scores + at), max[0]);
  TOTAL(max, above);
  vec sum[U] = {splat(0)};
  for (long at = 0; at < count; at += LANES) {
    const vec weights = weight(AT(scores + at), max[0]);
    AT(scores + at) = weights;
    sum[0] += weights;
  }
  TOTAL(sum, plus);
  const float decay = weight(old_max, max[0])[0];
  t->max[row] = max[0][0];
  t->sum[row] = t->sum[row] * decay + sum[0][0];
  return decay;
}

// Adds the weighted sums of some of the values' columns to the results.
INLINE void add_columns(const int rows, const int vectors, const struct Call* c, const float* weights,
                        const element* values, long count, const float* decay, float* results) {
  vec sums[MAX_DECODE_ROWS][MAX_VALUE_VECTORS];
  UNROLL for (int i = 0; i < rows; i++)
    UNROLL for (int v = 0; v < vectors; v++) sums[i][v] = splat(0);
  for (long key = 0; key < count; key++, values += c->p.v.row) {
    vec key_weights[MAX_DECODE_ROWS];
    UNROLL for (int i = 0; i < rows; i++) key_weights[i] = splat(weights[i * SCORE_PITCH + key]);
    UNROLL for (int v = 0; v < vectors; v++) {
      const vec column = load(values + v * LANES, WHOLE);
      UNROLL for (int i = 0; i < rows; i++) sums[i][v] += key_weights[i] * column;
    }
  }
  UNROLL for (int i = 0; i < rows; i++)
    UNROLL for (int v = 0; v < vectors; v++) {
      float* result = results + i * pitch(c->p.value_depth) + v * LANES;
      AT(result) = AT(result) * decay[i] + sums[i][v];
    }
}

INLINE void decode_with(const int rows, const struct Call* c, const struct Job* job, struct Tile* t,
                        const float* queries, float* results) {
  const struct Problem* p = &c->p;
  const int vectors = rows == MAX_DECODE_ROWS && LANES < 16 ? MAX_VALUE_VECTORS / 2 : MAX_VALUE_VECTORS;
  for (long start = job->split * KEY_BLOCK; start < p->keys; start += c->splits * KEY_BLOCK) {
    const struct Visible visible = visible_keys(c, t, start);
    const long count = visible.end - visible.begin;
    if (count <= 0) continue;
    float scores[MAX_DECODE_ROWS * SCORE_PITCH] __attribute__((aligned(4 * LINE_VALUES)));
    float decay[MAX_DECODE_ROWS];
    const element* values = job->v + visible.begin * p->v.row;
    dot_keys(rows, c, queries, job->k + visible.begin * p->k.row, values, count, scores);
    UNROLL for (int i = 0; i < rows; i++) decay[i] = weigh_row(c, t, i, visible, scores + i * SCORE_PITCH);
    long left = 0;
    for (; left + vectors * LANES <= p->value_depth; left += vectors * LANES)
      add_columns(rows, vectors, c, scores, values + left, count, decay, results + left);
    for (; left < p->value_depth; left += LANES)
      add_columns(rows, 1, c, scores, values + left, count, decay, results + left);
  }
}

static void decode(const struct Call* c, const struct Job* job) {
  const struct Problem* p = &c->p;
  float* queries = job->scratch;
  float* results = queries + MAX_DECODE_ROWS * pitch(p->depth);
  struct Tile tile;
  start_tile(c, job->head, 0, c->rows, &tile);
  for (long i = 0; i < c->rows; i++) copy_rows(c->q + tile.q[i], &p->q, 1, p->depth, queries + i * pitch(p->depth));
  __builtin_memset(results, 0, c->rows * pitch(p->value_depth) * sizeof(float));
  if (c->rows == 1) decode_with(1, c, job, &tile, queries, results);
  else if (c->rows == 2) decode_with(2, c, job, &tile, queries, results);
  else if (c->rows == 3) decode_with(3, c, job, &tile, queries, results);
  else decode_with(MAX_DECODE_ROWS, c, job, &tile, queries, results);
  finish_tile(c, &tile, job->split, results);
}
