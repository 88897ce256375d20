// Operations on each value. Integers are computed in int64 and reals in float64, and then rounded to the result's type.
// That gives what the narrower arithmetic would, since integers wrap and float64 has over twice float32's digits.
#define COMPUTE(To, expression)                        \
  EACH_VALUE {                                         \
    const __typeof__(*left) a = left[i], b = right[i]; \
    ((To*)to)[i] = expression;                         \
  }                                                    \
  return

#define SHARED_CASES(Number)                                        \
  case OPERATION_ADD: COMPUTE(Number, a + b);                       \
  case OPERATION_SUBTRACT: COMPUTE(Number, a - b);                  \
  case OPERATION_MULTIPLY: COMPUTE(Number, a * b);                  \
  case OPERATION_MINIMUM: COMPUTE(Number, a != a || a < b ? a : b); \
  case OPERATION_MAXIMUM: COMPUTE(Number, a != a || a > b ? a : b); \
  case OPERATION_NEGATE: COMPUTE(Number, -a);                       \
  case OPERATION_EQUAL: COMPUTE(char, a == b);                      \
  case OPERATION_UNEQUAL: COMPUTE(char, a != b);                    \
  case OPERATION_LESS: COMPUTE(char, a < b);                        \
  case OPERATION_AT_MOST: COMPUTE(char, a <= b);

INLINE int compares(long operation) {
  return operation == OPERATION_EQUAL || operation == OPERATION_UNEQUAL || operation == OPERATION_LESS ||
         operation == OPERATION_AT_MOST;
}

static long divided(long operation, long a, long b, int* fault) {
  if (b == 0) return *fault = 1;
  const long quotient = b == -1 ? -a : a / b;  // dividing the lowest integer by -1 would trap
  const long remainder = a - quotient * b;
  const int rounded_up = remainder != 0 && (remainder < 0) != (b < 0);
  if (operation == OPERATION_REMAINDER) return rounded_up ? remainder + b : remainder;
  return operation == OPERATION_FLOOR_DIVIDE ? quotient - rounded_up : quotient;
}

OUTLINE void compute_integers(long operation, void* to, const long* left, const long* right, long count, int* fault) {
  switch (operation) {
    SHARED_CASES(long)
    case OPERATION_ABSOLUTE: COMPUTE(long, a < 0 ? -a : a);
    case OPERATION_AND: COMPUTE(long, a & b);
    case OPERATION_OR: COMPUTE(long, a | b);
    case OPERATION_XOR: COMPUTE(long, a ^ b);
  }
  for (long i = 0; i < count; i++) ((long*)to)[i] = divided(operation, left[i], right[i], fault);
}

OUTLINE void compute_reals(long operation, void* to, const double* left, const double* right, long count) {
  switch (operation) {
    SHARED_CASES(double)
    case OPERATION_ABSOLUTE: COMPUTE(double, __builtin_fabs(a));
    case OPERATION_DIVIDE: COMPUTE(double, a / b);
    case OPERATION_SINE: COMPUTE(double, __builtin_sin(a));
    case OPERATION_COSINE: COMPUTE(double, __builtin_cos(a));
    case OPERATION_LOGARITHM: COMPUTE(double, __builtin_log(a));
  }
}

// Masks are large, so these two are not widened.
OUTLINE void compute_bools(long operation, void* to, const char* left, const char* right, long count) {
  switch (operation) {
    case OPERATION_AND: COMPUTE(char, (a != 0) & (b != 0));
    case OPERATION_OR: COMPUTE(char, (a | b) != 0);
  }
}

static long computing_type(const Loop* loop) {
  const long common = loop->operands[1].common_type;
  if (common == TYPE_BOOL && (loop->operation == OPERATION_AND || loop->operation == OPERATION_OR)) return common;
  return is_real(common) ? TYPE_FLOAT64 : TYPE_INT64;
}

static void compute_row(const Loop* loop, const long* at, long length) {
  const long type = computing_type(loop);
  Room rooms[2];
  Block results;
  EACH_BLOCK {
    const void* left = read_block(loop, at, 1, first, count, type, &rooms[0]);
    const void* right = loop->operand_count > 2 ? read_block(loop, at, 2, first, count, type, &rooms[1]) : left;
    if (type == TYPE_BOOL) compute_bools(loop->operation, &results, left, right, count);
    else if (type == TYPE_INT64) compute_integers(loop->operation, &results, left, right, count, loop->fault);
    else compute_reals(loop->operation, &results, left, right, count);
    write_block(loop, at, first, count, &results, compares(loop->operation) ? TYPE_BOOL : type);
  }
}

static void convert_row(const Loop* loop, const long* at, long length) {
  const long type = loop->operands[1].common_type;
  Room room;
  EACH_BLOCK write_block(loop, at, first, count, read_block(loop, at, 1, first, count, type, &room), type);
}

static void select_row(const Loop* loop, const long* at, long length) {
  const long type = loop->operands[0].type;
  Room rooms[3];
  Block results;
  EACH_BLOCK {
    const char* tests = read_block(loop, at, 1, first, count, TYPE_BOOL, &rooms[0]);
    const void* left = read_block(loop, at, 2, first, count, type, &rooms[1]);
    const void* right = read_block(loop, at, 3, first, count, type, &rooms[2]);
    BY_SIZE(size_of(type), EACH_VALUE {
      const Bits a = ((const Bits*)left)[i];
      const Bits b = ((const Bits*)right)[i];
      ((Bits*)&results)[i] = tests[i] ? a : b;
    })
    write_block(loop, at, first, count, &results, type);
  }
}
