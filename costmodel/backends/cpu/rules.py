"""The rules of a GEMM's constrained space on a CPU."""

from costmodel.backends.rules import PADDING, ROOFLINE, WAVE_FILL, Rule

MIN_ACCUMULATOR_SHARE = 0.3  # of the vector registers

RULES = (
    Rule("instruction alignment", "it uses narrower vectors than the CPU has", lambda plans: plans.width_used < 1),
    Rule(
        "registers",
        "it has too few accumulators to keep the FMA units busy",
        lambda plans: plans.sums_pressure < MIN_ACCUMULATOR_SHARE,
    ),
    Rule("cache", "its block of weights does not fit in L2", lambda plans: plans.w_tile_pressure > 1),
    PADDING,
    WAVE_FILL,
    ROOFLINE,
)
