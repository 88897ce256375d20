// The panels of a frozen b, which are made in advance in the task's dtype: [batches][N / NR][K][NR].

INLINE PANEL_TYPE* packed_panel(struct Job job, long j, long k) {
  return (PANEL_TYPE*)job.packed + ((job.batch * ceil_div(job.p->N, NR) + j / NR) * job.p->K + k) * NR;
}

// A panel that is narrower than float32 is made in scratch, and then rounded. `packing_values` in panels.py sizes that.
INLINE void pack_narrow_panel(struct Job job, long j, long width, long k, long depth) {
  float* wide = job.scratch + MAX_LANES * copy_stride(job.p->kc + job.p->nc);
  PANEL_TYPE* panel = packed_panel(job, j, k);
  pack_panels(job.f, job.batch, j, width, k, depth, job.scratch, wide, 0);
  for (long at = 0; at < depth * NR; at += LANES) store(panel + at, WHOLE, AT(wide + at));
}

static void prepare(struct Job job, long part, long parts) {
  const struct Problem* p = job.p;
  const struct Range columns = share(p->N, NR, part, parts);
  const int narrow = sizeof(PANEL_TYPE) < sizeof(float);
  for (long j = columns.begin; PACKED && j < columns.end; j += narrow ? NR : p->nc)
    for (long k = 0; k < p->K; k += p->kc)
      if (narrow) pack_narrow_panel(job, j, least(NR, columns.end - j), k, least(p->kc, p->K - k));
      else pack_panels(job.f, job.batch, j, least(p->nc, columns.end - j), k, least(p->kc, p->K - k), job.scratch,
                       (float*)packed_panel(job, j, k), p->K * NR);
}
