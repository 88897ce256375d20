// Row by row: each thread takes a run of rows, and sweeps each while it is in cache. Knobs: LANES U.
struct Problem { long rows, kept_stride, scratch, parts; };

void kernel(void** arguments) {
#ifdef FIXED
  const struct Problem p = {FIXED};
#else
  const struct Problem p = *(const struct Problem*)arguments[0];
#endif
#pragma omp parallel for num_threads(p.parts) schedule(static, 1) if (p.parts > 1)
  for (long part = 0; part < p.parts; part++) {
    const Frame frame = FRAME((arguments + 2));
    const Kept kept = {(float*)arguments[1] + part * p.scratch, p.kept_stride};
    const struct Range mine = share(p.rows, 1, part, p.parts);
    for (long row = mine.begin; row < mine.end; row++) compute_row(&frame, row, kept);
  }
}
