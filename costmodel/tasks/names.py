"""Tasks from their names."""

import re
from typing import Any

import numpy as np

from costmodel.tasks.operators import Conv2d, Linear, Operator, TaskError

SIZE = "[0-9]{1,20}"
LINEAR = re.compile(rf"linear-(?P<m>{SIZE})x(?P<n>{SIZE})x(?P<k>{SIZE})")
CONV2D = re.compile(
    rf"conv2d-b(?P<batch>{SIZE})-(?P<height>{SIZE})x(?P<width>{SIZE})x(?P<channels>{SIZE})"
    rf"-o(?P<outputs>{SIZE})-f(?P<filter>{SIZE})s(?P<stride>{SIZE})(?:-?p(?P<padding>{SIZE}))?"
)
DTYPE_SPELLINGS = {"fp16": "float16", "half": "float16", "fp32": "float32"}


def task(name: str, dtype: Any = None) -> Operator:
    """The task called `linear-MxNxK` or `conv2d-bB-HxWxC-oO-fFsS[pP]`.

    Without a dtype it takes the device's when it is tuned: float16 on a GPU, float32 on a CPU.
    """
    text = str(name).strip().lower()
    if match := LINEAR.fullmatch(text):
        return Linear(dtype=dtype_name(dtype), **_sizes(match))
    if match := CONV2D.fullmatch(text):
        return Conv2d(dtype=dtype_name(dtype), **{"padding": int(match["filter"]) // 2, **_sizes(match)})
    raise TaskError(
        f"{str(name)[:80]!r} is not a task name; write linear-MxNxK, as in linear-128x768x3072, "
        "or conv2d-bB-HxWxC-oO-fFsS, as in conv2d-b1-56x56x64-o64-f3s1"
    )


def is_operator_name(name: str) -> bool:
    return bool(LINEAR.fullmatch(name) or CONV2D.fullmatch(name))


def dtype_name(dtype: Any) -> str | None:
    """Takes a name, or a NumPy or torch dtype."""
    if dtype is None:
        return None
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).strip().lower().removeprefix("torch.")
    return DTYPE_SPELLINGS.get(name, name)


def _sizes(match: re.Match[str]) -> dict[str, int]:
    return {name: int(digits) for name, digits in match.groupdict().items() if digits}
