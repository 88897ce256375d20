"""A kernel's parameters: what each is for, and the test data that stands for it."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from collectors.check_data import DTYPES, Buffer, expected_dtype
from costmodel.tasks.errors import TaskError

C_TYPES = {
    "float32": "float", "float64": "double", "int8": "signed char", "uint8": "unsigned char", "int32": "int",
    "uint32": "unsigned", "int64": "long long",
}  # fmt: skip


@dataclass(frozen=True)
class Output:
    """An argument that the kernel writes all of. A `zeroed` one is an accumulator, cleared before every launch."""

    shape: int | tuple[int, ...]
    dtype: Any = "float32"
    zeroed: bool = False


@dataclass(frozen=True, eq=False)
class InOut:
    """An argument that the kernel updates in place. Checks and timings start from `initial` at every launch."""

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
    name = f"argument {index}"
    match argument:
        case Output(shape, dtype, zeroed):
            sizes = tuple(map(int, np.atleast_1d(shape)))
            parameter = Parameter(name, "accumulator" if zeroed else "output", np.dtype(dtype), sizes)
        case InOut(np.ndarray() as initial):
            parameter = Parameter(name, "inout", initial.dtype, initial.shape)
        case np.ndarray():
            parameter = Parameter(name, "input", argument.dtype, argument.shape)
        case np.generic() if argument.dtype.name in C_TYPES:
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
    if isinstance(argument, Output):
        initial = np.zeros(parameter.shape, parameter.dtype) if argument.zeroed else None
    else:
        initial = np.ascontiguousarray(argument.initial if isinstance(argument, InOut) else argument)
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
