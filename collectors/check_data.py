"""The data that programs run on, and the answer that they must give."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from collectors.measurement import CacheMode

Memory = TypeVar("Memory")

# Fills an output before each check: a NaN in every float type, and an unlikely integer. "V" is bfloat16's kind.
POISON_BYTE = {"f": 0xFF, "V": 0xFF, "i": 0xA5, "u": 0xA5}
DTYPES = ("float16", "float32", "float64", "int8", "uint8", "int32", "uint32", "int64")


@dataclass(frozen=True, eq=False, kw_only=True)
class Buffer:
    """An input has `initial`, an output `expected`, and an accumulator or in-place operand both."""

    dtype: np.dtype
    initial: np.ndarray | None = None
    expected: np.ndarray | None = None  # of `expected_dtype(dtype)`
    scale: float = 1.0  # errors are shares of this

    @property
    def size(self) -> int:
        return next(array.size for array in (self.initial, self.expected) if array is not None)

    @property
    def size_bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def updated(self) -> bool:
        """Whether the program both reads and writes it, so that it must be restored before every launch."""
        return self.initial is not None and self.expected is not None


@dataclass(frozen=True, eq=False, kw_only=True)
class CheckData:
    buffers: tuple[Buffer, ...]
    tolerance: float
    launches: int  # in one timed replay, each on its own copy of the buffers

    def copies(self, cache: CacheMode, allocate: Callable[[Buffer], Memory]) -> list[list[Memory]]:
        """The buffers of each launch. Warm launches share all that they do not have to restore."""
        first = [allocate(buffer) for buffer in self.buffers]
        copies = [first]
        for _ in range(1, self.launches):
            copy = []
            for buffer, memory in zip(self.buffers, first, strict=True):
                is_shared = cache is CacheMode.WARM and not buffer.updated
                copy.append(memory if is_shared else allocate(buffer))
            copies.append(copy)
        return copies


def dtype_of(name: str | None) -> np.dtype:
    """`np.dtype`, which also knows bfloat16."""
    return np.dtype(_bfloat16_library().bfloat16 if name == "bfloat16" else name)


def limits(dtype: np.dtype) -> np.finfo:
    """`np.finfo`, which also knows bfloat16."""
    return np.finfo(dtype) if dtype.kind == "f" else _bfloat16_library().finfo(dtype)


def _bfloat16_library() -> Any:
    import ml_dtypes  # it takes a second to load beside torch

    return ml_dtypes


def expected_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which an output's reference is kept, so that it is not rounded like the output itself."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def relative_error(got: np.ndarray, buffer: Buffer) -> float:
    """The largest error as a share of the buffer's scale. A NaN, or any wrong integer, counts as infinite."""
    assert buffer.expected is not None
    got = got.ravel()
    expected = buffer.expected.ravel()
    if buffer.dtype.kind in "iu":
        return 0.0 if np.array_equal(got, expected) else np.inf
    with np.errstate(all="ignore"):
        difference = got - expected
        worst = float(np.abs(difference, out=difference).max())
        if np.isnan(worst):  # an infinity may be the right answer
            worst = float(difference[got != expected].max(initial=0))
    return np.inf if np.isnan(worst) else worst / buffer.scale
