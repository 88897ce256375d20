"""Rough rates of a CPU core, for the analytic estimate. Learned models correct them."""

import numpy as np

from costmodel.kernels.plan import Column
from costmodel.kernels.schedule import Knobs

FMAS_PER_CYCLE = 2
LOADS_PER_CYCLE = 2
INSTRUCTIONS_PER_CYCLE = 2.5
FMA_LATENCY_CYCLES = 4
L2_BYTES_PER_CYCLE = 28
MEMORY_BYTES_PER_CYCLE = 10  # to one core, from L3 or DRAM
RUN_LATENCY_BYTES = 256  # what each new run of addresses costs before the prefetcher follows it
CACHE_SAFE_SHARE = 0.5  # a working set up to this share of a cache stays in it, while other data passes through
CALL_US = 0.1
FORK_US = 1.5  # for each doubling of the threads


def miss_share(size_bytes: Column, capacity_bytes: int) -> Column:
    """The share of a working set that misses a cache."""
    return np.clip(size_bytes / capacity_bytes - CACHE_SAFE_SHARE, 0, 1)


def memory_cycles(size_bytes: Column, run_bytes: Column) -> Column:
    """The time to move data between a core and L3 or DRAM, in contiguous runs of `run_bytes`."""
    return size_bytes * (1 + RUN_LATENCY_BYTES / run_bytes) / MEMORY_BYTES_PER_CYCLE


def start_us(knobs: Knobs) -> Column:
    """The time to call a kernel and start its threads."""
    return CALL_US + FORK_US * np.log2(knobs["threads"])
