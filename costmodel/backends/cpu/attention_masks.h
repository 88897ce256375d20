// Finds the keys that a tile's rows can see, and reads the mask. MASK_BYTES is 0 without a mask, 1 for bool, 2 for
// bfloat16 and 4 for float32.
#define SEGMENT 16     // keys, which a mask hides or leaves alone together
#define CAUSAL_STEP 8  // keys. A causal tile's last ones are rounded up to whole micro-kernels

// The bits of a mask's value that hides a key, and of one that leaves its score alone.
#if MASK_BYTES == 4
typedef unsigned mask_bits;
#define HIDING_BITS 0xFF800000
#define NEUTRAL_BITS 0
#elif MASK_BYTES == 2
typedef unsigned short mask_bits;
#define HIDING_BITS 0xFF80
#define NEUTRAL_BITS 0
#else
typedef unsigned char mask_bits;
#define HIDING_BITS 0
#define NEUTRAL_BITS 1
#endif

// A segment of a mask's row is so many pieces, each of which fits a register.
#define PIECE_BYTES (SEGMENT * sizeof(mask_bits) < sizeof(vec) ? SEGMENT * sizeof(mask_bits) : sizeof(vec))
#define PIECES (SEGMENT * sizeof(mask_bits) / PIECE_BYTES)
typedef mask_bits piece __attribute__((vector_size(PIECE_BYTES), aligned(1), may_alias));
typedef unsigned long piece_words __attribute__((vector_size(PIECE_BYTES)));

// A tile's part of a block of keys.
struct Visible {
  long begin, end;
  unsigned masked;  // a bit for each segment from `begin` on, set where the mask changes some score
};
_Static_assert(KEY_BLOCK % SEGMENT == 0 && KEY_BLOCK / SEGMENT <= 32, "each segment needs a bit");

// A segment of the mask's row at `offset`, in place or in `gathered`. Values past `count` are arbitrary.
INLINE const mask_bits* mask_segment(const struct Call* c, long offset, long key, long count, mask_bits* gathered) {
  const long step = c->p.mask.column;
  const mask_bits* from = (const mask_bits*)c->mask + offset + key * step;
  if (step == 1 && offset + key + SEGMENT <= c->p.mask_size) return from;
  for (long i = 0; i < SEGMENT; i++) gathered[i] = from[least(i, count - 1) * step];
  return gathered;
}

// What a vector of the mask adds to the scores.
INLINE vec mask_addend(const mask_bits* from) {
#if MASK_BYTES == 4
  typedef float any_vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
  return *(const any_vec*)from;
#elif MASK_BYTES == 2
  return widened((const halves*)from);
#else
  typedef int word __attribute__((aligned(1), may_alias));
  ivec words = {0};
  UNROLL for (int i = 0; i < LANES; i++) words[i] = ((const word*)from)[i / 4];
  const ivec bytes = (words >> (LANE.all & 3) * 8) & 0xFF;
  return choose(bytes == 0, splat(-INFINITE), splat(0));
#endif
}

// Whether any of a segment's first `count` values has a bit set.
INLINE int any_set(const piece segment[PIECES], long count) {
  static const mask_bits ones_then_zeros[2 * SEGMENT] = {[0 ... SEGMENT - 1] = (mask_bits)-1};
  const piece* counted = (const piece*)(ones_then_zeros + SEGMENT - count);
  piece_words words = {0};
  UNROLL for (int i = 0; i < PIECES; i++) words |= (piece_words)(segment[i] & counted[i]);
  unsigned long bits = 0;
  UNROLL for (int i = 0; i < PIECE_BYTES / sizeof(long); i++) bits |= words[i];
  return bits != 0;
}

enum Effect { HIDES_ALL, CHANGES_SOME, CHANGES_NONE };

INLINE enum Effect mask_effect(const struct Call* c, const struct Tile* t, long key, long count) {
  piece showing[PIECES] = {0};
  piece changing[PIECES] = {0};
  for (long row = 0; row < t->mask_rows; row++) {
    mask_bits gathered[SEGMENT];
    const piece* pieces = (const piece*)mask_segment(c, t->distinct_masks[row], key, count, gathered);
    UNROLL for (int i = 0; i < PIECES; i++) {
      showing[i] |= pieces[i] ^ HIDING_BITS;
      changing[i] |= pieces[i] ^ NEUTRAL_BITS;
    }
  }
  if (!any_set(changing, count)) return CHANGES_NONE;
  return any_set(showing, count) ? CHANGES_SOME : HIDES_ALL;
}

// The block of keys from `start`, without those at either end that are hidden from all the tile's rows.
static struct Visible visible_keys(const struct Call* c, const struct Tile* t, long start) {
  long end = least(start + KEY_BLOCK, c->p.keys);
  if (c->p.causal) end = least(end, round_up(t->first_query + t->query[t->rows - 1] + 1, CAUSAL_STEP));
  if (!MASK_BYTES) return (struct Visible){start, end, 0};
  struct Visible visible = {start, start, 0};
  for (long key = start; key < end; key += SEGMENT) {
    const long count = least(SEGMENT, end - key);
    const enum Effect effect = mask_effect(c, t, key, count);
    if (effect == HIDES_ALL && key == visible.begin) {
      visible.begin += SEGMENT;
      continue;
    }
    if (effect != CHANGES_NONE) visible.masked |= 1u << (key - visible.begin) / SEGMENT;
    if (effect != HIDES_ALL) visible.end = key + count;
  }
  return visible;
}
