"""The `simt` family: a tiled GEMM on CUDA cores, for every GEMM that the tensor-core families cannot take.

A block computes `bm` by `bn` outputs in steps of `bk`, and each of its threads `tm` by `tn` of them.
"""

import itertools

from collectors.device import Device
from collectors.program import Launch, Program
from costmodel.backends.cuda import costs, gemm
from costmodel.backends.cuda.gemm_plan import ThreadBlock, plan_gemm
from costmodel.backends.cuda.grid import Grid, with_splits
from costmodel.kernels.family import device_code, gemm_of
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, Plan
from costmodel.kernels.schedule import Knobs, Schedule

TILE_ROWS = (8, 16, 32, 64, 128)
TILE_COLUMNS = (32, 64, 128)
TILE_DEPTHS = (8, 16, 32)
THREAD_TILES = ((4, 4), (4, 8), (8, 8))
MAX_THREADS = 256
MAX_STATIC_SHARED_BYTES = 48 << 10
MAX_COPIES = 24  # the values that a thread holds in registers for the next step
THIN_TILE_ROWS = 16  # a tile this thin has few threads, so each may hold more
MAX_THIN_TILE_COPIES = 48

# The layout of shared memory in simt.cu.
STAGES = 2
SHARED_VALUE_BYTES = 4  # tiles are kept in float32, whatever the dtype
TILE_PADDING = 4  # values after each line of a tile
FLAG_BYTES = 16  # split-K's flag, with its alignment

VALUES_PER_SHARED_LOAD = 4  # a float4
SHARED_READ_SHARE = 0.5  # neighbouring threads read the same values, which are broadcast
MATRIX_COPY_INSTRUCTIONS = 6  # to bring one value from global into shared memory
WINDOW_COPY_INSTRUCTIONS = 12
BASE_REGISTERS = 32
REGISTERS_PER_COPY = 2
STORE_EFFICIENCY = 0.25  # each thread stores single values


def _threads(knobs: Knobs) -> Column:
    return (knobs["bm"] // knobs["tm"]) * (knobs["bn"] // knobs["tn"])


def _shared_bytes(knobs: Knobs) -> Column:
    line_values = (knobs["bm"] + TILE_PADDING) + (knobs["bn"] + TILE_PADDING)
    return STAGES * knobs["bk"] * line_values * SHARED_VALUE_BYTES + FLAG_BYTES


def _copies(knobs: Knobs) -> Column:
    """The values that each thread copies in a step of K."""
    return (knobs["bm"] + knobs["bn"]) * knobs["bk"] // _threads(knobs)


def _kernels() -> list[dict[str, int]]:
    kernels = []
    for bm, bn, bk, (tm, tn) in itertools.product(TILE_ROWS, TILE_COLUMNS, TILE_DEPTHS, THREAD_TILES):
        knobs = {"bm": bm, "bn": bn, "bk": bk, "tm": tm, "tn": tn}
        max_copies = MAX_THIN_TILE_COPIES if bm <= THIN_TILE_ROWS else MAX_COPIES
        if (
            costs.WARP_THREADS <= _threads(knobs) <= MAX_THREADS
            and _shared_bytes(knobs) <= MAX_STATIC_SHARED_BYTES
            and _copies(knobs) <= max_copies
        ):
            kernels.append(knobs)
    return kernels


KERNELS = _kernels()


class Simt:
    name = "simt"
    version = 1
    kind = "cuda"
    compiled = ("bm", "bn", "bk", "tm", "tn")
    knobs = (*compiled, "splits")

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        if not gemm.supports(stage):
            return []
        return with_splits(self.name, gemm_of(stage), KERNELS)

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        # The kernel itself reads only float32 and float16.
        operands = None if stage.dtype == "bfloat16" else gemm.plain_operands(stage)
        reads_float16 = operands is not None and stage.dtype == "float16"
        knobs = {"half": int(reads_float16)} | {knob: schedule[knob] for knob in self.compiled}
        source, arguments = gemm.assemble(
            stage,
            schedule,
            device,
            knobs,
            device_code("cuda/simt.cu"),
            operand_width=None if operands else 1,
            max_epilogue_width=1,
        )
        launch = Launch(
            (*gemm.operand_pointers(operands), *arguments),
            grid=(Grid.of(gemm_of(stage), schedule).tiles * schedule["splits"],),
            block=(_threads(schedule),),
        )
        return Program.of(source, launch)

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        threads = _threads(knobs)
        copies = _copies(knobs)
        # What a thread does for one value of K. FMAs, loads and address arithmetic all share the same schedulers.
        fmas = knobs["tm"] * knobs["tn"]
        operand_values = knobs["tm"] + knobs["tn"]
        copy_instructions = WINDOW_COPY_INSTRUCTIONS if gemm.has_windows(stage) else MATRIX_COPY_INSTRUCTIONS
        issued = fmas + operand_values / VALUES_PER_SHARED_LOAD + copies / knobs["bk"] * copy_instructions
        block = ThreadBlock(
            threads=threads,
            shared_bytes=_shared_bytes(knobs),
            registers=BASE_REGISTERS + fmas + operand_values + REGISTERS_PER_COPY * copies,
            warp_m=knobs["tm"],
            warp_n=knobs["tn"],
            instruction_k=1,
            stages=STAGES,
            flops_per_cycle=2 * costs.fma_lanes(device) * fmas / issued,
            shared_read_bytes=threads * operand_values * knobs["bk"] * SHARED_VALUE_BYTES * SHARED_READ_SHARE,
            store_efficiency=STORE_EFFICIENCY,
        )
        return plan_gemm(stage, knobs, block, device)
