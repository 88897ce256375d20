// Moves values without looking at them.
#define TILE 64  // the side of the squares that a transpose takes at a time

// Runs `statement` with `Bits` as an integer of `size` bytes.
#define BY_SIZE(size, statement)                     \
  switch (size) {                                    \
    case 1: { typedef char Bits; statement; break; } \
    case 2: { typedef short Bits; statement; break; } \
    case 4: { typedef int Bits; statement; break; }  \
    default: { typedef long Bits; statement; }       \
  }

typedef int Quad __attribute__((vector_size(16), aligned(4)));

OUTLINE void move(long to, long to_stride, long from, long from_stride, long size, long count) {
  if (to_stride == size && from_stride == size) {
    __builtin_memcpy((void*)to, (const void*)from, count * size);
  } else if (to_stride == size && from_stride == 0) {
    BY_SIZE(size, const Bits value = *(const Bits*)from; EACH_VALUE((Bits*)to)[i] = value)
  } else {
    BY_SIZE(size, for (long i = 0; i < count; i++) *(Bits*)(to + i * to_stride) = *(const Bits*)(from + i * from_stride))
  }
}

static void copy_row(const Loop* loop, const long* at, long count) {
  move(at[0], last_stride(loop, 0), at[1], last_stride(loop, 1), size_of(loop->operands[0].type), count);
}

// Whether a copy would write each value onto itself, as when a result shares its argument's buffer.
static int copies_onto_itself(const Loop* loop) {
  const Operand* to = &loop->operands[0];
  const Operand* from = &loop->operands[1];
  for (long axis = 0; axis < loop->rank; axis++)
    if (loop->shape[axis] > 1 && to->strides[axis] != from->strides[axis]) return 0;
  return to->start == from->start;
}

INLINE void transpose_quads(long to, long to_stride, long from, long from_stride) {
  const Quad a = *(const Quad*)from;
  const Quad b = *(const Quad*)(from + from_stride);
  const Quad c = *(const Quad*)(from + 2 * from_stride);
  const Quad d = *(const Quad*)(from + 3 * from_stride);
  const Quad ab_low = {a[0], b[0], a[1], b[1]};
  const Quad cd_low = {c[0], d[0], c[1], d[1]};
  const Quad ab_high = {a[2], b[2], a[3], b[3]};
  const Quad cd_high = {c[2], d[2], c[3], d[3]};
  *(Quad*)to = (Quad){ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
  *(Quad*)(to + to_stride) = (Quad){ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
  *(Quad*)(to + 2 * to_stride) = (Quad){ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
  *(Quad*)(to + 3 * to_stride) = (Quad){ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
}

// `to` is contiguous along its rows, and `from` down its columns.
static void transpose_tile(long to, long row_stride, long from, long column_stride, long size, long rows, long columns) {
  const long quad_rows = size == sizeof(int) ? rows / 4 * 4 : 0;
  const long quad_columns = size == sizeof(int) ? columns / 4 * 4 : 0;
  for (long row = 0; row < quad_rows; row += 4)
    for (long column = 0; column < quad_columns; column += 4)
      transpose_quads(to + row * row_stride + column * size, row_stride, from + column * column_stride + row * size,
                      column_stride);
  for (long row = quad_rows; row < rows; row++)
    move(to + row * row_stride, size, from + row * size, column_stride, size, quad_columns);
  for (long column = quad_columns; column < columns; column++)
    move(to + column * size, row_stride, from + column * column_stride, size, size, rows);
}

// A row of the loop that `transpose` makes. Each of its values stands for a whole row of the result.
static void transpose_rows(const Loop* loop, const long* at, long count) {
  const long size = size_of(loop->operands[0].type);
  const long row_stride = last_stride(loop, 0);
  const long columns = loop->shape[loop->rank];
  const long column_stride = loop->operands[1].strides[loop->rank];
  for (long row = 0; row < count; row += TILE)
    for (long column = 0; column < columns; column += TILE)
      transpose_tile(at[0] + row * row_stride + column * size, row_stride, at[1] + column * column_stride + row * size,
                     column_stride, size, least(TILE, count - row), least(TILE, columns - column));
}

// `axis` is the one along which the source is contiguous. The last axis is left to `transpose_rows`.
static void transpose(Loop* loop, long axis, long threads) {
  loop->rank--;
  swap_axes(loop, axis, loop->rank - 1);
  walk_in_parallel(loop, transpose_rows, 1, threads);
}

// Copies between operands of one type.
static void copy(Loop* loop, long threads) {
  if (copies_onto_itself(loop)) return;
  const long size = size_of(loop->operands[0].type);
  if (last_stride(loop, 0) == size && last_stride(loop, 1) > size)
    for (long axis = 0; axis < loop->rank - 1; axis++)
      if (loop->operands[1].strides[axis] == size) return transpose(loop, axis, threads);
  walk_in_parallel(loop, copy_row, 1, threads);
}
