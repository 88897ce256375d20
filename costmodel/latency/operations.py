"""What a module asks of PyTorch, as plain values: operators, their tensors' shapes, and the order of the calls."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

READ_BACK = "read_back"  # the name of a call at which the host waits for a value from the GPU


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    item_bytes: int

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape)

    @property
    def stored_bytes(self) -> int:
        """A broadcast axis repeats what is stored, so it does not count."""
        sizes = (size for size, stride in zip(self.shape, self.strides, strict=True) if stride or not size)
        return math.prod(sizes) * self.item_bytes

    @property
    def is_contiguous(self) -> bool:
        return self.is_dense_in(tuple(range(len(self.shape))))

    @property
    def is_channels_last(self) -> bool:
        return len(self.shape) >= 4 and self.is_dense_in((0, *range(2, len(self.shape)), 1))

    @property
    def is_dense(self) -> bool:
        """Whether it is contiguous in some order of its axes."""
        return self.is_dense_in(tuple(sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])))

    def is_dense_in(self, order: tuple[int, ...]) -> bool:
        """Whether its values lie without gaps when the axes are nested in that order, the outermost first."""
        expected = 1
        for axis in reversed(order):
            if self.shape[axis] != 1 and self.strides[axis] != expected:
                return False
            expected *= self.shape[axis]
        return True

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Operation(NamedTuple):
    """An ATen operator with its arguments. Equal layers have equal operations."""

    name: str  # such as "addmm"; an in-place operator has the name of the plain one
    arguments: tuple[tuple[str, Any], ...]  # by the names in the operator's schema; tensors are `TensorSpec`s
    outputs: tuple[TensorSpec, ...]
    pointwise: bool = False

    def argument(self, name: str, default: Any = None) -> Any:
        return dict(self.arguments).get(name, default)

    @property
    def inputs(self) -> list[TensorSpec]:
        return [spec for _, value in self.arguments for spec in _specs_in(value)]


def _specs_in(value: Any) -> list[TensorSpec]:
    if isinstance(value, TensorSpec):
        return [value]
    return [spec for item in value for spec in _specs_in(item)] if isinstance(value, tuple) else []


class Call(NamedTuple):
    """One run of an operation."""

    operation: Operation
    module: str  # the path of the innermost module, such as "layers.0.mlp"
    producers: tuple[int, ...]  # the positions of the calls that wrote its inputs
    host_steps: int  # views and module calls since the call before, which cost only the host's time


@dataclass(frozen=True)
class EagerTrace:
    """One forward pass. It holds for any GPU."""

    calls: list[Call]
    weight_bytes: int
    activation_bytes: int  # the most that are alive at once, with the inputs
