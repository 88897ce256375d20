"""Tasks, and the two operators that most layers are: `linear` and `conv2d`."""

import json
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np

from costmodel.tasks import library
from costmodel.tasks.affine import volume
from costmodel.tasks.dtypes import DTYPES, OPERATOR_DTYPES
from costmodel.tasks.errors import TaskError
from costmodel.tasks.formula import Formula, Reduce, Shape, walk
from costmodel.tasks.limits import MAX_SIZE
from costmodel.tasks.parser import parse
from costmodel.tasks.printer import canonical
from costmodel.tasks.reference import evaluate


class GemmSize(NamedTuple):
    """The size of a statement or a reduction, as if it were a GEMM."""

    rows: int
    columns: int
    terms: int

    @property
    def flops(self) -> int:
        """Two for each term of a reduction, and one for each value of any other statement."""
        values = self.rows * self.columns
        return 2 * values * self.terms if self.terms > 1 else values


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """What is tuned: a computation at certain sizes."""

    is_runnable: ClassVar[bool] = False  # whether its programs can be built, and not only replayed from records
    is_operator: ClassVar[bool] = False  # whether it has a formula, from which costmodel generates its kernels
    is_gemm: ClassVar[bool] = False  # whether it is a `linear` or a `conv2d`

    dtype: str | None = None  # None until a device decides

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def extents(self) -> tuple[int, ...]:
        """The sizes by which the distance between two tasks is measured."""

    @property
    def recorded_sizes(self) -> str | None:
        """What a record needs besides the name to say what the task is, as JSON."""
        return None

    def with_dtype(self, dtype: str | None) -> Self:
        return replace(self, dtype=dtype)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, kw_only=True)
class RecordedTask(Task):
    """A task known only from records, such as that of a user's kernel. It can be learned and replayed, but not run."""

    label: str
    sizes: tuple[tuple[str, int], ...] = ()

    @property
    def name(self) -> str:
        return self.label

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(size for _, size in self.sizes)

    @property
    def recorded_sizes(self) -> str:
        return json.dumps(dict(self.sizes))


@dataclass(frozen=True, kw_only=True)
class Operator(Task):
    """A task that has a formula, from which its kernels are generated."""

    is_runnable = True
    is_operator = True

    def __post_init__(self) -> None:
        if self.dtype is not None and self.dtype not in OPERATOR_DTYPES:
            raise TaskError(f"dtype {self.dtype!r} is not supported; use one of {', '.join(OPERATOR_DTYPES)}")

    @property
    @abstractmethod
    def formula(self) -> Formula:
        """What it computes, in the canonical spelling."""

    @property
    @abstractmethod
    def input_shapes(self) -> dict[str, Shape]:
        """The inputs' names and shapes as the caller sees them. The formula may divide an axis further."""

    @property
    def output_shape(self) -> Shape:
        return self.formula.output.shape

    @property
    def frozen(self) -> frozenset[int]:
        """The positions of the inputs that stay the same from call to call."""
        return frozenset()

    def reference(self, *inputs: np.ndarray) -> np.ndarray:
        """The result in float64, by NumPy: it shares no code with the generated kernels."""
        shaped = [np.reshape(array, shape) for array, (_, shape) in zip(inputs, self.formula.inputs, strict=True)]
        return evaluate(self.formula, shaped).reshape(self.output_shape)

    @cached_property
    def work(self) -> list[GemmSize]:
        """The size of each reduction, and of each statement that has none."""
        work = []
        for statement in self.formula.statements:
            reductions = [part for part in walk(statement.value) if isinstance(part, Reduce)]
            parts = [(reduction.free, volume(reduction.indices)) for reduction in reductions]
            for outputs, terms in parts or [(frozenset(statement.indices), 1)]:
                columns = next((index.extent for index in reversed(statement.indices) if index in outputs), 1)
                work.append(GemmSize(volume(outputs) // columns, columns, terms))
        return work

    @property
    def mnk(self) -> tuple[int, int, int]:
        """The rows, columns and terms of its largest part."""
        rows, columns, terms = max(self.work, key=math.prod)
        return rows, columns, terms

    @property
    def extents(self) -> tuple[int, ...]:
        return self.mnk

    @property
    def flops(self) -> int:
        return sum(part.flops for part in self.work)

    @property
    def streamed_values(self) -> int:
        """How many values each launch must fetch from memory, however little arithmetic it does."""
        return sum(self.tensor_bytes) // self.item_bytes

    @property
    def item_bytes(self) -> int:
        return DTYPES[self.dtype or "float32"].item_bytes

    @property
    def tensor_bytes(self) -> tuple[int, ...]:
        """The size of each input, and of the output."""
        return tuple(self.item_bytes * math.prod(shape) for shape in (*self.input_shapes.values(), self.output_shape))


@dataclass(frozen=True, kw_only=True)
class GemmOperator(Operator):
    """A GEMM of an [M,K] operand and transposed [N,K] weights. Its sizes are its fields."""

    is_gemm = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for field in fields(self):
            if field.name != "dtype":
                require_size(self.name, field.name, getattr(self, field.name))

    @property
    @abstractmethod
    def definition(self) -> library.Definition: ...

    @cached_property
    def formula(self) -> Formula:
        return canonical(parse(self.definition.text, {**self.input_shapes, "y": self.output_shape}))

    @property
    def input_shapes(self) -> dict[str, Shape]:
        return dict(self.definition.inputs)

    @property
    def output_shape(self) -> Shape:
        return self.definition.output

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.mnk)

    @property
    def streamed_values(self) -> int:
        """Only the weights count: the rest grows with the arithmetic."""
        _, n, k = self.mnk
        return n * k


@dataclass(frozen=True, kw_only=True)
class Linear(GemmOperator):
    """y[M,N] = x[M,K] times the transpose of w[N,K], as in `torch.nn.functional.linear`."""

    m: int
    n: int
    k: int

    @property
    def name(self) -> str:
        return f"linear-{self.m}x{self.n}x{self.k}"

    @property
    def mnk(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k

    @cached_property
    def definition(self) -> library.Definition:
        return library.linear(self.m, self.n, self.k)


@dataclass(frozen=True, kw_only=True)
class Conv2d(GemmOperator):
    """A dense convolution of an NHWC image with square OHWC filters."""

    batch: int
    height: int
    width: int
    channels: int
    outputs: int
    filter: int
    stride: int
    padding: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.filter > min(self.height, self.width) + 2 * self.padding:
            raise TaskError(f"{self.name}: the filter is larger than the padded image")
        pixels = self.batch * (self.height + 2 * self.padding) * (self.width + 2 * self.padding)
        if max(pixels, *self.mnk) > MAX_SIZE:
            raise TaskError(f"{self.name}: an image's pixels and a filter's values must number at most {MAX_SIZE:,}")

    @property
    def name(self) -> str:
        padding = "" if self.padding == self.filter // 2 else f"p{self.padding}"
        image = f"{self.height}x{self.width}x{self.channels}"
        return f"conv2d-b{self.batch}-{image}-o{self.outputs}-f{self.filter}s{self.stride}{padding}"

    @property
    def mnk(self) -> tuple[int, int, int]:
        return math.prod(self.output_shape[:3]), self.outputs, self.filter**2 * self.channels

    @cached_property
    def definition(self) -> library.Definition:
        image = (self.batch, self.height, self.width, self.channels)
        return library.conv2d(image, self.outputs, library.Window(self.filter, self.stride, self.padding))


def require_size(task_name: str, field: str, size: int) -> None:
    minimum = 0 if field == "padding" else 1
    if not minimum <= size <= MAX_SIZE:
        raise TaskError(f"{task_name}: {field} is {size}, but must be from {minimum} to {MAX_SIZE:,}")
