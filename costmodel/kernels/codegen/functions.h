// The language's functions that C and CUDA define alike, from those of their own headers.
INLINE vec add_(vec a, vec b) { return a + b; }
INLINE vec square_(vec x) { return x * x; }
INLINE vec lt_(vec a, vec b) { return CHOOSE(a < b, splat(1), splat(0)); }
INLINE vec le_(vec a, vec b) { return CHOOSE(a <= b, splat(1), splat(0)); }
INLINE vec eq_(vec a, vec b) { return CHOOSE(a == b, splat(1), splat(0)); }
INLINE vec ne_(vec a, vec b) { return CHOOSE(a != b, splat(1), splat(0)); }
INLINE vec where_(vec test, vec a, vec b) { return CHOOSE(test != splat(0), a, b); }

// A NaN wins, as in NumPy and PyTorch.
INLINE vec maximum_(vec a, vec b) { return CHOOSE(a != a, a, above(a, b)); }
INLINE vec minimum_(vec a, vec b) { return CHOOSE(a != a, a, below(a, b)); }
INLINE vec relu_(vec x) { return above(splat(0), x); }

INLINE vec sigmoid_(vec x) { return 1.0f / (1.0f + exp_(-x)); }
INLINE vec silu_(vec x) { return x / (1.0f + exp_(-x)); }
INLINE vec gelu_tanh_(vec x) { return x / (1.0f + exp_(x * (-1.5957691216f - 0.0713548163f * x * x))); }

INLINE int inside(offset position, offset size) { return position >= 0 && position < size; }
INLINE lanes first(offset many, int vectors) { return ~(lanes)0 >> (8 * sizeof(lanes) - least(many, vectors * LANES)); }

// The lanes whose position lies inside. If both ends do, all do.
INLINE lanes within(offset position, offset step, offset size, int vectors) {
  if (inside(position, size) && inside(position + (vectors * LANES - 1) * step, size)) return ~(lanes)0;
  if (step == 1) {
    if (position >= size || position <= -vectors * LANES) return 0;
    return first(size - position, vectors) & ~(lanes)0 << (position < 0 ? -position : 0);
  }
  lanes found = 0;
  for (int lane = 0; lane < vectors * LANES; lane++) found |= (lanes)inside(position + lane * step, size) << lane;
  return found;
}
