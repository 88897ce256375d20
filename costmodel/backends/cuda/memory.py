"""A caller's GPU arrays, through the library that owns them: only its own allocator knows its streams and graphs."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import cupy as cp
import numpy as np

from collectors.cuda.memory import fill, upload

ALIGNMENT = 16  # of cp.async and TMA


class Memory(Protocol):
    frees_into_graph: bool  # whether memory that is freed during a capture stays reserved for that graph
    address: Callable[[Any], int]
    stream: Callable[[], int]  # the current one

    def allocator(self, shape: tuple[int, ...], dtype: np.dtype, *, zeroed: bool) -> Callable[[], Any]: ...

    def dense(self, array: Any) -> Any:
        """The array itself if a kernel can take it, or else an aligned, contiguous copy on the GPU."""

    def to_host(self, array: Any) -> np.ndarray: ...


class CupyMemory(Memory):
    """Also serves NumPy arrays. The GPU must be the current device."""

    frees_into_graph = False

    def __init__(self) -> None:
        self.address = lambda array: array.data.ptr
        self.stream = lambda: cp.cuda.get_current_stream().ptr

    def allocator(self, shape: tuple[int, ...], dtype: np.dtype, *, zeroed: bool) -> Callable[[], Any]:
        if zeroed:
            return lambda: fill(cp.empty(shape, dtype), 0, cp.cuda.get_current_stream())
        return partial(cp.empty, shape, dtype)

    def dense(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return upload(array, cp.cuda.get_current_stream())
        if array.flags.c_contiguous and array.data.ptr % ALIGNMENT == 0:
            return array
        return array.copy(order="C")

    def to_host(self, array: Any) -> np.ndarray:
        return array.get()


class TorchMemory(Memory):
    frees_into_graph = True

    def __init__(self, ordinal: int) -> None:
        self._torch = torch = sys.modules["torch"]
        self._device = torch.device("cuda", ordinal)
        self.address = torch.Tensor.data_ptr
        # As Triton asks for it: the public call builds a Stream object, which takes microseconds.
        self.stream = partial(torch._C._cuda_getCurrentRawStream, ordinal)

    def allocator(self, shape: tuple[int, ...], dtype: np.dtype, *, zeroed: bool) -> Callable[[], Any]:
        create = self._torch.zeros if zeroed else self._torch.empty
        return partial(create, shape, dtype=getattr(self._torch, dtype.name), device=self._device)

    def dense(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            raw = np.array(array, order="C").reshape(-1).view(np.uint8)  # PyTorch cannot take NumPy's bfloat16
            return self._torch.from_numpy(raw).to(self._device)
        if array.is_contiguous() and not array.is_neg() and array.data_ptr() % ALIGNMENT == 0:
            return array
        return array.detach().resolve_neg().clone(memory_format=self._torch.contiguous_format)

    def to_host(self, array: Any) -> np.ndarray:
        return array.reshape(-1).view(self._torch.uint8).numpy(force=True)
