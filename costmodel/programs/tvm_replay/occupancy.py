"""How a replayed kernel fills its device."""

from dataclasses import dataclass

import numpy as np

from collectors.device import Device
from costmodel.backends.cuda.costs import MAX_RESIDENT_BLOCKS, REGISTER_GRANULE, REGISTERS_PER_SM, WARP_THREADS
from costmodel.kernels.plan import Column, Loop, ceil_div, round_up
from costmodel.programs.tvm_replay.nest import TvmStage

BASE_REGISTERS = 24  # of a thread, before its accumulators and operands
SHARED_OVERHEAD_BYTES = 256  # of a block
FETCH_LATENCY_CYCLES = 500


@dataclass(frozen=True, kw_only=True)
class Occupancy:
    """How a kernel's blocks fall on the SMs. On a CPU a block is a trip of the parallel loop, and a unit a thread."""

    blocks: Column
    threads: Column  # of a block
    warps: Column
    resident: Column  # the blocks that the busiest unit runs at once
    per_unit: Column  # the blocks that it runs in all
    waves: Column

    @classmethod
    def of(
        cls, stage: TvmStage, device: Device, registers: Column = BASE_REGISTERS, shared_bytes: Column = 0
    ) -> "Occupancy":
        blocks = stage.extent("block", "parallel")
        threads = stage.extent("thread")
        warps = ceil_div(threads, WARP_THREADS)
        per_unit = ceil_div(blocks, device.units)
        unit_threads = np.minimum(device.threads_per_unit, REGISTERS_PER_SM // round_up(registers, REGISTER_GRANULE))
        by_threads = unit_threads // (warps * WARP_THREADS)
        by_shared = device.near_bytes // (shared_bytes + SHARED_OVERHEAD_BYTES)
        room = np.clip(np.minimum(by_threads, by_shared), 1, MAX_RESIDENT_BLOCKS)
        return cls(
            blocks=blocks,
            threads=threads,
            warps=warps,
            resident=np.minimum(room, per_unit),
            per_unit=per_unit,
            waves=ceil_div(per_unit, room),
        )

    @property
    def warps_per_unit(self) -> Column:
        return self.warps * self.resident

    def loops(self, prefix: str, fill: Column, device: Device) -> tuple[Loop, ...]:
        """The outermost loops of a plan. `fill` is the share of the blocks' work that is not padding."""
        wave_fill = self.blocks / (self.waves * self.resident * device.units)
        warp_fill = self.threads / (self.warps * WARP_THREADS)
        return (
            Loop(f"{prefix}waves", None, self.waves, self.resident, fill=wave_fill * fill),
            Loop(f"{prefix}threads", f"{prefix}waves", self.threads, self.warps, fill=warp_fill),
        )
