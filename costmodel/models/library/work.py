"""The plan of a library's kernel, from the work that it does on each part of the GPU."""

from dataclasses import dataclass, replace

import numpy as np

from costmodel.kernels.plan import Column, Loop, Operation, Plan, Storage, ceil_div, overlapped
from costmodel.models.library.rates import LAUNCH_US, Rates

THROTTLE_ONSET_US = 30  # a kernel of this length loses half as much of its clock as a long one
THROTTLED_BELOW = 0.85  # a kernel that loses more of its clock is said to be bound by power, and not by compute


@dataclass(frozen=True, kw_only=True)
class KernelWork:
    """What some kernels of one kind do. Each field has a number for each kernel, or for each way to run each."""

    blocks: Column
    compute_us: Column  # of the busiest unit, at the boost clock
    l2_bytes: Column  # that the blocks load and store
    memory_bytes: Column  # the part of those that misses the cache
    footprint_bytes: Column  # of all its tensors
    first_miss_us: Column = 0.0  # before data streams from memory
    flops: Column = 0.0  # of matrix products, without padding
    serial_us: Column = 0.0  # that nothing overlaps, such as the first loads of a block or a second kernel

    def cache_us(self, rates: Rates) -> Column:
        """A few blocks cannot use the whole cache's bandwidth."""
        busy_units = np.minimum(self.blocks, rates.gpu.units)
        return self.l2_bytes / np.minimum(rates.l2_bytes, busy_units * rates.unit_bytes)

    def memory_us(self, rates: Rates) -> Column:
        return self.first_miss_us + self.memory_bytes / rates.memory_bytes

    def clock_share(self, rates: Rates) -> Column:
        unthrottled_us = self._time_us(rates, clock_share=1)
        sustained_share = rates.clock_share(self.flops / rates.matrix_flops / unthrottled_us)
        return sustained_share ** (unthrottled_us / (unthrottled_us + THROTTLE_ONSET_US))

    def time_us(self, rates: Rates) -> Column:
        return self._time_us(rates, self.clock_share(rates))

    def _time_us(self, rates: Rates, clock_share: Column) -> Column:
        on_chip_us = np.maximum(self.compute_us, self.cache_us(rates)) / clock_share
        return LAUNCH_US + self.serial_us + overlapped(on_chip_us, self.memory_us(rates))


@dataclass(frozen=True, kw_only=True)
class KernelPlan(Plan):
    bound: np.ndarray  # "launch", "memory", "cache", "compute" or "power"
    least_us: np.ndarray  # at the published peaks, which no prediction may beat
    roofline_us: np.ndarray  # the same with every tensor read from memory


def kernel_plan(
    work: KernelWork, rates: Rates, sizes: dict[str, Column], facts: dict[str, Column], loops: tuple[Loop, ...] = ()
) -> KernelPlan:
    """`sizes` become the plan's knobs. `loops` are those inside a block."""
    time_us = work.time_us(rates)
    clock_share = work.clock_share(rates)
    units = rates.gpu.units
    waves = ceil_div(work.blocks, units)
    compute_us = work.compute_us / clock_share
    cache_us = work.cache_us(rates) / clock_share
    memory_us = work.memory_us(rates)
    innermost = loops[-1].name if loops else "waves"
    peak_compute_us = work.flops / rates.peak_flops
    roofline_us = np.maximum(peak_compute_us, work.footprint_bytes / rates.peak_memory_bytes)
    # What the time would be if an assumption of the plan failed, so that a model need only learn when it does.
    alternatives_us = {
        "roofline": LAUNCH_US + roofline_us,
        "cached": replace(work, memory_bytes=0.0, first_miss_us=0.0).time_us(rates),
        "one_pass": replace(work, memory_bytes=work.footprint_bytes).time_us(rates),
        "free_cache": replace(work, l2_bytes=0.0).time_us(rates),
    }
    facts = facts | {f"if.{name}": other_us / time_us for name, other_us in alternatives_us.items()}
    return KernelPlan(
        knobs={name: np.asarray(size) for name, size in sizes.items()},
        time_us=time_us,
        facts={"clock_share": clock_share, "utilisation": peak_compute_us / time_us, **facts},
        loops=(Loop("waves", None, waves, np.minimum(work.blocks / units, 1), work.blocks / (waves * units)), *loops),
        storage=(
            Storage(
                "memory", work.footprint_bytes, rates.cache_capacity_bytes, work.memory_bytes / work.footprint_bytes
            ),
            Storage(
                "cache", work.footprint_bytes / waves, rates.cache_capacity_bytes, work.l2_bytes / work.footprint_bytes
            ),
        ),
        operations=(
            Operation("launch", None, {}, {}, LAUNCH_US),
            Operation("serial", "waves", {}, {}, work.serial_us),
            Operation("fetch", "waves", {"memory": 0}, {"cache": 0}, memory_us),
            Operation("load", innermost, {"cache": 0}, {}, cache_us),
            Operation("compute", innermost, {}, {}, compute_us),
        ),
        bound=_bound(LAUNCH_US + work.serial_us, memory_us, cache_us, compute_us, clock_share),
        least_us=np.maximum(peak_compute_us, rates.least_memory_us(work.footprint_bytes)),
        roofline_us=roofline_us,
    )


def _bound(
    fixed_us: Column, memory_us: Column, cache_us: Column, compute_us: Column, clock_share: Column
) -> np.ndarray:
    longest = np.argmax(np.broadcast_arrays(fixed_us, memory_us, cache_us, compute_us), axis=0)
    bound = np.array(["launch", "memory", "cache", "compute"])[longest]
    return np.where((bound == "compute") & (clock_share < THROTTLED_BELOW), "power", bound)
