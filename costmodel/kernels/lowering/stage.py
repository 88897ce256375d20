"""What one kernel computes."""

import math
from dataclasses import dataclass
from functools import cached_property

from costmodel.kernels.lowering.contraction import ACCUMULATOR, Contraction, is_worth_tiling, match_contraction
from costmodel.kernels.lowering.long_sums import is_long_for_gemm
from costmodel.kernels.lowering.loops import Group
from costmodel.kernels.lowering.nest import Nest, nests_of
from costmodel.kernels.lowering.row_wise import RowWise, match_row_wise
from costmodel.kernels.lowering.sliding import Sliding, match_sliding
from costmodel.tasks.affine import plain, volume
from costmodel.tasks.dtypes import DTYPES
from costmodel.tasks.formula import Load, Reduce, Shape, Value, walk

MAX_NODES = 256  # of one kernel's value; inlining can multiply them
TERMS_PER_BYTE = 8.0  # roughly how many terms of a reduction take as long as moving one byte


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape
    dtype: str
    frozen: bool = False

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].item_bytes


@dataclass(frozen=True)
class Stage:
    """output[indices] = value, where the value reads only tensors that are in memory."""

    tensors: tuple[Tensor, ...]  # what it reads, then its output
    indices: Group
    value: Value
    dtype: str  # of the task, and so of a GEMM's operands

    @property
    def output(self) -> Tensor:
        return self.tensors[-1]

    @property
    def item_bytes(self) -> int:
        return DTYPES[self.dtype].item_bytes

    @property
    def size_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors)

    def tensor(self, name: str) -> Tensor:
        return next(tensor for tensor in self.tensors if tensor.name == name)

    @cached_property
    def contraction(self) -> Contraction | None:
        return match_contraction(*self._parts)

    @cached_property
    def row_wise(self) -> RowWise | None:
        return match_row_wise(*self._parts)

    @cached_property
    def sliding(self) -> Sliding | None:
        return match_sliding(*self._parts)

    @cached_property
    def nests(self) -> tuple[Nest, ...]:
        return nests_of(*self._parts)

    @cached_property
    def reductions(self) -> list[Reduce]:
        return [part for part in walk(self.value) if isinstance(part, Reduce)]

    @cached_property
    def is_too_long_for_gemm(self) -> bool:
        return any(is_long_for_gemm(reduction, self.dtype) for reduction in self.reductions)

    @cached_property
    def has_large_gemm(self) -> bool:
        """Whether one of its reductions reuses both operands enough to be worth tiling."""
        return any(map(is_worth_tiling, self.reductions))

    @property
    def is_gemm(self) -> bool:
        """Whether the GEMM families may run it. Tiles gain nothing for a batch of contractions with little reuse."""
        return self.contraction is not None and (self.has_large_gemm or self.contraction.batches == 1)

    @property
    def is_plain_gemm(self) -> bool:
        """Whether it is a `linear` or a `conv2d` and no more, however thin."""
        gemm = self.contraction
        if gemm is None or gemm.epilogue is not ACCUMULATOR:
            return False
        return (gemm.x.image is not None or gemm.x.is_matrix()) and gemm.w.is_matrix()

    @cached_property
    def rough_cost(self) -> float:
        """Its terms, and its bytes at a few terms each. It orders stages by their time, on no device in particular."""
        terms = sum(volume(reduction.free) * volume(reduction.indices) for reduction in self.reductions)
        return terms + TERMS_PER_BYTE * self.size_bytes

    @cached_property
    def nests_well(self) -> bool:
        """Whether a plain loop nest computes no reduction twice."""
        for part in walk(self.value, enter=lambda part: not isinstance(part, Reduce)):
            if isinstance(part, Reduce) and volume(part.free) != volume(self.indices):
                return False
        for outer in self.reductions:
            for part in walk(outer.body):
                if isinstance(part, Reduce) and volume(part.free) < volume(outer.body.free):
                    return False
        return True

    @cached_property
    def is_sound(self) -> bool:
        """Whether some family computes it in one kernel, without repeating a reduction or leaving a GEMM untiled."""
        if len(list(walk(self.value))) > MAX_NODES:
            return False
        if self.contraction:
            return True
        return not self.has_large_gemm and (self.nests_well or self.row_wise is not None)

    @property
    def _parts(self) -> tuple[Value, Load, Group, dict[str, Shape]]:
        output = Load(self.output.name, tuple(map(plain, self.indices)))
        return self.value, output, self.indices, {tensor.name: tensor.shape for tensor in self.tensors}
