"""Which library an array belongs to, and views of one library's arrays as another's."""

import sys
from typing import Any, Literal

import numpy as np

from collectors.check_data import dtype_of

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


def as_torch(array: np.ndarray) -> Any:
    """A tensor on the same memory. PyTorch cannot take NumPy's bfloat16, so that passes as integers."""
    torch = sys.modules["torch"]
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_numpy(array: Any) -> np.ndarray:
    """A NumPy array with a tensor's values, on the same memory where it can be. A NumPy array stays as it is."""
    if isinstance(array, np.ndarray):
        return array
    torch = sys.modules["torch"]
    if array.dtype == torch.bfloat16:
        return array.resolve_neg().view(torch.int16).numpy(force=True).view(dtype_of("bfloat16"))
    return array.numpy(force=True)
