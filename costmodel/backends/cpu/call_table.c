// Runs many kernels from one call. Nothing comes between them, so OpenMP's threads are still awake for the next.

// A step in the table is its function's place, its number of arguments, and the place of each. A place is a position
// in `addresses`. It returns where it stopped: at `end`, or just after the step that set `fault`.
long run_steps(const long* table, long at, long end, void* const* addresses, const int* fault) {
  while (at < end && !*fault) {
    void (*const entry)(void**) = (void (*)(void**))addresses[table[at]];
    const long count = table[at + 1];
    void* arguments[count];
    for (long i = 0; i < count; i++) arguments[i] = addresses[table[at + 2 + i]];
    entry(arguments);
    at += 2 + count;
  }
  return at;
}
