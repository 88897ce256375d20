#define STEP 2
#line 1
void scale(const float* x, float* y, long n) {
  for (long i = 0; i < n; i += STEP)
    for (long j = i; j < i + STEP; j++) y[j] = 2 * x[j];
}

void costmodel_entry(void** costmodel_at) { scale(costmodel_at[0], costmodel_at[1], *(long long*)costmodel_at[2]); }
