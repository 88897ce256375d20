// Shared by the GEMM families: sums[M,N] = a[M,K] * b[N,K]^T for each of some batches, in float32. The operands and
// the epilogue (`finish`) are generated functions, so an image's windows are never stored whole. Sizes, blocks and
// threads are run-time values, so one binary serves every task of a form.

// gemm.py fills it. No block of K crosses a multiple of `span`, and `scratch` counts the values of one thread.
struct Problem { long M, N, K, batches, mc, nc, kc, span, pack, batch_parts, row_parts, column_parts, scratch; };

INLINE long block_depth(const struct Problem* p, long k) { return least(p->kc, p->span - k % p->span); }

// Copied rows lie a cache line further apart than they need, so that they do not compete for the same sets.
INLINE long copy_stride(long length) { return ceil_div(length, LINE_VALUES) * LINE_VALUES + LINE_VALUES; }

// The horizontal sum of a vector.
INLINE float total(vec v) {
  union { vec whole; quad parts[LANES / 4]; } split = {v};
  quad sum = split.parts[0];
  UNROLL for (int i = 1; i < LANES / 4; i++) sum += split.parts[i];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Each may write up to a vector too many.
INLINE void copy_floats(float* to, const float* from, long length) {
  long at = 0;
  for (; at + LANES <= length; at += LANES) AT(to + at) = AT(from + at);
  if (at < length) AT(to + at) = load(from + at, first(length - at, 1));
}
INLINE void copy_widened(float* to, const bfloat16* from, long length) {
  long at = 0;
  for (; at + LANES <= length; at += LANES) AT(to + at) = load(from + at, WHOLE);
  if (at < length) AT(to + at) = load(from + at, first(length - at, 1));
}
INLINE void copy_bfloat16(bfloat16* to, const bfloat16* from, long length) {
  __builtin_memcpy(to, from, length * sizeof *to);
}
#define COPY_VALUES(to, from, length) \
  _Generic(*(from), float: copy_floats, \
           bfloat16: _Generic(*(to), float: copy_widened, bfloat16: copy_bfloat16))(to, from, length)

// NAME_span gives `length` values of an operand: in place where they are contiguous and `copy` is off, else in `to`.
// NAME_rows does so for `wanted` rows. Those past `valid` repeat the last, so that edge tiles stay in bounds.
// The operand lies in memory as `Stored`, and the kernel reads it as `Read`. If those differ, it is always copied.
#define DEFINE_OPERAND(name, Stored, Read)                                                                            \
  INLINE const Read* name##_span(const Frame* f, long batch, long across, long start, long length, long copy,         \
                                 Read* to) {                                                                          \
    for (long done = 0, run; done < length; done += run) {                                                            \
      run = name##_run(f, start + done, length - done);                                                               \
      if (name##_inside(f, batch, across, start + done, 0, run)) {                                                    \
        const Stored* from = name##_address(f, batch, across, start + done, 0);                                       \
        if (run == length && !copy && sizeof(Stored) == sizeof(Read)) return (const Read*)from;                       \
        COPY_VALUES(to + done, from, run);                                                                            \
      } else {                                                                                                        \
        for (long step = 0; step < run; step += LANES) {                                                              \
          vec values;                                                                                                 \
          name##_values(f, batch, across, start + done, step, first(run - step, 1), &values);                         \
          store(to + done + step, WHOLE, values);                                                                     \
        }                                                                                                             \
      }                                                                                                               \
    }                                                                                                                 \
    return to;                                                                                                        \
  }                                                                                                                   \
  OUTLINE void name##_rows(const Frame* f, long batch, long top, long valid, long wanted, long start, long length,    \
                           long copy, Read* copies, const Read** rows) {                                              \
    for (long i = 0; i < valid; i++)                                                                                  \
      rows[i] = name##_span(f, batch, top + i, start, length, copy, copies + i * copy_stride(length));                \
    for (long i = valid; i < wanted; i++) rows[i] = rows[valid - 1];                                                  \
  }
DEFINE_OPERAND(a, A_STORED, float)
DEFINE_OPERAND(b, B_STORED, B_READ)

// The epilogue, for a rectangle of the output whose rows of accumulators lie `stride` apart.
// It may read a vector past the end of each.
OUTLINE void finish_block(const Frame* f, long batch, long top, long height, long left, long width, const float* sums,
                          long stride) {
  for (long i = top; i < top + height; i++, sums += stride)
    for (long done = 0, run; done < width; done += run) {
      long step = 0;
      for (run = finish_run(f, left + done, width - done); step + LANES <= run; step += LANES) {
        vec values = AT(sums + done + step);
        finish(f, batch, i, left + done, step, ALL, &values);
      }
      if (step < run) {
        vec values = AT(sums + done + step);
        finish(f, batch, i, left + done, step, first(run - step, 1), &values);
      }
    }
}

// A thread's share of one batch. Each family defines `compute`, which multiplies it, and `prepare`, which packs one
// of `parts` shares of that batch's b in advance.
struct Job { const Frame* f; const struct Problem* p; float *scratch, *packed; long batch, row_part, column_part; };
static void compute(struct Job job);
static void prepare(struct Job job, long part, long parts);

// Arguments: the problem, whether to prepare, scratch, the packed b, and the frame.
// Each thread owns a rectangle of the output, so threads never wait for each other.
void kernel(void** arguments) {
#ifdef FIXED
  static const struct Problem fixed = {FIXED}, *const p = &fixed;
#else
  const struct Problem* p = arguments[0];
#endif
  const Frame frame = FRAME((arguments + 4));
  const long in_batch = p->row_parts * p->column_parts, parts = p->batch_parts * in_batch;
#pragma omp parallel for num_threads(parts) schedule(static, 1) if (parts > 1)
  for (long part = 0; part < parts; part++) {
    const struct Range batches = share(p->batches, 1, part / in_batch, p->batch_parts);
    for (long batch = batches.begin; batch < batches.end; batch++) {
      const struct Job job = {&frame, p, (float*)arguments[2] + part * p->scratch, arguments[3], batch,
                              part % in_batch / p->column_parts, part % p->column_parts};
      if (*(const char*)arguments[1]) prepare(job, part % in_batch, in_batch);
      else compute(job);
    }
  }
}
