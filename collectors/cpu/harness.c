// The CPU timer. It is native so that no interpreter's time lands in a measurement.
#include <time.h>

static double now_us(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1e6 + t.tv_nsec * 1e-3;
}

// Times each launch of a program, which is `steps` calls, into `launch_us`.
// First every thread reads `bytes`, which empties its private caches.
void replay(void (**entries)(void**), void*** arguments, int steps, int launches, double* launch_us,
            const volatile char* filler, long bytes, int threads) {
#pragma omp parallel num_threads(threads)
  for (long i = 0; i < bytes; i += 64) (void)filler[i];
  double start = now_us();
  for (int launch = 0; launch < launches; launch++) {
    for (int call = launch * steps; call < (launch + 1) * steps; call++) entries[call](arguments[call]);
    double end = now_us();
    launch_us[launch] = end - start;
    start = end;
  }
}

// Fixed arithmetic on every thread at once, so it slows with the clock and with any rival for a core.
// The median of three ignores an interrupt.
double probe_us(int threads) {
  typedef float quad __attribute__((vector_size(16)));
  double times[4];
  for (int round = 0; round < 4; round++) {
    double start = now_us();
#pragma omp parallel num_threads(threads)
    {
      volatile float seed = 0.5f;
      quad sums[12], factor = {seed, seed, seed, seed};
      for (int j = 0; j < 12; j++) sums[j] = factor + (float)j;
      for (int i = 0; i < 20000; i++)
#pragma GCC unroll 12
        for (int j = 0; j < 12; j++) sums[j] = sums[j] * factor + factor;
      for (int j = 0; j < 12; j++) seed += sums[j][0] + sums[j][1] + sums[j][2] + sums[j][3];
    }
    times[round] = now_us() - start;
  }
  double a = times[1], b = times[2], c = times[3];  // the first round wakes the threads
  return a > b ? (b > c ? b : a > c ? c : a) : (a > c ? a : b > c ? c : b);
}
