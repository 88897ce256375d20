// A tiled loop nest. Each thread takes a run of tiles. Knobs: LANES U.
struct Problem { long outer, rows, columns, height, width, parts; };

void kernel(void** arguments) {
#ifdef FIXED
  const struct Problem p = {FIXED};
#else
  const struct Problem p = *(const struct Problem*)arguments[0];
#endif
  const long down = ceil_div(p.rows, p.height), across = ceil_div(p.columns, p.width);
#pragma omp parallel for num_threads(p.parts) schedule(static, 1) if (p.parts > 1)
  for (long part = 0; part < p.parts; part++) {
    const Frame frame = FRAME((arguments + 1));
    const struct Range mine = share(p.outer * down * across, 1, part, p.parts);
    long outer = mine.begin / (down * across),
         top = mine.begin / across % down * p.height,
         left = mine.begin % across * p.width;
    for (long item = mine.begin; item < mine.end; item++) {
      tile(&frame, outer, top, least(p.rows, top + p.height), left, least(p.columns, left + p.width));
      if ((left += p.width) >= p.columns && (left = 0, (top += p.height) >= p.rows)) top = 0, outer++;
    }
  }
}
