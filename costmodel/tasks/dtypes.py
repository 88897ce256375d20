"""The dtypes that kernels take, and all that costmodel needs to know about each."""

from typing import Any, NamedTuple

import numpy as np


class Dtype(NamedTuple):
    item_bytes: int
    scalar_type: str | None = None  # in C, if a user's kernel can take it by value
    tensor_type: str | None = None  # in generated CUDA, if an operator can have it
    aliases: tuple[str, ...] = ()


DTYPES = {
    "float16": Dtype(2, tensor_type="Half", aliases=("fp16", "half")),
    "bfloat16": Dtype(2, tensor_type="Brain", aliases=("bf16",)),
    "float32": Dtype(4, "float", tensor_type="float", aliases=("fp32",)),
    "float64": Dtype(8, "double"),
    "int8": Dtype(1, "signed char"),
    "uint8": Dtype(1, "unsigned char"),
    "int32": Dtype(4, "int"),
    "uint32": Dtype(4, "unsigned"),
    "int64": Dtype(8, "long long"),
}
OPERATOR_DTYPES = tuple(name for name, dtype in DTYPES.items() if dtype.tensor_type)
SCALAR_DTYPES = tuple(name for name, dtype in DTYPES.items() if dtype.scalar_type)


def dtype_name(dtype: Any) -> str | None:
    """The usual name of a dtype that is given by any of its names, or as NumPy's or torch's. None stays None."""
    if dtype is None:
        return None
    if isinstance(dtype, type):
        return np.dtype(dtype).name
    name = str(dtype).strip().lower().removeprefix("torch.")
    return next((usual for usual, facts in DTYPES.items() if name in facts.aliases), name)
