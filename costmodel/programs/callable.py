"""A compiled program as a Python function of arrays."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from collectors.builder import Executable
from collectors.device import Target
from costmodel.backends.registry import backend_of
from costmodel.kernels.arrays import library_of
from costmodel.kernels.frozen_steps import split
from costmodel.kernels.parameters import Parameter

SIGNATURE = attrgetter("__class__", "shape", "dtype", "device")
CUPY_SIGNATURE = attrgetter("__class__", "shape", "dtype", "device.id")  # CuPy's devices cannot be hashed
SIGNATURES: dict[type, Callable[[Any], Any]] = {}  # for each type of array that a kernel has accepted


class Kernel:
    """A tuned kernel. It takes NumPy, torch or CuPy arrays, returns the kind that it was given first, and tracks no
    gradients."""

    def __init__(self, name: str, parameters: Sequence[Parameter], program: Executable, target: Target) -> None:
        self._name = name
        self._parameters = parameters
        self._program = program
        self._target = target
        self._given = [parameter for parameter in parameters if parameter.given]
        self._accepted: set[tuple[Any, ...]] = set()
        backend = backend_of(target.device)
        self._array_device = backend.array_device(target)
        self._run = backend.caller(program, parameters, target)

    def __repr__(self) -> str:
        return f"<kernel {self._name} on {self._target.device.name}>"

    def __call__(self, *arrays: Any) -> Any:
        # The full check takes longer than a small kernel, so each signature has it once.
        try:
            signature = tuple([SIGNATURES[type(array)](array) for array in arrays])
        except KeyError:
            signature = None
        if signature not in self._accepted:
            arrays = self._accept(arrays)
        results = self._run(arrays)
        return results[0] if len(results) == 1 else tuple(results)

    def freeze(self, *arrays: Any) -> Callable[..., Any]:
        """Takes the frozen inputs, which must not change afterwards, and returns a function of the others.

        Whatever depends on them alone, such as packing weights, is done now.
        """
        if not any(parameter.frozen for parameter in self._given):
            raise TypeError(f"{self._name} has no frozen inputs; name them in `frozen`, or end its name in -frozen")
        prepare, run = (Kernel(self._name, *half, self._target) for half in split(self._parameters, self._program))
        prepared = prepare(*arrays)
        frozen_arrays = iter(arrays)
        template = [next(frozen_arrays) if parameter.frozen else None for parameter in self._given]
        template += prepared if isinstance(prepared, tuple) else [prepared]
        open_slots = [slot for slot, parameter in enumerate(self._given) if not parameter.frozen]

        def with_frozen_inputs(*others: Any) -> Any:
            if len(others) != len(open_slots):
                raise TypeError(f"{self._name} has {len(open_slots)} inputs that are not frozen, but got {len(others)}")
            given = template.copy()
            for slot, array in zip(open_slots, others, strict=True):
                given[slot] = array
            return run(*given)

        return with_frozen_inputs

    def _accept(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """Checks the arguments, and returns them with each number as an array."""
        if len(arrays) != len(self._given):
            names = ", ".join(parameter.name for parameter in self._given)
            raise TypeError(f"{self._name} takes {len(self._given)} arrays ({names}), but got {len(arrays)}")
        arrays = tuple(map(_as_array, self._given, arrays))
        for parameter, array in zip(self._given, arrays, strict=True):
            self._check(parameter, array)
            SIGNATURES[type(array)] = CUPY_SIGNATURE if library_of(array) == "cupy" else SIGNATURE
        self._accepted.add(tuple(SIGNATURES[type(array)](array) for array in arrays))
        return arrays

    def _check(self, parameter: Parameter, array: Any) -> None:
        name = parameter.name
        library = library_of(array)
        if library is None:
            raise TypeError(f"{name} is a {type(array).__name__}, but {self._name} takes NumPy, torch or CuPy arrays")
        # NumPy arrays can live nowhere but the host, so a GPU kernel copies them over.
        if library != "numpy":
            place = str(array.device) if library == "torch" else f"cuda:{array.device.id}"
            if place != self._array_device:
                raise ValueError(
                    f"{name} is on device {place}, but {self._name} was tuned for {self._array_device}; move it there"
                )
        if library == "torch":
            right_dtype = str(array.dtype) == f"torch.{parameter.dtype.name}"
        else:
            right_dtype = array.dtype == parameter.dtype
        if not right_dtype:
            raise TypeError(
                f"{name} has dtype {array.dtype}, but {self._name} was tuned for {parameter.dtype}; convert it"
            )
        shape = tuple(array.shape)
        if shape != parameter.shape:
            hint = "; its axes are in another order" if sorted(shape) == sorted(parameter.shape) else ""
            raise ValueError(f"{name} has shape {shape}, but {self._name} needs {parameter.shape}{hint}")


def _as_array(parameter: Parameter, argument: Any) -> Any:
    """An input without axes may be given as a NumPy scalar, or as a Python number if it is of floats."""
    if parameter.written:
        return argument
    if isinstance(argument, np.generic):
        return np.asarray(argument)
    if isinstance(argument, int | float) and parameter.dtype.kind not in "iub":
        return np.asarray(argument, parameter.dtype)
    return argument
