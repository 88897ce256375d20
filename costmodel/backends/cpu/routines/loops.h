// A loop nest over strided operands, and the walk through its rows.
// graphs/routines/loops.py defines the limits and the codes of types, operations and places.
#define EACH_VALUE _Pragma("omp simd") for (long i = 0; i < count; i++)

#define BLOCK 256  // values that are converted and computed at a time, so that they stay in the L1 cache

typedef union {
  long integers[BLOCK];
  double reals[BLOCK];
} __attribute__((aligned(64))) Block;

typedef struct {
  long start;              // the first value's address; for TYPE_POSITION, that value itself
  long type;
  long common_type;        // it is rounded to this before it is used
  long bound;              // for an index, the size of the axis that it indexes
  long scale;              // and that axis's stride
  long strides[MAX_AXES];  // in bytes
} Operand;

// The first operand is the one that is written.
typedef struct {
  long operation;
  long rank;
  long operand_count;
  long shape[MAX_AXES];
  Operand operands[MAX_OPERANDS];
  int* fault;
} Loop;

// Handles `count` values along the last axis. `at` has the address of each operand's first.
typedef void Row(const Loop* loop, const long* at, long count);

INLINE long size_of(long type) {
  static const char sizes[] = {TYPE_SIZES};
  return sizes[type];
}

INLINE long last_stride(const Loop* loop, long operand) { return loop->operands[operand].strides[loop->rank - 1]; }

static long volume(const Loop* loop) {
  long values = 1;
  for (long axis = 0; axis < loop->rank; axis++) values *= loop->shape[axis];
  return values;
}

// Fills in a loop from `words`, and returns the words after it.
static const long* read_loop(Loop* loop, const long* words, void* const* buffers) {
  loop->operation = *words++;
  loop->rank = *words++;
  loop->operand_count = *words++;
  for (long axis = 0; axis < loop->rank; axis++) loop->shape[axis] = *words++;
  for (long k = 0; k < loop->operand_count; k++) {
    Operand* operand = &loop->operands[k];
    const long place = *words++;
    const long* offset = words++;
    operand->type = *words++;
    operand->common_type = *words++;
    operand->bound = *words++;
    operand->scale = *words++;
    const long size = size_of(operand->type);
    for (long axis = 0; axis < loop->rank; axis++) operand->strides[axis] = *words++ * size;
    if (operand->type == TYPE_POSITION) operand->start = *offset;
    else if (place == IN_WORDS) operand->start = (long)offset;
    else operand->start = (long)buffers[place] + *offset * size;
  }
  return words;
}

OUTLINE void swap_axes(Loop* loop, long a, long b) {
  const long size = loop->shape[a];
  loop->shape[a] = loop->shape[b];
  loop->shape[b] = size;
  for (long k = 0; k < loop->operand_count; k++) {
    long* strides = loop->operands[k].strides;
    const long stride = strides[a];
    strides[a] = strides[b];
    strides[b] = stride;
  }
}

// Orders the axes as the written operand lies in memory.
static void sort_axes(Loop* loop) {
  const long* strides = loop->operands[0].strides;
  for (long axis = 1; axis < loop->rank; axis++)
    for (long a = axis; a > 0 && strides[a - 1] < strides[a]; a--) swap_axes(loop, a - 1, a);
}

static int are_one_run(const Loop* loop, long outer, long inner) {
  for (long k = 0; k < loop->operand_count; k++) {
    const long* strides = loop->operands[k].strides;
    if (strides[outer] != strides[inner] * loop->shape[inner]) return 0;
  }
  return 1;
}

// Makes rows as long as it can, and keeps the order in which values are visited.
static void merge_axes(Loop* loop) {
  long last = 0;
  for (long axis = 1; axis < loop->rank; axis++) {
    if (loop->shape[axis] == 1) continue;
    if (loop->shape[last] == 1 || are_one_run(loop, last, axis)) loop->shape[axis] *= loop->shape[last];
    else last++;
    swap_axes(loop, last, axis);
  }
  loop->rank = last + 1;
}

// Visits the values from `begin` to `end`, counted in the loop's order.
OUTLINE void walk(const Loop* loop, Row* row, long begin, long end) {
  const long last = loop->rank - 1;
  long position[MAX_AXES];
  long at[MAX_OPERANDS];
  for (long axis = last, rest = begin; axis >= 0; axis--) {
    position[axis] = rest % loop->shape[axis];
    rest /= loop->shape[axis];
  }
  while (begin < end) {
    for (long k = 0; k < loop->operand_count; k++) {
      at[k] = loop->operands[k].start;
      for (long axis = 0; axis <= last; axis++) at[k] += position[axis] * loop->operands[k].strides[axis];
    }
    const long count = least(end - begin, loop->shape[last] - position[last]);
    row(loop, at, count);
    begin += count;
    position[last] = 0;
    for (long axis = last - 1; axis >= 0 && ++position[axis] == loop->shape[axis]; axis--) position[axis] = 0;
  }
}

// Visits all values. Each thread takes a whole number of runs of `grain` values.
OUTLINE void walk_in_parallel(const Loop* loop, Row* row, long grain, long threads) {
  const long values = volume(loop);
  if (threads == 1) return walk(loop, row, 0, values);
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (long part = 0; part < threads; part++) {
    const struct Range mine = share(values, grain, part, threads);
    walk(loop, row, mine.begin, mine.end);
  }
}
