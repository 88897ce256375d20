"""What `outer` and `winograd` share: the outer-product micro-kernel of panels.h.

It broadcasts `mr` values of a against `nv` vectors of b, which is first packed into panels of that width.
"""

from dataclasses import dataclass
from functools import lru_cache

from costmodel.backends.cpu.blocking import copy_stride
from costmodel.backends.cpu.isas import COMPUTE_DTYPE, MAX_LANES
from costmodel.kernels.codegen.dialects import C_TYPES
from costmodel.kernels.family import gemm_of
from costmodel.kernels.lowering.contraction import Access
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, round_up
from costmodel.tasks.affine import volume

# By the number of vector registers: each (mr, nv) whose accumulators and operands fit them.
REGISTER_TILES = {16: ((6, 2), (4, 3), (4, 2), (8, 1)), 32: ((6, 4), (8, 3), (12, 2), (8, 2))}
MAX_PACKED_GROWTH = 2  # b is packed in advance only if it has at most this many times its tensors' values
TRANSPOSE_CYCLES = 0.3  # for each value
MICRO_KERNEL_CYCLES = 40  # to enter and leave one


@dataclass(frozen=True, kw_only=True)
class PanelOperands:
    """A GEMM's operands as the micro-kernel takes them."""

    a: Access  # is broadcast
    b: Access  # is packed into panels
    b_transposed: bool  # whether memory runs along b's rows, so that packing it is a plain copy
    frozen_tensors: frozenset[str]  # b's tensors, if its panels can be made once and kept. Otherwise empty
    panel_dtype: str  # panels that are kept have the task's dtype, and those that are made at each call float32

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(stage: Stage, swap: int) -> "PanelOperands":
        """With x as a and w as b, or with `swap` the other way round."""
        gemm = gemm_of(stage)
        a, b = (gemm.w, gemm.x) if swap else (gemm.x, gemm.w)
        tensors = [stage.tensor(name) for name in b.tensors]
        stored_bytes = sum(tensor.size_bytes for tensor in tensors)
        # An image's windows would take many times its size.
        stays_small = stage.item_bytes * volume(b.value.free) <= MAX_PACKED_GROWTH * stored_bytes
        worth_keeping = stays_small and all(tensor.frozen for tensor in tensors)
        return PanelOperands(
            a=a.along_runs,
            b=b.along_own if b.transposed else b.along_runs,
            b_transposed=b.transposed,
            frozen_tensors=frozenset(b.tensors if worth_keeping else ()),
            panel_dtype=stage.dtype if worth_keeping else COMPUTE_DTYPE,
        )

    @property
    def macros(self) -> dict[str, object]:
        """What panels.h and packing.h need to know of b."""
        return {
            "packed": int(bool(self.frozen_tensors)),
            "b_transposed": int(self.b_transposed),
            "panel_type": C_TYPES[self.panel_dtype],
        }


def computed_rows(rows: Column, mr: Column) -> Column:
    """How many rows the micro-kernels compute to cover these. An edge gets a tile of half the height."""
    return 1.0 * round_up(rows, mr // 2)


def copies_values(length: Column) -> Column:
    """The scratch for rows of this length that are copied on their way to a transpose, which takes one in each lane."""
    return MAX_LANES * copy_stride(length)


def packing_values(stage: Stage, kc: Column, nc: Column, panel_width: Column) -> Column:
    """The scratch of `prepare` in packing.h: copied rows, and one panel in float32 if it is to be rounded."""
    return copies_values(kc + nc) + (0 if stage.dtype == COMPUTE_DTYPE else kc * panel_width)
