// Converts between types as PyTorch does, and reads an operand's values in the type that an operation needs.
typedef union { float real; unsigned bits; } Single;

#define SINGLE_INFINITY 0x7F800000u
#define HALF_INFINITY 0x7C00u
#define HALF_REBIAS ((127u - 15) << 23)  // between the exponents of float32 and float16

INLINE int is_real(long type) {
  return type == TYPE_FLOAT16 || type == TYPE_BFLOAT16 || type == TYPE_FLOAT32 || type == TYPE_FLOAT64;
}

INLINE float from_bfloat16(unsigned bits) { return (Single){.bits = bits << 16}.real; }

// Both 16-bit types round to the nearest value, and ties to the even one.
INLINE unsigned to_bfloat16(float value) {
  const unsigned bits = (Single){value}.bits;
  return (value != value ? 0x7FC00000u : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE float from_float16(unsigned bits) {
  const unsigned magnitude = bits & 0x7FFF;
  unsigned wide = (magnitude << 13) + HALF_REBIAS;
  if (magnitude >= HALF_INFINITY) wide |= SINGLE_INFINITY;
  if (magnitude < 0x400) wide = (Single){(int)magnitude * 0x1p-24f}.bits;
  return (Single){.bits = wide | (bits & 0x8000) << 16}.real;
}

INLINE unsigned to_float16(float value) {
  const float magnitude = __builtin_fabsf(value);
  const unsigned bits = (Single){magnitude}.bits;
  unsigned narrow = (bits - HALF_REBIAS + 0xFFF + (bits >> 13 & 1)) >> 13;
  // Beside 0.5, float32 has the spacing of float16's subnormal numbers.
  if (magnitude < 0x1p-14f) narrow = (Single){magnitude + 0.5f}.bits - (Single){0.5f}.bits;
  if (magnitude >= 0x1p16f) narrow = HALF_INFINITY;
  if (value != value) narrow = HALF_INFINITY | 0x200;
  return narrow | ((Single){value}.bits >> 16 & 0x8000);
}

#define MAP(To, From, expression)          \
  EACH_VALUE {                             \
    const From x = ((const From*)from)[i]; \
    ((To*)to)[i] = expression;             \
  }                                        \
  return

// Every conversion goes through int64, float32 or float64. This gives the one that holds all of a type's values.
INLINE long wide_type(long type) {
  if (type == TYPE_FLOAT64) return type;
  return is_real(type) ? TYPE_FLOAT32 : TYPE_INT64;
}

OUTLINE void widen(void* to, const void* from, long type, long count) {
  switch (type) {
    case TYPE_BOOL: MAP(long, unsigned char, x != 0);
    case TYPE_UINT8: MAP(long, unsigned char, x);
    case TYPE_INT8: MAP(long, signed char, x);
    case TYPE_INT16: MAP(long, short, x);
    case TYPE_INT32: MAP(long, int, x);
    case TYPE_FLOAT16: MAP(float, unsigned short, from_float16(x));
    case TYPE_BFLOAT16: MAP(float, unsigned short, from_bfloat16(x));
  }
}

// `Whole` is the integer that a value passes through on its way to 8 or 16 bits.
#define NARROW(From, Whole)                      \
  switch (to_type) {                             \
    case TYPE_BOOL: MAP(char, From, x != 0);     \
    case TYPE_UINT8: MAP(char, From, (long)x);   \
    case TYPE_INT8: MAP(char, From, (Whole)x);   \
    case TYPE_INT16: MAP(short, From, (Whole)x); \
    case TYPE_INT32: MAP(int, From, x);          \
    case TYPE_INT64: MAP(long, From, x);         \
    case TYPE_FLOAT32: MAP(float, From, x);      \
    default: MAP(double, From, x);               \
  }

OUTLINE void narrow(void* to, long to_type, const void* from, long from_type, long count) {
  if (to_type == TYPE_FLOAT16 || to_type == TYPE_BFLOAT16) {
    Block singles;
    if (from_type != TYPE_FLOAT32) {
      narrow(&singles, TYPE_FLOAT32, from, from_type, count);
      from = &singles;
    }
    if (to_type == TYPE_FLOAT16) { MAP(short, float, to_float16(x)); }
    MAP(short, float, to_bfloat16(x));
  }
  if (from_type == TYPE_INT64) NARROW(long, long)
  if (from_type == TYPE_FLOAT32) NARROW(float, int)
  NARROW(double, int)
}

// Converts up to a block of contiguous values to another type.
OUTLINE void convert(void* to, long to_type, const void* from, long from_type, long count) {
  const long wide = wide_type(from_type);
  if (from_type == wide) return narrow(to, to_type, from, wide, count);
  if (to_type == wide) return widen(to, from, from_type, count);
  Block widened;
  widen(&widened, from, from_type, count);
  narrow(to, to_type, &widened, wide, count);
}

typedef struct { Block blocks[3]; } Room;  // for an operand's values as they lie, rounded, and as they are wanted

// Up to a block of a row's values from the `first` on, contiguous and of the `wanted` type.
OUTLINE const void* read_block(const Loop* loop, const long* at, long k, long first, long count, long wanted,
                               Room* room) {
  const Operand* operand = &loop->operands[k];
  const long stride = last_stride(loop, k);
  const long start = at[k] + first * stride;
  const long distinct = stride ? count : 1;
  const void* values = (const void*)start;
  long type = operand->type;
  if (type == TYPE_POSITION) {
    for (long i = 0; i < distinct; i++) room->blocks[0].integers[i] = start + i * stride;
    values = &room->blocks[0];
    type = TYPE_INT64;
  } else if (distinct > 1 && stride != size_of(type)) {
    move((long)&room->blocks[0], size_of(type), start, stride, size_of(type), count);
    values = &room->blocks[0];
  }
  if (type != operand->common_type) {
    convert(&room->blocks[1], operand->common_type, values, type, distinct);
    values = &room->blocks[1];
  }
  if (operand->common_type != wanted) {
    convert(&room->blocks[2], wanted, values, operand->common_type, distinct);
    values = &room->blocks[2];
  }
  if (distinct == count) return values;
  move((long)&room->blocks[0], size_of(wanted), (long)values, 0, size_of(wanted), count);
  return &room->blocks[0];
}

// Stores up to a block of contiguous values in a row of the written operand, from the `first` on.
OUTLINE void write_block(const Loop* loop, const long* at, long first, long count, const void* values, long type) {
  const long to_type = loop->operands[0].type;
  const long size = size_of(to_type);
  const long stride = last_stride(loop, 0);
  const long start = at[0] + first * stride;
  Block converted;
  if (type != to_type) {
    if (stride == size) return convert((void*)start, to_type, values, type, count);
    convert(&converted, to_type, values, type, count);
    values = &converted;
  }
  move(start, stride, (long)values, size, size, count);
}

// Runs through a row of `length` values, a block of `count` from the `first` on at a time.
#define EACH_BLOCK for (long first = 0, count; (count = least(BLOCK, length - first)) > 0; first += BLOCK)
