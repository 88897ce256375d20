// Row by row, DOWN rows to a block. Knobs: U ACROSS DOWN ITEMS.
struct Problem { long long rows; };

extern "C" __global__ void __launch_bounds__(ACROSS * DOWN) kernel(Problem given, FRAME_PARAMETERS) {
#ifdef FIXED
  constexpr Problem p = {FIXED};
#else
  const Problem p = given;
#endif
  const Frame frame = FRAME;
  // Threads past the end repeat the last row, and write what its own threads do, since all must reach the barriers.
  for (long long top = (long long)blockIdx.x * DOWN; top < p.rows; top += (long long)gridDim.x * DOWN) {
    Kept kept;
    compute_row(&frame, least(top + threadIdx.x / ACROSS, p.rows - 1), kept);
  }
}
