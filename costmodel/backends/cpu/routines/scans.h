// Operations whose result depends on several values of their operand.

// It needs whole rows. Reals are summed in float64, as in PyTorch.
static void cumulative_sum_row(const Loop* loop, const long* at, long length) {
  const long type = is_real(loop->operands[0].type) ? TYPE_FLOAT64 : TYPE_INT64;
  long integer = 0;
  double real = 0;
  Room room;
  Block sums;
  EACH_BLOCK {
    const void* values = read_block(loop, at, 1, first, count, type, &room);
    if (type == TYPE_INT64)
      for (long i = 0; i < count; i++) sums.integers[i] = integer += ((const long*)values)[i];
    else
      for (long i = 0; i < count; i++) sums.reals[i] = real += ((const double*)values)[i];
    write_block(loop, at, first, count, &sums, type);
  }
}

// The first of equal values wins, and a NaN beats any number.
#define FIND_EXTREME(Number, type)                                                \
  Number best = 0;                                                                \
  EACH_BLOCK {                                                                    \
    const Number* values = read_block(loop, at, 1, first, count, type, &room);    \
    for (long i = 0; i < count && best == best; i++)                              \
      if (first + i == 0 || !(largest ? values[i] <= best : values[i] >= best)) { \
        best = values[i];                                                         \
        *(long*)at[0] = first + i;                                                \
      }                                                                           \
  }

// It needs whole rows, and writes one position for each.
static void extreme_row(const Loop* loop, const long* at, long length) {
  const int largest = loop->operation == OPERATION_ARGMAX;
  Room room;
  if (is_real(loop->operands[1].type)) {
    FIND_EXTREME(double, TYPE_FLOAT64)
  } else {
    FIND_EXTREME(long, TYPE_INT64)
  }
}

// Combines each value into the result, whose stride is 0 along the reduced axes. A sum is of int64, the rest of bytes.
static void reduce_row(const Loop* loop, const long* at, long length) {
  const long stride = last_stride(loop, 0);
  Room room;
  EACH_BLOCK {
    const long* values = read_block(loop, at, 1, first, count, TYPE_INT64, &room);
    for (long i = 0; i < count; i++) {
      const long to = at[0] + (first + i) * stride;
      if (loop->operation == OPERATION_SUM) *(long*)to += values[i];
      else if (values[i] == (loop->operation == OPERATION_ANY)) *(char*)to = values[i];
    }
  }
}
