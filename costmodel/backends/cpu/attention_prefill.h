// Attention for many rows. Vectors run along the rows, so the softmax needs no shuffle, and keys and values are
// broadcast as they lie. Only the queries and the results are transposed, once each.
// A tile's queries are [depth][TILE_ROWS], its scores [keys][TILE_ROWS] and its results [value_depth][TILE_ROWS].
#define MAX_HEIGHT 8
#define MAX_TILES_IN_PLACE 2  // more get a copy of the values, whose columns may compete for a few cache sets

struct Rows { const float* first; long stride; };

// How many rows of sums a micro-kernel has. They fill most of the registers.
INLINE int height_for(int vectors) { return LANES == 16 || vectors == 1 ? MAX_HEIGHT : MAX_HEIGHT / 2; }

// sums[i] = the sum over k of a[i][k * a_step] * b[k]
INLINE void multiply(const int vectors, vec sums[MAX_HEIGHT][TILE_VECTORS], const float* const* a, long a_step,
                     const float* b, long length) {
  const int height = height_for(vectors);
  UNROLL for (int i = 0; i < height; i++)
    UNROLL for (int v = 0; v < vectors; v++) sums[i][v] = splat(0);
  for (long k = 0; k < length; k++, b += TILE_ROWS) {
    vec column[TILE_VECTORS];
    UNROLL for (int v = 0; v < vectors; v++) column[v] = AT(b + v * LANES);
    UNROLL for (int i = 0; i < height; i++) {
      const vec value = splat(a[i][k * a_step]);
      UNROLL for (int v = 0; v < vectors; v++) sums[i][v] += value * column[v];
    }
  }
}

// It fills up to MAX_HEIGHT - 1 rows of scores too many.
INLINE void score_keys(const int vectors, const struct Call* c, const float* queries, struct Rows keys, long count,
                       float* scores) {
  const int height = height_for(vectors);
  for (long key = 0; key < count; key += height) {
    const float* rows[MAX_HEIGHT];
    UNROLL for (int i = 0; i < height; i++) rows[i] = keys.first + least(key + i, count - 1) * keys.stride;
    vec sums[MAX_HEIGHT][TILE_VECTORS];
    multiply(vectors, sums, rows, 1, queries, c->p.depth);
    const vec scale = splat(c->scale);
    UNROLL for (int i = 0; i < height; i++)
      UNROLL for (int v = 0; v < vectors; v++) AT(scores + (key + i) * TILE_ROWS + v * LANES) = sums[i][v] * scale;
  }
}

// Adds one segment of the mask to its scores.
OUTLINE void add_mask(const struct Call* c, const struct Tile* t, long key, long count, float* scores) {
  const long distinct_rows = t->mask_rows == 1 ? 1 : LANES;
  for (long top = 0; top < t->rows; top += LANES) {
    float addends[LANES][SEGMENT];
    const float* rows[LANES];
    for (long row = 0; row < distinct_rows; row++) {
      mask_bits gathered[SEGMENT];
      const mask_bits* segment = mask_segment(c, t->mask[top + row], key, count, gathered);
      UNROLL for (int at = 0; at < SEGMENT; at += LANES) AT(addends[row] + at) = mask_addend(segment + at);
      rows[row] = addends[row];
    }
    if (distinct_rows == 1) {
      for (long i = 0; i < count; i++) AT(scores + i * TILE_ROWS + top) += addends[0][i];
      continue;
    }
    vec columns[SEGMENT];
    transpose(rows, 0, round_up(count, 4), (float*)columns, LANES);
    for (long i = 0; i < count; i++) AT(scores + i * TILE_ROWS + top) += columns[i];
  }
}

OUTLINE void hide_later_keys(const struct Tile* t, struct Visible keys, float* scores) {
  for (long top = 0; top < t->rows; top += LANES) {
    ivec queries;
    __builtin_memcpy(&queries, t->query + top, sizeof queries);
    for (long key = most(keys.begin, t->first_query + t->query[top] + 1); key < keys.end; key++) {
      float* score = scores + (key - keys.begin) * TILE_ROWS + top;
      AT(score) = choose(queries < (int)(key - t->first_query), splat(-INFINITE), AT(score));
    }
  }
}

// Turns scores into weights, relative to the new maxima. `decay` is by how much the earlier weights shrink.
INLINE void weigh_scores(const int vectors, struct Tile* t, float* scores, long count, vec decay[TILE_VECTORS]) {
  for (int v = 0; v < vectors; v++) {
    float* column = scores + v * LANES;
    const vec old_max = AT(t->max + v * LANES);
    vec max = old_max;
    vec other_max = old_max;  // two chains hide the latency
    for (long key = 0; key < (count + 1) / 2; key++) {
      max = above(AT(column + key * TILE_ROWS), max);
      other_max = above(AT(column + (count - 1 - key) * TILE_ROWS), other_max);
    }
    AT(t->max + v * LANES) = above(max, other_max);
    decay[v] = weight(old_max, above(max, other_max));
  }
  vec max[TILE_VECTORS];
  vec sum[TILE_VECTORS];
  UNROLL for (int v = 0; v < vectors; v++) {
    max[v] = AT(t->max + v * LANES);
    sum[v] = splat(0);
  }
  for (long key = 0; key < count; key++, scores += TILE_ROWS)
    UNROLL for (int v = 0; v < vectors; v++) {
      const vec weights = weight(AT(scores + v * LANES), max[v]);
      AT(scores + v * LANES) = weights;
      sum[v] += weights;
    }
  UNROLL for (int v = 0; v < vectors; v++) AT(t->sum + v * LANES) = AT(t->sum + v * LANES) * decay[v] + sum[v];
}

// It reads the values' columns up to a multiple of MAX_HEIGHT.
INLINE void add_values(const int vectors, const struct Call* c, const float* weights, struct Rows values, long count,
                       const vec decay[TILE_VECTORS], float* results) {
  const int height = height_for(vectors);
  for (long column = 0; column < c->p.value_depth; column += height) {
    const float* columns[MAX_HEIGHT];
    UNROLL for (int i = 0; i < height; i++) columns[i] = values.first + column + i;
    vec sums[MAX_HEIGHT][TILE_VECTORS];
    multiply(vectors, sums, columns, values.stride, weights, count);
    UNROLL for (int v = 0; v < vectors; v++)
      UNROLL for (int i = 0; i < height; i++) {
        float* result = results + (column + i) * TILE_ROWS + v * LANES;
        AT(result) = AT(result) * decay[v] + sums[i][v];
      }
  }
}

// One tile against its part of one block of keys.
struct Step {
  struct Tile* tile;
  const float* queries;
  struct Visible visible;
  struct Rows keys, values;  // from `visible.begin` on
  float* results;
};

INLINE void take_step_with(const int vectors, const struct Call* c, const struct Step* s) {
  float scores[KEY_BLOCK * TILE_ROWS] __attribute__((aligned(4 * LINE_VALUES)));
  vec decay[TILE_VECTORS];
  const long count = s->visible.end - s->visible.begin;
  score_keys(vectors, c, s->queries, s->keys, count, scores);
  for (long at = 0; MASK_BYTES && at < count; at += SEGMENT)
    if (s->visible.masked >> at / SEGMENT & 1)
      add_mask(c, s->tile, s->visible.begin + at, least(SEGMENT, count - at), scores + at * TILE_ROWS);
  if (c->p.causal) hide_later_keys(s->tile, s->visible, scores);
  weigh_scores(vectors, s->tile, scores, count, decay);
  add_values(vectors, c, scores, s->values, count, decay, s->results);
}

OUTLINE void take_step(const struct Call* c, const struct Step* s) {
  if (s->tile->rows <= LANES) take_step_with(1, c, s);
  else if (s->tile->rows <= 2 * LANES) take_step_with(2, c, s);
  else take_step_with(TILE_VECTORS, c, s);
}

// Some rows of the keys or the values, as floats: in place if that is allowed and possible, else in `copy`.
INLINE struct Rows float_rows(const element* first, const struct Layout* layout, long rows, long length,
                              int may_stay, float* copy) {
  if (sizeof(element) == sizeof(float) && layout->column == 1 && may_stay)
    return (struct Rows){(const float*)first, layout->row};
  copy_rows(first, layout, rows, length, copy);
  return (struct Rows){copy, pitch(length)};
}

INLINE struct Rows rows_from(struct Rows rows, long row) {
  return (struct Rows){rows.first + row * rows.stride, rows.stride};
}

static void transpose_queries(const struct Call* c, const struct Tile* t, float* staging, float* queries) {
  for (long top = 0; top < t->rows; top += LANES) {
    const float* rows[LANES];
    for (long i = 0; i < LANES; i++)
      rows[i] = float_rows(c->q + t->q[top + i], &c->p.q, 1, c->p.depth, 1, staging + i * pitch(c->p.depth)).first;
    transpose(rows, 0, c->p.depth, queries + top, TILE_ROWS);
  }
}

static void transpose_results(const struct Call* c, const struct Tile* t, const float* results, float* rows) {
  for (long left = 0; left < c->p.value_depth; left += LANES) {
    const float* columns[LANES];
    UNROLL for (int i = 0; i < LANES; i++) columns[i] = results + (left + i) * TILE_ROWS;
    transpose(columns, 0, round_up(t->rows, 4), rows + left, pitch(c->p.value_depth));
  }
}

// The micro-kernel of one vector is the slowest, so the tile before it gives it a second.
INLINE long next_tile_rows(long rows_left) {
  if (rows_left <= TILE_ROWS) return rows_left;
  return rows_left <= TILE_ROWS + LANES ? TILE_ROWS - LANES : TILE_ROWS;
}

// Takes up to BLOCK_TILES tiles through the keys together, so that they share each block while it is in cache.
static void prefill(const struct Call* c, const struct Job* job) {
  const struct Problem* p = &c->p;
  const long tile_count = ceil_div(job->rows.end - job->rows.begin, TILE_ROWS);
  const long query_values = TILE_ROWS * pitch(p->depth);
  const long result_values = TILE_ROWS * pitch(p->value_depth);
  float* key_copy = job->scratch;
  float* value_copy = key_copy + KEY_BLOCK * pitch(p->depth);
  float* queries = value_copy + KEY_BLOCK * pitch(p->value_depth);
  float* results = queries + tile_count * query_values;
  _Static_assert(TILE_ROWS <= KEY_BLOCK, "the copies also stage a tile's queries and results");

  struct Tile tiles[BLOCK_TILES];
  struct Step steps[BLOCK_TILES];
  for (long i = 0, first_row = job->rows.begin; i < tile_count; first_row += tiles[i++].rows) {
    start_tile(c, job->head, first_row, next_tile_rows(job->rows.end - first_row), &tiles[i]);
    transpose_queries(c, &tiles[i], key_copy, queries + i * query_values);
    steps[i].tile = &tiles[i];
    steps[i].queries = queries + i * query_values;
    steps[i].results = results + i * result_values;
    __builtin_memset(steps[i].results, 0, round_up(p->value_depth, LINE_VALUES) * TILE_ROWS * sizeof(float));
  }

  const int values_may_stay = tile_count <= MAX_TILES_IN_PLACE && p->value_depth % MAX_HEIGHT == 0;
  for (long start = job->split * KEY_BLOCK; start < p->keys; start += c->splits * KEY_BLOCK) {
    struct Range needed = {p->keys, 0};
    for (long i = 0; i < tile_count; i++) {
      const struct Visible visible = steps[i].visible = visible_keys(c, &tiles[i], start);
      if (visible.begin < visible.end)
        needed = (struct Range){least(needed.begin, visible.begin), most(needed.end, visible.end)};
    }
    const long count = needed.end - needed.begin;
    if (count <= 0) continue;
    const struct Rows keys = float_rows(job->k + needed.begin * p->k.row, &p->k, count, p->depth, 1, key_copy);
    const struct Rows values =
        float_rows(job->v + needed.begin * p->v.row, &p->v, count, p->value_depth, values_may_stay, value_copy);
    for (struct Step* step = steps; step < steps + tile_count; step++) {
      if (step->visible.begin >= step->visible.end) continue;
      step->keys = rows_from(keys, step->visible.begin - needed.begin);
      step->values = rows_from(values, step->visible.begin - needed.begin);
      take_step(c, step);
    }
  }

  for (long i = 0; i < tile_count; i++) {
    transpose_results(c, &tiles[i], steps[i].results, value_copy);
    finish_tile(c, &tiles[i], job->split, value_copy);
  }
}
