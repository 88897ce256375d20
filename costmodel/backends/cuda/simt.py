"""The `simt` family: tiles on CUDA cores, for every product that the tensor-core families cannot take."""

import itertools

from collectors.device import Device
from collectors.program import Launch, Pointer, Program
from costmodel.backends.cuda import costs, products
from costmodel.backends.cuda.grid import Grid, with_splits
from costmodel.kernels.family import device_code, product_of
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, Plan
from costmodel.kernels.schedule import Knobs, Schedule

STATIC_SHARED_LIMIT = 48 << 10
MOST_COPIES = 24  # values that a thread holds in registers for the next step


def _threads(knobs: Knobs) -> Column:
    return knobs["bm"] // knobs["tm"] * (knobs["bn"] // knobs["tn"])


def _shared_bytes(knobs: Knobs) -> Column:
    return 2 * knobs["bk"] * (knobs["bm"] + knobs["bn"] + 8) * 4 + 16


def _copies(knobs: Knobs) -> Column:
    return (knobs["bm"] + knobs["bn"]) * knobs["bk"] // _threads(knobs)


KERNELS = [
    knobs
    for bm, bn, bk, (tm, tn) in itertools.product(
        (8, 16, 32, 64, 128), (32, 64, 128), (8, 16, 32), ((4, 4), (4, 8), (8, 8))
    )
    if 32 <= _threads(knobs := {"bm": bm, "bn": bn, "bk": bk, "tm": tm, "tn": tn}) <= 256
    and _shared_bytes(knobs) <= STATIC_SHARED_LIMIT
    and _copies(knobs) <= MOST_COPIES * (2 if bm <= 16 else 1)
]


class Simt:
    name, version, kind = "simt", 1, "cuda"
    knobs = (*KERNELS[0], "splits")
    compiled = knobs[:-1]

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        return with_splits(self.name, product_of(stage), KERNELS) if products.fits(stage) else []

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        operands = None if stage.dtype == "bfloat16" else products.plain_operands(stage)
        knobs = {"half": int(bool(operands) and stage.dtype == "float16"), **{k: schedule[k] for k in self.compiled}}
        source, arguments = products.assemble(
            stage, schedule, device, knobs, device_code("cuda/simt.cu"), operand_width=int(not operands), finish=1
        )
        launch = Launch(
            (*map(Pointer, operands or (0, 0)), *arguments),
            grid=(Grid.of(product_of(stage), schedule).tiles * schedule["splits"],),
            block=(_threads(schedule),),
        )
        return Program.of(source, launch)

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        tm, tn, threads = knobs["tm"], knobs["tn"], _threads(knobs)
        # Loads, address arithmetic and the FMAs all pass through the same schedulers.
        per_copy = 12 if len(product_of(stage).x.summed) > 1 else 6
        issued = tm * tn + (tm + tn) / 4 + _copies(knobs) / knobs["bk"] * per_copy
        block = costs.Block(
            threads=threads,
            shared_bytes=_shared_bytes(knobs),
            registers=32 + tm * tn + tm + tn + 2 * _copies(knobs),
            warp_m=tm,
            warp_n=tn,
            instruction_k=1,
            stages=2,
            flops_per_cycle=2 * costs.fma_lanes(device) * tm * tn / issued,
            shared_read_bytes=threads * (tm + tn) * knobs["bk"] * 2,  # neighbouring threads share about half of it
            store_efficiency=0.25,
        )
        return costs.tiled_plan(stage, knobs, block, device)
