"""The `mma` family: a cp.async pipeline feeding mma.sync, for sm_80 and later.

A block of `warps_m` by `warps_n` warps computes `bm` by `bn` outputs, from a pipeline of `stages` steps of `bk`.
"""

import itertools

import numpy as np

from collectors.device import Device
from collectors.program import Launch, Program
from costmodel.backends.cuda import costs, gemm
from costmodel.backends.cuda.gemm_plan import FRAGMENT_STORE_EFFICIENCY, ThreadBlock, plan_gemm
from costmodel.backends.cuda.grid import Grid, with_splits
from costmodel.backends.cuda.sources import HOPPER_CAPABILITY
from costmodel.kernels.family import device_code, gemm_of
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, Plan
from costmodel.kernels.schedule import Knobs, Schedule

MIN_CAPABILITY = 80
TILE_ROWS = (16, 32, 64, 128, 256)
TILE_COLUMNS = (32, 64, 128, 256)
TILE_DEPTHS = (32, 64, 128)
STAGES = (2, 4)
WARP_GRIDS = ((1, 4), (2, 2), (2, 4), (4, 2))
MIN_WARP_TILE_SIDE = 16
MAX_WARP_TILE_SIDE = 64

KERNELS = [
    {"bm": bm, "bn": bn, "bk": bk, "stages": stages, "warps_m": warps_m, "warps_n": warps_n}
    for bm, bn, bk, stages, (warps_m, warps_n) in itertools.product(
        TILE_ROWS, TILE_COLUMNS, TILE_DEPTHS, STAGES, WARP_GRIDS
    )
    if MIN_WARP_TILE_SIDE <= bm // warps_m <= MAX_WARP_TILE_SIDE
    and MIN_WARP_TILE_SIDE <= bn // warps_n <= MAX_WARP_TILE_SIDE
]

HOPPER_PEAK_SHARE = 0.62  # of the tensor cores' peak, which only wgmma reaches there
SYNCHRONOUS_STAGES = 2  # what goes through registers is waited for at once, however many stages there are

# The terms of a fit to the registers that ptxas allocates to a thread.
BASE_REGISTERS = 14
WARP_OUTPUTS_PER_REGISTER = 20
K_VALUES_PER_REGISTER = 7
REGISTERS_PER_STAGE = 2
REGISTERS_PER_WINDOW_COPY = 2


class Mma:
    name = "mma"
    version = 1
    kind = "cuda"
    compiled = ("bm", "bn", "bk", "stages", "warps_m", "warps_n")
    knobs = (*compiled, "splits")

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        if device.capability < MIN_CAPABILITY or stage.item_bytes != gemm.OPERAND_BYTES or not gemm.supports(stage):
            return []
        kernels = [knobs for knobs in KERNELS if _shared_bytes(knobs) <= device.block_shared_bytes]
        return with_splits(self.name, gemm_of(stage), kernels)

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        operands = _plain_operands(stage)
        source, arguments = gemm.assemble(
            stage,
            schedule,
            device,
            {knob: schedule[knob] for knob in self.compiled},
            device_code("cuda/mma.cu"),
            operand_width=None if operands else gemm.CHUNK_VALUES,
        )
        launch = Launch(
            (*gemm.operand_pointers(operands), *arguments),
            grid=(Grid.of(gemm_of(stage), schedule).tiles * schedule["splits"],),
            block=(_threads(schedule),),
            shared_bytes=_shared_bytes(schedule),
        )
        return Program.of(source, launch)

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        warps = knobs["warps_m"] * knobs["warps_n"]
        warp_m = knobs["bm"] // knobs["warps_m"]
        warp_n = knobs["bn"] // knobs["warps_n"]
        stages = knobs["stages"]
        if not gemm.copies_asynchronously(stage):
            stages = np.minimum(stages, SYNCHRONOUS_STAGES)
        peak_share = HOPPER_PEAK_SHARE if device.capability >= HOPPER_CAPABILITY else 1
        block = ThreadBlock(
            threads=_threads(knobs),
            shared_bytes=_shared_bytes(knobs),
            registers=_registers(stage, knobs, warp_m * warp_n),
            warp_m=warp_m,
            warp_n=warp_n,
            instruction_k=gemm.INSTRUCTION_K,
            stages=stages,
            flops_per_cycle=costs.tensor_flops(device) * peak_share,
            shared_read_bytes=warps * (warp_m + warp_n) * knobs["bk"] * gemm.OPERAND_BYTES,
            store_efficiency=FRAGMENT_STORE_EFFICIENCY,
        )
        return plan_gemm(stage, knobs, block, device)


def _threads(knobs: Knobs) -> Column:
    return costs.WARP_THREADS * knobs["warps_m"] * knobs["warps_n"]


def _shared_bytes(knobs: Knobs) -> Column:
    return knobs["stages"] * (knobs["bm"] + knobs["bn"]) * knobs["bk"] * gemm.OPERAND_BYTES


def _registers(stage: Stage, knobs: Knobs, warp_outputs: Column) -> Column:
    registers = BASE_REGISTERS + warp_outputs // WARP_OUTPUTS_PER_REGISTER
    registers += knobs["bk"] // K_VALUES_PER_REGISTER
    registers += REGISTERS_PER_STAGE * knobs["stages"]
    if gemm.has_windows(stage):
        # A thread keeps the pixel of each chunk of x that it copies.
        copies = knobs["bm"] * knobs["bk"] // (gemm.CHUNK_VALUES * _threads(knobs))
        registers += REGISTERS_PER_WINDOW_COPY * copies
    return np.minimum(registers, costs.MAX_THREAD_REGISTERS)


def _plain_operands(stage: Stage) -> tuple[int, int] | None:
    """Without generated code, the kernel copies only whole chunks and stores only whole pairs."""
    _, n, _ = gemm_of(stage).mnk
    if gemm.contiguous_values(stage) % gemm.CHUNK_VALUES != 0 or n % gemm.FRAGMENT_WIDTH != 0:
        return None
    return gemm.plain_operands(stage)
