"""Tasks, and the two operators that most layers are: `linear` and `conv2d`."""

import json
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np

from costmodel.tasks.affine import volume
from costmodel.tasks.errors import TaskError
from costmodel.tasks.formula import Formula, Reduce, Shape, walk
from costmodel.tasks.parser import MAX_SIZE, parse
from costmodel.tasks.printer import canonical
from costmodel.tasks.reference import evaluate

ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    dtype: str | None = None  # None until a device decides

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def extents(self) -> tuple[int, ...]:
        """The sizes by which tasks are near or far."""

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

    def __post_init__(self) -> None:
        if self.dtype is not None and self.dtype not in ITEM_BYTES:
            raise TaskError(f"dtype {self.dtype!r} is not supported; use one of {', '.join(ITEM_BYTES)}")

    @property
    @abstractmethod
    def formula(self) -> Formula:
        """In its canonical spelling."""

    @property
    @abstractmethod
    def input_shapes(self) -> dict[str, Shape]:
        """As the caller sees them. The formula may divide an axis further."""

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
    def work(self) -> list[tuple[int, int, int]]:
        """The rows, columns and terms of each statement and each reduction."""
        work = []
        for statement in self.formula.statements:
            reductions = [part for part in walk(statement.value) if isinstance(part, Reduce)]
            for free, terms in [(r.free, volume(r.indices)) for r in reductions] or [(frozenset(statement.indices), 1)]:
                columns = next((index.extent for index in reversed(statement.indices) if index in free), 1)
                work.append((volume(free) // columns, columns, terms))
        return work

    @property
    def mnk(self) -> tuple[int, int, int]:
        """Of its largest part."""
        return max(self.work, key=math.prod)

    @property
    def extents(self) -> tuple[int, ...]:
        return self.mnk

    @property
    def flops(self) -> int:
        """Two for each term of a reduction, and one for each value of any other statement."""
        return sum(rows * columns * terms * min(terms, 2) for rows, columns, terms in self.work)

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype or "float32"]

    @property
    def tensor_bytes(self) -> tuple[int, ...]:
        """Of each input, and of the output."""
        return tuple(self.item_bytes * math.prod(shape) for shape in (*self.input_shapes.values(), self.output_shape))


@dataclass(frozen=True, kw_only=True)
class GemmOperator(Operator):
    """Of an [M,K] operand and transposed [N,K] weights. Its sizes are its fields."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for field in fields(self):
            least = 0 if field.name == "padding" else 1
            if field.name != "dtype" and not least <= (size := getattr(self, field.name)) <= MAX_SIZE:
                raise TaskError(f"{self.name}: {field.name} is {size}, but must be from {least} to {MAX_SIZE:,}")

    @property
    @abstractmethod
    def text(self) -> str: ...

    @cached_property
    def formula(self) -> Formula:
        return canonical(parse(self.text, {**self.input_shapes, "y": self.output_shape}))

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.mnk)


@dataclass(frozen=True, kw_only=True)
class Linear(GemmOperator):
    m: int
    n: int
    k: int

    @property
    def name(self) -> str:
        return f"linear-{self.m}x{self.n}x{self.k}"

    @property
    def mnk(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k

    @property
    def input_shapes(self) -> dict[str, Shape]:
        return {"x": (self.m, self.k), "w": (self.n, self.k)}

    @property
    def output_shape(self) -> Shape:
        return self.m, self.n

    @property
    def text(self) -> str:
        return "y[i,j] = sum(x[i,k] * w[j,k])"


@dataclass(frozen=True, kw_only=True)
class Conv2d(GemmOperator):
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

    @property
    def input_shapes(self) -> dict[str, Shape]:
        return {
            "x": (self.batch, self.height, self.width, self.channels),
            "w": (self.outputs, self.filter, self.filter, self.channels),
        }

    @property
    def output_shape(self) -> Shape:
        rows, columns = (
            (side + 2 * self.padding - self.filter) // self.stride + 1 for side in (self.height, self.width)
        )
        return self.batch, rows, columns, self.outputs

    @property
    def text(self) -> str:
        rows, columns = (f"{self.stride}*{at}+{tap}-{self.padding}" for at, tap in ("pr", "qs"))
        return f"y[b,p,q,o] = sum(x[b,{rows},{columns},c] * w[o,r,s,c], r={self.filter}, s={self.filter})"
