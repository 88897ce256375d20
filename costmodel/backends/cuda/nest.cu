// A tiled loop nest: each thread computes U neighbouring outputs. Knobs: U ACROSS DOWN (the threads of a block).
struct Problem { long long outer, rows, columns; };

extern "C" __global__ void __launch_bounds__(ACROSS * DOWN) kernel(Problem given, FRAME_PARAMETERS) {
#ifdef FIXED
  constexpr Problem p = {FIXED};
#else
  const Problem p = given;
#endif
  const Frame frame = FRAME;
  const count down = (p.rows + DOWN - 1) / DOWN, across = (p.columns + ACROSS * U - 1) / (ACROSS * U);
  for (count item = blockIdx.x; item < (count)p.outer * down * across; item += gridDim.x) {
    const offset row = item / across % down * DOWN + threadIdx.x / ACROSS;
    const offset column = (item % across * ACROSS + threadIdx.x % ACROSS) * U;
    if (row < p.rows && column < p.columns) tile(&frame, item / across / down, row, row + 1, column, p.columns);
  }
}
