"""How a replayed kernel fills its device."""

from dataclasses import dataclass

import numpy as np

from collectors.device import Device
from costmodel.backends.cuda.costs import MAX_RESIDENT_BLOCKS, REGISTERS_PER_SM
from costmodel.kernels.plan import Column, Loop, ceil_div, round_up
from costmodel.programs.tvm_replay.contraction import WARP
from costmodel.programs.tvm_replay.nest import Stage

BASE_REGISTERS = 24
FETCH_LATENCY_CYCLES = 500


@dataclass(frozen=True)
class Occupancy:
    """How a kernel's blocks fill the device. On a CPU a block is a trip of the parallel loop."""

    blocks: Column
    threads: Column
    warps: Column
    resident: Column
    per_unit: Column
    waves: Column

    @classmethod
    def of(cls, stage: Stage, device: Device, registers: Column = BASE_REGISTERS, shared: Column = 0) -> "Occupancy":
        blocks, threads = stage.extent("block", "parallel"), stage.extent("thread")
        warps, per_unit = ceil_div(threads, WARP), ceil_div(blocks, device.units)
        by_threads = np.minimum(device.threads_per_unit, REGISTERS_PER_SM // round_up(registers, 8)) // (warps * WARP)
        resident = np.clip(np.minimum(by_threads, device.near_bytes // (shared + 256)), 1, MAX_RESIDENT_BLOCKS)
        return cls(blocks, threads, warps, np.minimum(resident, per_unit), per_unit, ceil_div(per_unit, resident))

    def loops(self, prefix: str, fill: Column, device: Device) -> tuple[Loop, ...]:
        wave_fill = self.blocks / (self.waves * self.resident * device.units)
        return (
            Loop(f"{prefix}waves", None, self.waves, self.resident, wave_fill * fill),
            Loop(f"{prefix}threads", f"{prefix}waves", self.threads, self.warps, self.threads / (self.warps * WARP)),
        )
