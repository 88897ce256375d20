"""Plans for Triton's usual GEMM kernel, which works much as our `mma` and `simt` families do.

A config has the knobs `bm`, `bn`, `bk`, `warps` and `stages`, and may have `splits`. It is planned as our schedule of
the same tile, and then slowed down if Triton would not pipeline it or would spill registers.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from collectors.device import Device
from costmodel.backends.cuda import costs, gemm
from costmodel.backends.cuda.mma import MIN_WARP_TILE_SIDE, STAGES, Mma
from costmodel.backends.cuda.simt import BASE_REGISTERS, REGISTERS_PER_COPY, Simt
from costmodel.kernels.lowering.fusion import fusions
from costmodel.kernels.plan import Column, Plan, ceil_div, knob_plan
from costmodel.kernels.schedule import Knobs, Schedule, knob_columns
from costmodel.tasks.limits import MAX_SIZE
from costmodel.tasks.operators import Linear

FAMILY = "triton_gemm"
OTHER_CHOICES = "inductor"  # the family of what Inductor may choose besides, such as cuBLAS
KNOBS = ("bm", "bn", "bk", "warps", "stages")
MIN_PIPELINED_STAGES = 3  # with fewer, Triton has one buffer, and loads do not overlap the MMAs
UNPIPELINED_SLOWDOWN = 1.5  # chosen on the training shapes of benchmarks/triton_gemm.py
FLOAT32_BYTES = 4
MAX_KNOB = 4096
WARPS = (1, 2, 4, 8, 16, 32)
USUAL_CONFIGS = knob_columns(
    [Schedule.of(FAMILY, bm=side, bn=side, bk=32, warps=4, stages=4) for side in (32, 64, 128)]
)


@dataclass(frozen=True, kw_only=True)
class TritonGemm:
    """A GEMM of an [M,K] and a [K,N] operand."""

    m: int
    n: int
    k: int
    item_bytes: int
    tensor_cores: bool = True  # float32 uses them only as TF32

    @classmethod
    def of_sizes(cls, sizes: Mapping[str, float]) -> "TritonGemm | None":
        """The GEMM of a recorded task, if its sizes describe one."""
        mnk = [sizes.get(name, 0) for name in "mnk"]
        item_bytes = int(sizes.get("item_bytes", gemm.OPERAND_BYTES))
        if not 1 <= item_bytes <= FLOAT32_BYTES or not all(1 <= size <= MAX_SIZE // FLOAT32_BYTES for size in mnk):
            return None
        m, n, k = map(int, mnk)
        return cls(m=m, n=n, k=k, item_bytes=item_bytes, tensor_cores=bool(sizes.get("tensor_cores", True)))

    @property
    def family(self) -> Mma | Simt:
        return Mma() if self.tensor_cores else Simt()

    @cached_property
    def task(self) -> Linear:
        """The task of ours that costs the same."""
        if not self.tensor_cores:
            return Linear(m=self.m, n=self.n, k=self.k, dtype="float32")
        return Linear(m=self.m, n=self.n, k=self._in_float16(self.k), dtype="float16")

    def our_knobs(self, knobs: Knobs) -> Knobs:
        """The knobs of `family` that come nearest to these configs."""
        bm = knobs["bm"]
        bn = knobs["bn"]
        tile = {"bm": bm, "bn": bn, "splits": knobs.get("splits", np.ones_like(bm))}
        if not self.tensor_cores:
            outputs = np.maximum(1, bm * bn // _threads(knobs))
            tm = 2 ** (np.log2(outputs).astype(int) // 2)
            return tile | {"bk": knobs["bk"], "tm": tm, "tn": outputs // tm}
        # Triton halves the longer side of a warp's tile until all warps are placed.
        halvings_of_m = np.ceil(np.log2(knobs["warps"] * bm / bn) / 2).clip(0).astype(int)
        warps_m = np.minimum(2**halvings_of_m, np.minimum(knobs["warps"], ceil_div(bm, MIN_WARP_TILE_SIDE)))
        return tile | {
            "bk": self._in_float16(knobs["bk"]),
            "stages": np.maximum(knobs["stages"], min(STAGES)),
            "warps_m": warps_m,
            "warps_n": np.minimum(knobs["warps"] // warps_m, bn),
        }

    def slowdown(self, knobs: Knobs) -> Column:
        """How much longer than our kernel each config takes, if it is not pipelined or spills registers."""
        threads = _threads(knobs)
        copies = (knobs["bm"] + knobs["bn"]) * knobs["bk"] / threads
        per_copy = self.item_bytes / costs.REGISTER_BYTES if self.tensor_cores else REGISTERS_PER_COPY
        registers = BASE_REGISTERS + knobs["bm"] * knobs["bn"] / threads + per_copy * copies
        spilling = np.maximum(1, registers / costs.MAX_THREAD_REGISTERS)
        return spilling * np.where(knobs["stages"] < MIN_PIPELINED_STAGES, UNPIPELINED_SLOWDOWN, 1)

    def plan(self, knobs: Knobs, device: Device) -> Plan:
        """Plans configs. A choice without a tile, such as cuBLAS, is estimated as the best of a few usual configs."""
        if "bm" not in knobs:
            return replace(knob_plan(knobs), time_us=self.plan(USUAL_CONFIGS, device).time_us.min())
        (stage,) = fusions(self.task)[0]
        plan = self.family.plan(stage, self.our_knobs(knobs), device)
        slowdown = self.slowdown(knobs)
        return replace(plan, knobs=knobs, time_us=plan.time_us * slowdown, facts=plan.facts | {"slowdown": slowdown})

    def _in_float16(self, depth: Column) -> Column:
        """Tensor cores take as long for the same bytes of K, whatever the dtype."""
        return ceil_div(depth * self.item_bytes, gemm.OPERAND_BYTES)


def is_plannable(knobs: Mapping[str, object]) -> bool:
    """Whether a config has all the knobs, as whole numbers that Triton could take."""
    values = [*(knobs.get(name) for name in KNOBS), knobs.get("splits", 1)]
    if not all(isinstance(value, int) and 0 <= value <= MAX_KNOB for value in values):
        return False
    return all(knobs.get(name, 1) for name in ("bm", "bn", "bk", "splits")) and knobs["warps"] in WARPS


def _threads(knobs: Knobs) -> Column:
    return costs.WARP_THREADS * knobs["warps"]
