// A thin a against a b that is streamed from memory once for each MR rows. Knobs: LANES NV.
// gemv_outer.h or gemv_dot.h defines `multiply_block`, for the way in which b lies. gemv.py gives the other constants.

// Each height has its own loops, since fewer rows leave registers for more of b.
OUTLINE void multiply_rows(long height, struct Job job, const float* const* a, long left, long width, float* block,
                           long stride) {
  if (height == 1) multiply_block(1, job, a, left, width, block, stride);
  else if (height == 2) multiply_block(2, job, a, left, width, block, stride);
  else if (height == 3) multiply_block(3, job, a, left, width, block, stride);
  else multiply_block(MR, job, a, left, width, block, stride);
}

static void compute(struct Job job) {
  const struct Problem* p = job.p;
  const struct Range columns = share(p->N, NV * LANES, job.column_part, p->column_parts);
  const long stride = copy_stride(p->nc);
  // `_blocking` in gemv.py sizes these regions.
  float *copies = job.scratch, *block = copies + MR * copy_stride(p->K);
  const float* a[MR];
  for (long top = 0; top < p->M; top += MR) {
    const long height = least(MR, p->M - top);
    a_rows(job.f, job.batch, top, height, height, 0, p->K, 0, copies, a);
    for (long left = columns.begin; left < columns.end; left += p->nc) {
      const long width = least(p->nc, columns.end - left);
      multiply_rows(height, job, a, left, width, block, stride);
      finish_block(job.f, job.batch, top, height, left, width, block, stride);
    }
  }
}
