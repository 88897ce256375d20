"""The rules of a GEMM's constrained space on a GPU. Their thresholds come from the training networks' records."""

import numpy as np

from costmodel.backends.cuda.costs import L2_BYTES_PER_CYCLE, LOAD_LATENCY_CYCLES, SM_BYTES_PER_CYCLE
from costmodel.backends.cuda.hopper import WGMMA_ROWS
from costmodel.backends.rules import PADDING, ROOFLINE, WAVE_FILL, Rule

LINE_BYTES = 128  # of the cache
LINE_VALUES = 64  # of a 16-bit output
MAX_ACCUMULATOR_SHARE = 0.75  # of an SM's registers
ALWAYS_USEFUL_STAGES = 4
SPARE_STAGES = 2  # beyond the steps that an SM runs
FULL_DEVICE_SHARE = 0.7  # tiles for each SM, from which splitting K gains nothing
MAX_REDUCTION_SHARE = 1 / 3  # of a kernel's time
MIN_HIDDEN_LATENCY_SHARE = 0.75
MIN_IN_FLIGHT_BYTES = MIN_HIDDEN_LATENCY_SHARE * LOAD_LATENCY_CYCLES * SM_BYTES_PER_CYCLE

RULES = (
    Rule(
        "instruction alignment",
        "it uses mma.sync, although the task has the rows to fill wgmma",
        lambda plans: (plans.family == "mma") & (plans.rows > WGMMA_ROWS) & (plans.family == "wgmma").any(),
    ),
    Rule(
        "transaction alignment",
        "a row of its tile is under a cache line",
        lambda plans: plans.row_bytes < LINE_BYTES,
    ),
    Rule(
        "transaction alignment",
        "it stores whole cache lines value by value, where TMA could",
        lambda plans: (plans.tma_store == 0) & (plans.bn > LINE_VALUES) & (plans.splits == 1),
    ),
    Rule(
        "registers",
        "its accumulators take over three quarters of the registers",
        lambda plans: plans.sums_pressure > MAX_ACCUMULATOR_SHARE,
    ),
    Rule(
        "shared memory",
        "it holds stages that its loop never fills",
        lambda plans: plans.stages > np.maximum(ALWAYS_USEFUL_STAGES, plans.serial_steps + SPARE_STAGES),
    ),
    PADDING,
    WAVE_FILL,
    Rule(
        "wave fill",
        "it splits K although its tiles already fill the device",
        lambda plans: (
            (plans.splits > 1) & (plans.blocks_per_unit / plans.splits >= FULL_DEVICE_SHARE) & (plans.rows > WGMMA_ROWS)
        ),
    ),
    Rule(
        "wave fill",
        "adding up its splits of K takes longer than their loops",
        lambda plans: plans.reduce_us > MAX_REDUCTION_SHARE * plans.time_us,
    ),
    Rule(
        "bytes in flight",
        "too few bytes are on their way to hide the memory's latency",
        lambda plans: (plans.in_flight_bytes < MIN_IN_FLIGHT_BYTES) & (plans.stages <= plans.k_blocks_trips),
    ),
    Rule(
        "bytes in flight",
        "its cluster ties blocks together, and the SMs cannot draw twice what L2 gives, as multicast needs",
        lambda plans: (plans.cluster > 1) & (plans.units * SM_BYTES_PER_CYCLE < 2 * L2_BYTES_PER_CYCLE),
    ),
    ROOFLINE,
)
