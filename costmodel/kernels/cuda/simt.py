"""The `simt` family: tiles on CUDA cores, for every task that the tensor-core families cannot take."""

import itertools
from functools import cache

from collectors.device import Device
from collectors.program import Launch, Pointer, Program, Source
from costmodel.kernels.cuda import costs
from costmodel.kernels.cuda.grid import Grid, architecture, trailing_arguments, with_splits
from costmodel.kernels.family import defines, device_code
from costmodel.kernels.plan import Column, Plan
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.tasks.operators import Conv2d, Operator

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
    name, version = "simt", 1
    knobs = (*KERNELS[0], "splits")

    def space(self, task: Operator, device: Device) -> list[Schedule]:
        return with_splits(self.name, task, KERNELS) if device.kind == "cuda" else []

    def program(self, task: Operator, schedule: Schedule, device: Device) -> Program:
        form = {"conv": int(isinstance(task, Conv2d)), "half": int(task.dtype == "float16")}
        launch = Launch(
            (Pointer(0), Pointer(1), *trailing_arguments(task, schedule)),
            grid=(Grid.of(task, schedule).tiles * schedule["splits"],),
            block=(_threads(schedule),),
        )
        return Program(_source(architecture(device), **form, **{k: schedule[k] for k in KERNELS[0]}), launch)

    def plan(self, task: Operator, knobs: Knobs, device: Device) -> Plan:
        tm, tn, threads = knobs["tm"], knobs["tn"], _threads(knobs)
        # Loads, address arithmetic and the FMAs all pass through the same schedulers.
        issued = tm * tn + (tm + tn) / 4 + _copies(knobs) / knobs["bk"] * (12 if isinstance(task, Conv2d) else 6)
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
        return costs.tiled_plan(task, knobs, block, device)


@cache
def _source(option: str, **knobs: int) -> Source:
    return Source("cuda", defines(knobs) + device_code("cuda/common.cuh", "cuda/simt.cu"), (option,))
