"""A compiled program as a Python function of arrays."""

import sys
import threading
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from collectors.builder import Binary
from collectors.cpu.launcher import CpuLauncher
from collectors.device import Target
from collectors.program import Launch, Scratch
from costmodel.kernels.parameters import Parameter

Library = Literal["numpy", "torch", "cupy"]


class Kernel:
    """Takes NumPy, torch or CuPy arrays, and returns the kind that it was given first. It tracks no gradients."""

    def __init__(
        self, name: str, parameters: Sequence[Parameter], binary: Binary, launch: Launch, target: Target
    ) -> None:
        self._name, self._parameters, self._target = name, parameters, target
        self._given = [parameter for parameter in parameters if parameter.given]
        self._backend: Any
        if target.device.kind == "cpu":
            self._backend = CpuBackend(binary, launch)
        else:
            from costmodel.kernels.cuda.backend import CudaBackend

            self._backend = CudaBackend(binary, launch, target)

    def __repr__(self) -> str:
        return f"<kernel {self._name} on {self._target.device.name}>"

    def __call__(self, *arrays: Any) -> Any:
        if len(arrays) != len(self._given):
            names = ", ".join(parameter.name for parameter in self._given)
            raise TypeError(f"{self._name} takes {len(self._given)} arrays ({names}), but got {len(arrays)}")
        for parameter, array in zip(self._given, arrays, strict=True):
            self._check(parameter, array)
        results = self._backend.run(self._parameters, arrays, library_of(arrays[0]) if arrays else "numpy")
        return results[0] if len(results) == 1 else tuple(results)

    def _check(self, parameter: Parameter, array: Any) -> None:
        library, name = library_of(array), parameter.name
        if library is None:
            raise TypeError(f"{name} is a {type(array).__name__}, but {self._name} takes NumPy, torch or CuPy arrays")
        here = "cpu" if self._target.device.kind == "cpu" else f"cuda:{self._target.ordinal}"
        # NumPy arrays can live nowhere but the host, so a GPU kernel copies them over.
        place = here if library == "numpy" else str(array.device) if library == "torch" else f"cuda:{array.device.id}"
        if place != here:
            raise ValueError(f"{name} is on device {place}, but {self._name} was tuned for {here}; move it there")
        if (
            (str(array.dtype) != f"torch.{parameter.dtype.name}")
            if library == "torch"
            else array.dtype != parameter.dtype
        ):
            raise TypeError(
                f"{name} has dtype {array.dtype}, but {self._name} was tuned for {parameter.dtype}; convert it"
            )
        if (shape := tuple(array.shape)) != parameter.shape:
            hint = "; its axes are in another order" if sorted(shape) == sorted(parameter.shape) else ""
            raise ValueError(f"{name} has shape {shape}, but {self._name} needs {parameter.shape}{hint}")


def library_of(array: Any) -> Library | None:
    """Neither torch nor CuPy is imported for this: an array of theirs means that they already are."""
    if isinstance(array, np.ndarray):
        return "numpy"
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
        return "torch"
    return "cupy" if "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray) else None


class CpuBackend:
    def __init__(self, binary: Binary, launch: Launch) -> None:
        self._launcher = CpuLauncher(binary, launch)
        self._per_thread = threading.local()  # calls release the GIL, so they can overlap

    def run(self, parameters: Sequence[Parameter], arrays: Sequence[Any], library: Library) -> list[Any]:
        given = iter(arrays)
        originals = [next(given) if parameter.given else None for parameter in parameters]
        views = [
            _as_numpy(array) if p.given else (np.zeros if p.role == "accumulator" else np.empty)(p.shape, p.dtype)
            for p, array in zip(parameters, originals, strict=True)
        ]
        for parameter, view in zip(parameters, views, strict=True):
            if parameter.written and not view.flags.writeable:
                raise ValueError(f"{parameter.name} is read-only, but the kernel updates it")
        dense = [view if view.flags.c_contiguous and view.flags.aligned else view.copy() for view in views]
        self._launcher.entry(self._launcher.pack([array.ctypes.data for array in dense], self._scratch_address))
        results = []
        for parameter, original, view, array in zip(parameters, originals, views, dense, strict=True):
            if parameter.role == "inout":
                view[...] = array
                results.append(original)
            elif parameter.written:
                results.append(sys.modules["torch"].from_numpy(array) if library == "torch" else array)
        return results

    def _scratch_address(self, scratch: Scratch) -> int:
        mine = vars(self._per_thread)
        if scratch.name not in mine:
            memory = np.zeros(scratch.size_bytes + 64, np.uint8)
            mine[scratch.name] = memory, memory.ctypes.data + -memory.ctypes.data % 64
        return int(mine[scratch.name][1])


def _as_numpy(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)
