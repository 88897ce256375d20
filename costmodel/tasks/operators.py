"""The built-in operators. Each is a product of an [M,K] operand and transposed [N,K] weights."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

DTYPES = ("float16", "float32")
LARGEST_SIZE = 2**31 - 2**16  # kernels hold sizes in 32 bits, and round them up to whole tiles


class TaskError(ValueError):
    """A task is misspelt, impossible, or not supported on the device."""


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


@dataclass(frozen=True, kw_only=True)
class Operator(Task):
    def __post_init__(self) -> None:
        if self.dtype is not None and self.dtype not in DTYPES:
            raise TaskError(f"dtype {self.dtype!r} is not supported; use {' or '.join(DTYPES)}")
        for field in fields(self):
            least = 0 if field.name == "padding" else 1
            if field.name != "dtype" and not least <= (size := getattr(self, field.name)) <= LARGEST_SIZE:
                raise TaskError(f"{self.name}: {field.name} is {size}, but must be from {least} to {LARGEST_SIZE:,}")

    @property
    @abstractmethod
    def mnk(self) -> tuple[int, int, int]: ...

    @property
    @abstractmethod
    def input_shapes(self) -> dict[str, tuple[int, ...]]: ...

    @property
    @abstractmethod
    def output_shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def reference(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        """The result in float64, by NumPy: it shares no code with the generated kernels."""

    @property
    def extents(self) -> tuple[int, ...]:
        return self.mnk

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.mnk)

    @property
    def item_bytes(self) -> int:
        return 2 if self.dtype == "float16" else 4

    @property
    def tensor_bytes(self) -> tuple[int, ...]:
        """Of x, w and the output."""
        return tuple(self.item_bytes * math.prod(shape) for shape in (*self.input_shapes.values(), self.output_shape))


@dataclass(frozen=True, kw_only=True)
class Linear(Operator):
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
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"x": (self.m, self.k), "w": (self.n, self.k)}

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.m, self.n

    def reference(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        return x.astype(np.float64) @ w.astype(np.float64).T


@dataclass(frozen=True, kw_only=True)
class Conv2d(Operator):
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
        if max(pixels, *self.mnk) > LARGEST_SIZE:
            raise TaskError(
                f"{self.name}: an image's pixels and a filter's values must number at most {LARGEST_SIZE:,}"
            )

    @property
    def name(self) -> str:
        padding = "" if self.padding == self.filter // 2 else f"p{self.padding}"
        image = f"{self.height}x{self.width}x{self.channels}"
        return f"conv2d-b{self.batch}-{image}-o{self.outputs}-f{self.filter}s{self.stride}{padding}"

    @property
    def mnk(self) -> tuple[int, int, int]:
        return math.prod(self.output_shape[:3]), self.outputs, self.filter**2 * self.channels

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "x": (self.batch, self.height, self.width, self.channels),
            "w": (self.outputs, self.filter, self.filter, self.channels),
        }

    @property
    def output_shape(self) -> tuple[int, ...]:
        rows, columns = (
            (side + 2 * self.padding - self.filter) // self.stride + 1 for side in (self.height, self.width)
        )
        return self.batch, rows, columns, self.outputs

    def reference(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        margin, step = (self.padding, self.padding), self.stride
        padded = np.pad(x.astype(np.float64), ((0, 0), margin, margin, (0, 0)))
        _, rows, columns, _ = self.output_shape
        result = np.zeros(self.mnk[:2])
        for r, s in np.ndindex(self.filter, self.filter):
            taps = padded[:, r : r + rows * step : step, s : s + columns * step : step]
            result += taps.reshape(-1, self.channels) @ w[:, r, s].astype(np.float64).T
        return result.reshape(self.output_shape)
