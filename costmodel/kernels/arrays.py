"""Which library an array belongs to."""

import sys
from typing import Any, Literal

import numpy as np

Library = Literal["numpy", "torch", "cupy"]


def library_of(array: Any) -> Library | None:
    """Neither torch nor CuPy is imported for this: an array of theirs means that they already are."""
    if isinstance(array, np.ndarray):
        return "numpy"
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
        return "torch"
    if "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray):
        return "cupy"
    return None
