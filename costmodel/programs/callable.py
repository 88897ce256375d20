"""A compiled program as a Python function of arrays."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from collectors.builder import Executable
from collectors.device import Target
from costmodel.backends.cpu.caller import CpuCaller
from costmodel.kernels.arrays import library_of
from costmodel.kernels.freezing import split
from costmodel.kernels.parameters import Parameter

HOST_KIND = attrgetter("__class__", "shape", "dtype", "device")


class Kernel:
    """Takes NumPy, torch or CuPy arrays, and returns the kind that it was given first. It tracks no gradients."""

    def __init__(self, name: str, parameters: Sequence[Parameter], program: Executable, target: Target) -> None:
        self._name, self._parameters, self._program, self._target = name, parameters, program, target
        self._given = [parameter for parameter in parameters if parameter.given]
        self._accepted: set[tuple[Any, ...]] = set()
        self._kind_of = HOST_KIND if target.device.kind == "cpu" else _gpu_kind
        self._backend: Any
        if target.device.kind == "cpu":
            self._backend = CpuCaller(program, parameters)
        else:
            from costmodel.backends.cuda.caller import CudaCaller

            self._backend = CudaCaller(program, parameters, target)

    def __repr__(self) -> str:
        return f"<kernel {self._name} on {self._target.device.name}>"

    def __call__(self, *arrays: Any) -> Any:
        # The full check takes longer than a small kernel, so each kind of call has it once.
        try:
            kinds = tuple(map(self._kind_of, arrays))
            known = kinds in self._accepted
        except (AttributeError, TypeError):
            kinds, known = (), False
        if not known:
            if len(arrays) != len(self._given):
                names = ", ".join(parameter.name for parameter in self._given)
                raise TypeError(f"{self._name} takes {len(self._given)} arrays ({names}), but got {len(arrays)}")
            for parameter, array in zip(self._given, arrays, strict=True):
                self._check(parameter, array)
            self._accepted.add(kinds)
        results = self._backend.run(arrays)
        return results[0] if len(results) == 1 else tuple(results)

    def freeze(self, *arrays: Any) -> Callable[..., Any]:
        """Takes the frozen inputs, which must not change afterwards, and returns a function of the others.

        Whatever depends on them alone, such as packing weights, is done now.
        """
        if not any(parameter.frozen for parameter in self._given):
            raise TypeError(f"{self._name} has no frozen inputs; name them in `frozen`, or end its name in -frozen")
        first, rest = (Kernel(self._name, *part, self._target) for part in split(self._parameters, self._program))
        prepared = first(*arrays)
        slots, prepared = iter(arrays), prepared if isinstance(prepared, tuple) else (prepared,)
        template = [next(slots) if parameter.frozen else None for parameter in self._given] + list(prepared)
        open_slots = [at for at, parameter in enumerate(self._given) if not parameter.frozen]

        def frozen(*others: Any) -> Any:
            if len(others) != len(open_slots):
                raise TypeError(f"{self._name} has {len(open_slots)} inputs that are not frozen, but got {len(others)}")
            given = template.copy()
            for at, array in zip(open_slots, others, strict=True):
                given[at] = array
            return rest(*given)

        return frozen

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


def _gpu_kind(array: Any) -> tuple[Any, ...]:
    """CuPy's devices cannot be hashed."""
    return type(array), array.shape, array.dtype, getattr(device := array.device, "id", device)
