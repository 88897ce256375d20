// Moves values without looking at them.
#define TILE 64  // the side of the squares that a transpose takes at a time

// Runs `statement` with `Bits` as an integer of `size` bytes.
#define BY_SIZE(size, statement)                      \
  switch (size) {                                     \
    case 1: { typedef char Bits; statement; break; }  \
    case 2: { typedef short Bits; statement; break; } \
    case 4: { typedef int Bits; statement; break; }   \
    default: { typedef long Bits; statement; }        \
  }

OUTLINE void move(long to, long to_stride, long from, long from_stride, long size, long count) {
  if (to_stride == size && from_stride == size) {
    __builtin_memcpy((void*)to, (const void*)from, count * size);
  } else if (to_stride == size && from_stride == 0) {
    BY_SIZE(size, const Bits value = *(const Bits*)from; EACH_VALUE((Bits*)to)[i] = value)
  } else {
    BY_SIZE(size, for (long i = 0; i < count; i++) {
      *(Bits*)(to + i * to_stride) = *(const Bits*)(from + i * from_stride);
    })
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

// `to` is contiguous along its rows, and `from` down its columns. Values as wide as a float move in vectors.
static void transpose_tile(long to, long row_stride, long from, long column_stride, long size, long rows,
                           long columns) {
  long column = 0;
  for (; size == sizeof(float) && column + LANES <= columns; column += LANES) {
    const float* sources[LANES];
    for (long lane = 0; lane < LANES; lane++) sources[lane] = (const float*)(from + (column + lane) * column_stride);
    transpose(sources, 0, rows, (float*)to + column, row_stride / size);
  }
  for (; column < columns; column++)
    move(to + column * size, row_stride, from + column * column_stride, size, size, rows);
}

// A row of the loop that `copy_transposed` makes. Each of its values stands for a whole row of the result.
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
static void copy_transposed(Loop* loop, long axis, long threads) {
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
      if (loop->operands[1].strides[axis] == size) return copy_transposed(loop, axis, threads);
  walk_in_parallel(loop, copy_row, 1, threads);
}
