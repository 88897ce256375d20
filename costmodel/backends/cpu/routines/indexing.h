// Reads or writes at positions that tensors of indices give. A check of those indices runs first.
#define FIRST_INDEX 2  // among a gather's or a scatter's operands

INLINE long index_at(const Loop* loop, const long* at, long k, long i) {
  const long address = at[k] + i * last_stride(loop, k);
  return loop->operands[k].type == TYPE_INT64 ? *(const long*)address : *(const int*)address;
}

// Its operands are the indices, and the lowest that is allowed.
static void check_row(const Loop* loop, const long* at, long count) {
  const long lowest = index_at(loop, at, 1, 0);
  for (long i = 0; i < count; i++) {
    const long index = index_at(loop, at, 0, i);
    if (index < lowest || index >= loop->operands[0].bound) *loop->fault = 1;
  }
}

// In values. A negative index counts from the end.
INLINE long indexed_offset(const Loop* loop, const long* at, long i) {
  long offset = 0;
  for (long k = FIRST_INDEX; k < loop->operand_count; k++) {
    const long index = index_at(loop, at, k, i);
    offset += (index < 0 ? index + loop->operands[k].bound : index) * loop->operands[k].scale;
  }
  return offset;
}

// The indices shift the source of a gather, and the destination of a scatter.
static void indexed_row(const Loop* loop, const long* at, long count) {
  const long size = size_of(loop->operands[0].type);
  const long to_scale = loop->operation == OPERATION_SCATTER ? size : 0;
  const long from_scale = size - to_scale;
  const long to_stride = last_stride(loop, 0);
  const long from_stride = last_stride(loop, 1);
  int indices_vary = 0;
  for (long k = FIRST_INDEX; k < loop->operand_count; k++) indices_vary |= last_stride(loop, k) != 0;
  if (!indices_vary) {
    const long offset = indexed_offset(loop, at, 0);
    return move(at[0] + offset * to_scale, to_stride, at[1] + offset * from_scale, from_stride, size, count);
  }
  for (long i = 0; i < count; i++) {
    const long offset = indexed_offset(loop, at, i);
    const long to = at[0] + i * to_stride + offset * to_scale;
    const long from = at[1] + i * from_stride + offset * from_scale;
    BY_SIZE(size, *(Bits*)to = *(const Bits*)from)
  }
}
