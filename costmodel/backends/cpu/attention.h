// What both forms of fused attention share: the problem, its tensors, tiles of rows, and the finishing of a row.
// The query heads that share a key head are interleaved into one list of rows, so they share each pass over the keys.
// Macros: LANES LINE_VALUES ELEMENT MASK_BYTES TILE_VECTORS BLOCK_TILES KEY_BLOCK MAX_SHARES.
#define TILE_ROWS (TILE_VECTORS * LANES)
#define LOWEST (-__FLT_MAX__)

struct Layout { long offset, batch, head, row, column; };  // the last four are strides

// attention.py fills it.
struct Problem {
  long batches, heads, key_heads, queries, keys, depth, value_depth;
  struct Layout q, k, v, out, mask;
  long mask_size;  // of the mask's whole buffer
  long causal;
  long safe;  // a row of minus infinity gives zeros, and not NaN
  long has_scale;
  union { long bits; double value; } scale;
  long threads;
  long thread_values;  // of scratch
};

typedef ELEMENT element;  // float or bfloat16

struct Call {
  struct Problem p;
  const element *q, *k, *v;
  element* out;
  const void* mask;
  float scale;
  long group;       // the query heads of one key head
  long rows;        // of one key head
  long splits;      // how many threads share one row's keys
  float* partials;  // their results
};

// Some rows of one key head, and their online softmax.
struct Tile {
  long rows;
  long first_row;  // among those of all batches and key heads
  long first_query;
  int query[TILE_ROWS];  // less `first_query`
  long q[TILE_ROWS], out[TILE_ROWS], mask[TILE_ROWS];  // each row's offsets
  long mask_rows;
  long distinct_masks[TILE_ROWS];  // `mask` without its runs of equal offsets
  float max[TILE_ROWS];            // of each row's scores so far
  float sum[TILE_ROWS];            // of their exponentials, relative to `max`
};

// What one thread does at a time: some rows of one key head, against every `splits`-th block of its keys.
struct Job {
  long head;  // counts the key heads of all batches
  struct Range rows;
  long split;
  const element *k, *v;
  float* scratch;
};

INLINE long round_up(long size, long step) { return ceil_div(size, step) * step; }
INLINE long most(long a, long b) { return a > b ? a : b; }
INLINE unsigned lanes_of(long count) { return WHOLE >> most(0, LANES - count); }

// Rows in scratch lie a cache line further apart than they need, so that they do not compete for the same sets.
INLINE long pitch(long length) { return round_up(length, LINE_VALUES) + LINE_VALUES; }

// Copies rows into scratch as floats, and pads each with zeros to whole vectors.
OUTLINE void copy_rows(const element* from, const struct Layout* layout, long rows, long length, float* to) {
  const long row_stride = layout->row;
  const long step = layout->column;
  const long whole = step == 1 ? length / LANES * LANES : 0;
  for (long row = 0; row < rows; row++, from += row_stride, to += pitch(length)) {
    for (long at = 0; at < whole; at += LANES) AT(to + at) = load(from + at, WHOLE);
    for (long at = whole; at < length; at += LANES) AT(to + at) = gather(from + at * step, step, lanes_of(length - at));
  }
}

INLINE long row_offset(const struct Layout* layout, long batch, long head, long row) {
  return layout->offset + batch * layout->batch + head * layout->head + row * layout->row;
}

// Lanes past the tile's last row repeat it.
static void start_tile(const struct Call* c, long head, long first_row, long rows, struct Tile* t) {
  const long batch = head / c->p.key_heads;
  const long first_head = head % c->p.key_heads * c->group;
  long query = first_row / c->group;
  long member = first_row % c->group;
  t->rows = rows;
  t->first_row = head * c->rows + first_row;
  t->first_query = query;
  t->mask_rows = 0;
  for (long row = 0; row < round_up(rows, LANES); row++) {
    t->query[row] = query - t->first_query;
    t->q[row] = row_offset(&c->p.q, batch, first_head + member, query);
    t->out[row] = row_offset(&c->p.out, batch, first_head + member, query);
    if (MASK_BYTES) {
      t->mask[row] = row_offset(&c->p.mask, batch, first_head + member, query);
      if (!row || t->mask[row] != t->mask[row - 1]) t->distinct_masks[t->mask_rows++] = t->mask[row];
    }
    t->max[row] = LOWEST;  // it is finite, so that a hidden key's weight is 0 even where all keys are hidden
    t->sum[row] = 0;
    if (row + 1 < rows && ++member == c->group) {
      member = 0;
      query++;
    }
  }
}

// exp(score - max), for a score of at most `max`. It keeps a NaN.
INLINE vec weight(vec score, vec max) {
  const vec power = above(splat(-126), (score - max) * 1.44269504f);
  const vec whole = power + ROUNDING;
  return power_of_two(whole, power - (whole - ROUNDING));
}

// Divides a row's weighted sum of values by the sum of its weights, and stores it.
INLINE void store_row(const struct Call* c, long offset, const float* values, float sum) {
  const float factor = sum == 0 && (c->p.safe || !c->p.keys) ? 0 : 1 / sum;
  const long length = c->p.value_depth;
  const long step = c->p.out.column;
  const long whole = step == 1 ? length / LANES * LANES : 0;
  element* to = c->out + offset;
  for (long at = 0; at < whole; at += LANES) store(to + at, WHOLE, AT(values + at) * factor);
  for (long at = whole; at < length; at += LANES)
    scatter(to + at * step, step, lanes_of(length - at), AT(values + at) * factor);
}

// One split's result for one row. It fits in `pitch(value_depth)` values.
struct Partial {
  float max, sum;
  long out;
  float values[];
};

INLINE struct Partial* partial(const struct Call* c, long row, long split) {
  return (struct Partial*)(c->partials + (row * c->splits + split) * pitch(c->p.value_depth));
}

// `values` has each row's weighted sum of values, a pitch apart.
static void finish_tile(const struct Call* c, const struct Tile* t, long split, const float* values) {
  for (long row = 0; row < t->rows; row++, values += pitch(c->p.value_depth)) {
    if (c->splits == 1) {
      store_row(c, t->out[row], values, t->sum[row]);
      continue;
    }
    struct Partial* result = partial(c, t->first_row + row, split);
    result->max = t->max[row];
    result->sum = t->sum[row];
    result->out = t->out[row];
    for (long at = 0; at < c->p.value_depth; at += LANES) AT(result->values + at) = AT(values + at);
  }
}

// Adds a row's other splits into its first, in a fixed order, and stores it.
static void merge_splits(const struct Call* c, long row) {
  struct Partial* total = partial(c, row, 0);
  for (long split = 1; split < c->splits; split++) {
    const struct Partial* other = partial(c, row, split);
    const vec max = above(splat(total->max), splat(other->max));
    const vec total_weight = weight(splat(total->max), max);
    const vec other_weight = weight(splat(other->max), max);
    total->max = max[0];
    total->sum = total->sum * total_weight[0] + other->sum * other_weight[0];
    for (long at = 0; at < c->p.value_depth; at += LANES)
      AT(total->values + at) = AT(total->values + at) * total_weight + AT(other->values + at) * other_weight;
  }
  store_row(c, total->out, total->values, total->sum);
}
