"""What one kernel computes."""

import math
from dataclasses import dataclass
from functools import cached_property

from costmodel.kernels.lowering.contraction import ACCUMULATOR, Contraction, contraction_of, is_worth_tiling
from costmodel.kernels.lowering.loops import Group
from costmodel.kernels.lowering.nest import Nest, nests_of
from costmodel.kernels.lowering.row_wise import RowWise, row_wise_of
from costmodel.tasks.affine import plain, volume
from costmodel.tasks.formula import Load, Reduce, Shape, Value, walk
from costmodel.tasks.operators import ITEM_BYTES

MOST_PARTS = 256  # of one kernel's value; inlining can multiply them


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape
    dtype: str
    frozen: bool = False

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Stage:
    tensors: tuple[Tensor, ...]  # what it reads, then its output
    indices: Group
    value: Value
    dtype: str  # of the task, and so of a product's operands

    @property
    def output(self) -> Tensor:
        return self.tensors[-1]

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def size_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors)

    def tensor(self, name: str) -> Tensor:
        return next(tensor for tensor in self.tensors if tensor.name == name)

    @cached_property
    def contraction(self) -> Contraction | None:
        return contraction_of(*self._parts)

    @cached_property
    def row_wise(self) -> RowWise | None:
        return row_wise_of(*self._parts)

    @cached_property
    def nests(self) -> tuple[Nest, ...]:
        return nests_of(*self._parts)

    @cached_property
    def reductions(self) -> list[Reduce]:
        return [part for part in walk(self.value) if isinstance(part, Reduce)]

    @cached_property
    def has_large_gemm(self) -> bool:
        return any(map(is_worth_tiling, self.reductions))

    @property
    def is_gemm(self) -> bool:
        """Whether the GEMM families may run it. Tiles gain nothing for a batch of contractions with little reuse."""
        return self.contraction is not None and (self.has_large_gemm or self.contraction.batches == 1)

    @property
    def is_plain_gemm(self) -> bool:
        """Whether it is a `linear` or a `conv2d` and no more, however thin."""
        product = self.contraction
        return bool(
            product
            and product.epilogue is ACCUMULATOR
            and (product.x.image or product.x.is_matrix())
            and product.w.is_matrix()
        )

    @cached_property
    def weight(self) -> float:
        """By which stages are long or short on any device: their terms, and their bytes at a few terms each."""
        return sum(volume(r.free) * volume(r.indices) for r in self.reductions) + 8.0 * self.size_bytes

    @cached_property
    def nests_well(self) -> bool:
        """Whether a plain nest computes no reduction twice."""
        outermost = [
            r for r in walk(self.value, enter=lambda part: not isinstance(part, Reduce)) if isinstance(r, Reduce)
        ]
        inner = [(r, part) for r in self.reductions for part in walk(r.body) if isinstance(part, Reduce)]
        return all(volume(r.free) == volume(self.indices) for r in outermost) and all(
            volume(part.free) >= volume(r.body.free) for r, part in inner
        )

    @cached_property
    def is_sound(self) -> bool:
        """Whether some family computes it in one kernel, without repeating a reduction or leaving a product untiled."""
        if sum(1 for _ in walk(self.value)) > MOST_PARTS:
            return False
        return bool(self.contraction) or (not self.has_large_gemm and (self.nests_well or bool(self.row_wise)))

    @property
    def _parts(self) -> tuple[Value, Load, Group, dict[str, Shape]]:
        output = Load(self.output.name, tuple(map(plain, self.indices)))
        return self.value, output, self.indices, {tensor.name: tensor.shape for tensor in self.tensors}
