// A blocked GEMM of outer products. Knobs: LANES MR NV SWAP.
// With SWAP, b is x and a is w, which is read in place: that suits a small M. The accumulators are then the output's
// transpose. With PACKED, b is frozen and its panels are made in advance, each holding all of K.

// LINE_VALUES rows of the output at a time, so that whole cache lines are read.
static void finish_transposed(struct Job job, long top, long height, long left, long width, const float* block,
                              long stride, float* lines) {
  const long apart = copy_stride(height);
  for (long j = 0; j < width; j += LINE_VALUES) {
    for (long i = 0; i < height; i += LANES) {
      const float* rows[LANES];
      for (long r = 0; r < LANES; r++) rows[r] = block + least(i + r, height - 1) * stride;
      transpose(rows, j, least(LINE_VALUES, width - j), lines + i, apart);
    }
    finish_block(job.f, job.batch, left + j, least(LINE_VALUES, width - j), top, height, lines, apart);
  }
}

// A block of panels (kc by nc) stays in L2 while each strip of MR rows, which stays in L1, passes over it.
static void compute(struct Job job) {
  const Frame* f = job.f;
  const struct Problem* p = job.p;
  const struct Range rows = share(p->M, MR, job.row_part, p->row_parts);
  const struct Range columns = share(p->N, PACKED ? NR : LANES, job.column_part, p->column_parts);
  const long stride = p->nc + LINE_VALUES, batch = job.batch;
  // `_blocking` in outer.py sizes these regions.
  float *copies = job.scratch, *panels = copies + MAX_LANES * copy_stride(p->kc + p->nc + SWAP * p->mc);
  float* block = panels + !PACKED * p->nc * p->kc;
  const float* found[MR];
  struct Tile tile = {.a = found, .stride = stride, .batch = batch};

  for (long j0 = columns.begin; j0 < columns.end; j0 += p->nc)
    for (long i0 = rows.begin; i0 < rows.end; i0 += p->mc) {
      const long width = least(p->nc, columns.end - j0), height = least(p->mc, rows.end - i0);
      for (long k = 0, depth; k < p->K; k += depth) {
        tile.depth = depth = block_depth(p, k), tile.accumulate = k;
        const long last = k + depth == p->K, strips = ceil_div(height, MR), apart = (PACKED ? p->K : depth) * NR;
        const long next_k = last ? 0 : k + depth, next_j = last && i0 + height == rows.end ? j0 + width : j0;
        const PANEL_TYPE* b = PACKED ? packed_panel(job, j0, k) : (const PANEL_TYPE*)panels;
        if (!PACKED && (i0 == rows.begin || depth < p->K))  // panels that hold all of K serve every block of rows
          pack_panels(f, batch, j0, width, k, depth, copies, panels, apart);
        // Each tile prefetches a little of b's next block and of the next strip, so that no burst of misses stalls it.
        const long slice = ceil_div(depth, ceil_div(width, NR));
        const char* next_block = PACKED ? (const char*)packed_panel(job, next_j, next_k) : 0;
        tile.pace = PACKED ? least(64, ceil_div(4 * NR * (long)sizeof *b, strips)) : 16;
        for (long i = 0, next_row = next_j; i < height; i += MR) {
          const long valid = least(MR, height - i), ahead = A_CONTIGUOUS ? least(MR, height - i - valid) : 0;
          float* c = block + (SWAP || depth < p->K ? i * stride : 0);
          a_rows(f, batch, i0 + i, valid, MR, k, depth, p->pack, copies, found);
          tile.top = i0 + i, tile.b = b;
          for (long j = 0, fetched = 0, due = slice; j < width; j += NR, due += slice, tile.b += apart) {
            for (; fetched < least(due, depth); fetched += LINE_VALUES)
              for (long r = 0; r < ahead; r++) PREFETCH(a_address(f, batch, tile.top + MR + r, k, fetched));
            tile.ahead = PACKED ? next_block + (tile.b - b) * (long)sizeof *b + i / MR * (depth / 4) * tile.pace
                       : !B_TRANSPOSED && next_row < next_j + width ? b_address(f, batch, next_row++, next_k, 0)
                                                                    : (const char*)tile.b;
            const long across = least(NR, width - j), here = FINISH_IN_REGISTERS && last;
            tile.c = c + j, tile.left = j0 + j, tile.finishing = here && valid == MR && across == NR ? f : 0;
            for (long r = 0; !SWAP && last && r < MR; r++)
              UNROLL for (int v = 0; v < NR; v += LINE_VALUES)
                prefetch_finish(f, batch, tile.top + r, tile.left, v + 15);
            micro_kernel(valid, ceil_div(across, LANES), &tile);
            if (here && !tile.finishing) finish_block(f, batch, tile.top, valid, tile.left, across, tile.c, stride);
          }
          if (!SWAP && !FINISH_IN_REGISTERS && last) finish_block(f, batch, tile.top, valid, j0, width, c, stride);
        }
      }
      if (SWAP) finish_transposed(job, i0, height, j0, width, block, stride, copies);
    }
}
