"""The `wgmma` family: a persistent GEMM for Hopper, in which a producer warp feeds consumer warpgroups through TMA.

`consumers` warpgroups compute `bm` by `bn` outputs, from a pipeline of `stages` steps of `bk`. The `cluster` blocks
that lie together along M share their weights by multicast. With `tma_store`, TMA stores the output too.
"""

import itertools

import numpy as np

from collectors.device import Device
from collectors.program import Launch, Program
from costmodel.backends.cuda import costs, gemm, hopper
from costmodel.backends.cuda.gemm_plan import FRAGMENT_STORE_EFFICIENCY, TMA_STORE_EFFICIENCY, ThreadBlock, plan_gemm
from costmodel.backends.cuda.grid import Grid, with_splits
from costmodel.kernels.family import device_code, gemm_of
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, Plan
from costmodel.kernels.schedule import Knobs, Schedule

TILE_ROWS_AND_CONSUMERS = ((64, 1), (128, 1), (128, 2), (256, 2))
TILE_COLUMNS = (16, 32, 64, 96, 128, 192, 256)
TILE_DEPTHS = (64, 128)
STAGES = (2, 3, 4, 6, 8)
CLUSTERS = (1, 2)
MAX_ACCUMULATORS = 128  # of one thread

KERNELS = [
    {"bm": bm, "bn": bn, "bk": bk, "stages": stages, "consumers": consumers, "cluster": cluster, "tma_store": tma_store}
    for (bm, consumers), bn, bk, stages, cluster, tma_store in itertools.product(
        TILE_ROWS_AND_CONSUMERS, TILE_COLUMNS, TILE_DEPTHS, STAGES, CLUSTERS, (0, 1)
    )
    if bm * bn <= MAX_ACCUMULATORS * costs.WARPGROUP_THREADS * consumers
]

FLAG_BYTES = 16  # of shared memory, for split-K's flag

# The terms of a fit to the registers that ptxas allocates to a thread.
BASE_REGISTERS = 20
REGISTERS_PER_ACCUMULATOR = 2
MAX_REGISTERS_WITH_TWO_CONSUMERS = 168


class Wgmma:
    name = "wgmma"
    version = 1
    kind = "cuda"
    compiled = ("bm", "bn", "bk", "stages", "consumers", "cluster", "tma_store")
    knobs = (*compiled, "splits")

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        if not hopper.can_feed(stage, device):
            return []
        kernels = [knobs for knobs in KERNELS if _shared_bytes(knobs) <= device.block_shared_bytes]
        if hopper.is_kn(stage):  # the slabs of such weights run along N
            kernels = [knobs for knobs in kernels if knobs["bn"] % hopper.SLAB == 0]
        if not gemm.has_plain_output(stage):
            kernels = [knobs for knobs in kernels if not knobs["tma_store"]]
        return with_splits(self.name, gemm_of(stage), kernels)

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        kn = hopper.is_kn(stage)
        knobs = {knob: schedule[knob] for knob in self.compiled} | {"w_kn": int(kn)}
        kernel = hopper.instruction(schedule["bn"], stage.dtype, kn) + device_code("cuda/wgmma.cu")
        source, arguments = gemm.assemble(stage, schedule, device, knobs, kernel)
        launch = Launch(
            (*hopper.tensor_maps(stage, schedule), *arguments),
            grid=(Grid.of(gemm_of(stage), schedule).tiles * schedule["splits"],),
            block=(_threads(schedule),),
            shared_bytes=_shared_bytes(schedule),
            persistent=True,
        )
        return Program.of(source, launch)

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        block = ThreadBlock(
            threads=_threads(knobs),
            shared_bytes=_shared_bytes(knobs),
            registers=_registers(knobs),
            warp_m=knobs["bm"] // knobs["consumers"],
            warp_n=knobs["bn"],
            instruction_k=gemm.INSTRUCTION_K,
            stages=knobs["stages"],
            flops_per_cycle=costs.tensor_flops(device),
            shared_read_bytes=hopper.shared_read_bytes(knobs["bm"], knobs["bn"], knobs["bk"]),
            store_efficiency=np.where(knobs["tma_store"], TMA_STORE_EFFICIENCY, FRAGMENT_STORE_EFFICIENCY),
            persistent=True,
        )
        return plan_gemm(stage, knobs, block, device)


def _threads(knobs: Knobs) -> Column:
    """The consumer warpgroups, and the producer warp."""
    return costs.WARPGROUP_THREADS * knobs["consumers"] + costs.WARP_THREADS


def _registers(knobs: Knobs) -> Column:
    accumulators = knobs["bm"] * knobs["bn"] // (costs.WARPGROUP_THREADS * knobs["consumers"])
    limit = np.where(knobs["consumers"] > 1, MAX_REGISTERS_WITH_TWO_CONSUMERS, costs.MAX_THREAD_REGISTERS)
    return np.minimum(BASE_REGISTERS + REGISTERS_PER_ACCUMULATOR * accumulators, limit)


def _shared_bytes(knobs: Knobs) -> Column:
    """The parts of shared memory, in the order in which wgmma.cu lays them out."""
    pipeline = knobs["stages"] * (knobs["bm"] + knobs["bn"]) * knobs["bk"] * gemm.OPERAND_BYTES
    staged_output = knobs["tma_store"] * knobs["bm"] * knobs["bn"] * gemm.OPERAND_BYTES  # no tile, or one
    barriers = 2 * knobs["stages"] * hopper.BARRIER_BYTES  # `full` and `empty`
    return hopper.TILE_ALIGNMENT_BYTES + pipeline + staged_output + barriers + FLAG_BYTES
