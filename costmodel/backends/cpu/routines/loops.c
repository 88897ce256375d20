// Runs some loops, one after another, and stops at the first that finds a fault.
#include "loops.h"
#include "copies.h"
#include "conversions.h"
#include "pointwise.h"
#include "indexing.h"
#include "scans.h"

#define MIN_PARALLEL_VALUES 32768  // as in PyTorch

static void run(Loop* loop, long threads) {
  const long values = volume(loop);
  if (values == 0) return;
  if (values < MIN_PARALLEL_VALUES) threads = 1;
  const long length = loop->shape[loop->rank - 1];
  switch (loop->operation) {
    case OPERATION_CUMULATIVE_SUM: return walk_in_parallel(loop, cumulative_sum_row, length, threads);
    case OPERATION_ARGMAX:
    case OPERATION_ARGMIN: return walk_in_parallel(loop, extreme_row, length, threads);
  }
  // These may write one place several times, so they run in order on one thread.
  switch (loop->operation) {
    case OPERATION_SCATTER: merge_axes(loop); return walk(loop, indexed_row, 0, values);
    case OPERATION_SUM:
    case OPERATION_ANY:
    case OPERATION_ALL: merge_axes(loop); return walk(loop, reduce_row, 0, values);
  }
  sort_axes(loop);
  merge_axes(loop);
  switch (loop->operation) {
    case OPERATION_COPY: return copy(loop, threads);
    case OPERATION_CONVERT: return walk_in_parallel(loop, convert_row, 1, threads);
    case OPERATION_SELECT: return walk_in_parallel(loop, select_row, 1, threads);
    case OPERATION_CHECK: return walk(loop, check_row, 0, values);
    case OPERATION_GATHER: return walk_in_parallel(loop, indexed_row, 1, threads);
    default: return walk_in_parallel(loop, compute_row, 1, threads);
  }
}

void kernel(void** arguments) {
  const long* words = arguments[0];
  const long threads = *words++;
  const long loops = *words++;
  int fault = 0;
  Loop loop;
  loop.fault = &fault;
  for (long done = 0; done < loops && !fault; done++) {
    words = read_loop(&loop, words, arguments + 3);
    run(&loop, threads);
  }
  if (fault) *(int*)arguments[2] = 1;
}
