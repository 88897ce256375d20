"""A kernel's parameters: what each is for, and the check data that stands for it."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from collectors.check_data import DTYPES, Buffer, expected_dtype
from costmodel.tasks.dtypes import SCALAR_DTYPES
from costmodel.tasks.errors import TaskError


@dataclass(frozen=True)
class Output:
    """An argument of a `CustomKernel` that the kernel writes all of.

    Args:
        shape: Its sizes, or the length of a vector.
        dtype: A NumPy dtype, or its name.
        zeroed: Makes it an accumulator, which is cleared before every launch.

    Example:
        >>> total = Output(1, "float32", zeroed=True)
    """

    shape: int | tuple[int, ...]
    dtype: Any = "float32"
    zeroed: bool = False


@dataclass(frozen=True, eq=False)
class InOut:
    """An argument of a `CustomKernel` that the kernel updates in place.

    Args:
        initial: The values that checks and timings start from, at every launch.

    Example:
        >>> counts = InOut(np.zeros(256, np.int32))
    """

    initial: np.ndarray


@dataclass(frozen=True)
class Parameter:
    name: str
    role: Literal["input", "output", "accumulator", "inout", "scalar"]
    dtype: np.dtype
    shape: tuple[int, ...] = ()
    raw: bytes = b""  # a scalar's value
    frozen: bool = False

    @property
    def given(self) -> bool:
        """Whether the caller of a tuned kernel passes it."""
        return self.role in ("input", "inout")

    @property
    def written(self) -> bool:
        return self.role not in ("input", "scalar")


def parameter_of(index: int, argument: Any) -> Parameter:
    """Describes one of the values that a `CustomKernel`'s `arguments` returns."""
    name = f"argument {index}"
    match argument:
        case Output(shape, dtype, zeroed):
            sizes = tuple(map(int, np.atleast_1d(shape)))
            parameter = Parameter(name, "accumulator" if zeroed else "output", np.dtype(dtype), sizes)
        case InOut(np.ndarray() as initial):
            parameter = Parameter(name, "inout", initial.dtype, initial.shape)
        case np.ndarray():
            parameter = Parameter(name, "input", argument.dtype, argument.shape)
        case np.generic() if argument.dtype.name in SCALAR_DTYPES:
            parameter = Parameter(name, "scalar", argument.dtype, raw=argument.tobytes())
        case _:
            raise TaskError(
                f"{name} is a {type(argument).__name__}; pass an array, Output, InOut, "
                "or a scalar whose size is known, such as np.int32(n)"
            )
    if parameter.dtype.name not in DTYPES or 0 in parameter.shape:
        raise TaskError(f"{name} is {parameter.dtype}{list(parameter.shape)}; it must be non-empty and of {DTYPES}")
    return parameter


def buffer_of(name: str, parameter: Parameter, argument: Any, answer: Any) -> Buffer:
    """The check data of an array argument. `answer` is what the reference of the kernel `name` returned for it."""
    initial: np.ndarray | None
    match argument:
        case Output():
            initial = np.zeros(parameter.shape, parameter.dtype) if argument.zeroed else None
        case InOut():
            initial = np.ascontiguousarray(argument.initial)
        case _:
            initial = np.ascontiguousarray(argument)
    if parameter.role == "input":
        return Buffer(dtype=parameter.dtype, initial=initial)
    expected = np.asarray(answer)
    if answer is None or np.squeeze(expected).shape != tuple(size for size in parameter.shape if size != 1):
        got = "nothing" if answer is None else f"shape {expected.shape}"
        raise TaskError(f"the reference of {name} returns {got} for an argument of shape {parameter.shape}")
    if not np.isfinite(expected).all():
        raise TaskError(f"the reference of {name} returns NaN or infinity, which no result could match")
    expected = np.ascontiguousarray(expected, expected_dtype(parameter.dtype))
    return Buffer(dtype=parameter.dtype, initial=initial, expected=expected, scale=float(np.abs(expected).max()) or 1.0)
