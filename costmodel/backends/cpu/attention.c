// Fused attention: softmax(scale * q k^T + mask) v, by an online softmax over blocks of keys, so that the scores of
// only one block exist at a time. This file shares the work out. Every size and stride is a run-time value.
#include "transpose.h"
#include "attention.h"
#include "attention_masks.h"
#include "attention_prefill.h"
#include "attention_decode.h"

// Work is counted in FMAs of vectors.
#define MIN_THREAD_WORK 8192  // less does not repay waking a thread
#define MIN_CLAIM_WORK 32768  // a thread claims jobs until it has this much, since threads contend for the counter
#define MIN_ROWS_OF_WORK 4    // reading a key and its value takes as long as the FMAs of about so many rows

// Into how many parts each row's keys are split, where there are too few key heads to keep the threads even.
INLINE long key_splits(const struct Call* c, long heads, long threads) {
  if (c->rows > TILE_ROWS) return 1;
  const long limit = least(MAX_SHARES * threads / heads, c->p.keys / KEY_BLOCK);
  long splits = 1;
  while (splits < limit && heads * splits % threads) splits++;
  return splits;
}

// Into how many blocks each key head's rows are cut. Large blocks reuse the keys, and many keep the threads even.
INLINE long row_blocks(const struct Call* c, long heads, long threads) {
  const long tiles = ceil_div(c->rows, TILE_ROWS);
  const long for_threads = threads > 1 ? ceil_div(MAX_SHARES * threads, heads) : 1;
  return least(tiles, most(ceil_div(tiles, BLOCK_TILES), for_threads));
}

// Under a causal mask later rows take longer. They go first, so that the last jobs of all are short.
static void run_job(const struct Call* c, long number, long blocks, float* scratch) {
  const struct Problem* p = &c->p;
  const long head = number / (c->splits * blocks);
  const long block = blocks - 1 - number / c->splits % blocks;
  const struct Job job = {
      .head = head,
      .rows = share(c->rows, TILE_ROWS, block, blocks),
      .split = number % c->splits,
      .k = c->k + row_offset(&p->k, head / p->key_heads, head % p->key_heads, 0),
      .v = c->v + row_offset(&p->v, head / p->key_heads, head % p->key_heads, 0),
      .scratch = scratch,
  };
  if (suits_decoding(c)) decode(c, &job);
  else prefill(c, &job);
}

// Arguments: the problem, scratch, a fault flag that it never sets, the output, q, k, v, and any mask.
void kernel(void** arguments) {
  const struct Problem* p = arguments[0];
  float* scratch = arguments[1];
  if (!p->batches || !p->heads || !p->queries) return;
  struct Call c = {
      .p = *p,
      .out = arguments[3],
      .q = arguments[4],
      .k = arguments[5],
      .v = arguments[6],
      .mask = MASK_BYTES ? arguments[7] : 0,
      .scale = p->has_scale ? p->scale.value : 1 / __builtin_sqrt(p->depth),
      .group = p->heads / p->key_heads,
      .rows = p->heads / p->key_heads * p->queries,
      .partials = scratch + p->threads * p->thread_values,
  };
  const long heads = p->batches * p->key_heads;
  const long work = heads * most(c.rows, MIN_ROWS_OF_WORK) * p->keys * ceil_div(p->depth + p->value_depth, LANES);
  long threads = most(1, least(p->threads, work / MIN_THREAD_WORK));
  c.splits = key_splits(&c, heads, threads);
  const long blocks = row_blocks(&c, heads, threads);
  const long jobs = heads * blocks * c.splits;
  threads = least(threads, jobs);

  if (threads == 1) {  // even a team of one costs OpenMP a system call
    for (long number = 0; number < jobs; number++) run_job(&c, number, blocks, scratch);
    return;
  }
  const long claim = least(ceil_div(jobs, threads), ceil_div(MIN_CLAIM_WORK * jobs, work));
  long claimed = threads * claim;
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (long thread = 0; thread < threads; thread++)
    for (long first = thread * claim; first < jobs; first = __atomic_fetch_add(&claimed, claim, __ATOMIC_RELAXED))
      for (long number = first; number < least(jobs, first + claim); number++)
        run_job(&c, number, blocks, scratch + thread * p->thread_values);

  if (c.splits > 1)
    for (long row = 0; row < heads * c.rows; row++) merge_splits(&c, row);
}
