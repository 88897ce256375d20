"""A compiled program as a Python function of arrays."""

import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from collectors.builder import Builder, Executable
from collectors.device import Device, Target
from collectors.errors import DeviceError
from collectors.program import Program, Step
from costmodel.backends.registry import backend_of
from costmodel.kernels.arrays import library_of
from costmodel.kernels.frozen_steps import Half, split
from costmodel.kernels.parameters import Parameter
from costmodel.programs import traceable
from costmodel.programs.export import describe_parameters, describe_steps, read_parameters, read_steps, source_files
from costmodel.programs.portability import target_for
from costmodel.programs.traceable import Traceable

SIGNATURE = attrgetter("__class__", "shape", "dtype", "device")
CUPY_SIGNATURE = attrgetter("__class__", "shape", "dtype", "device.id")  # CuPy's devices cannot be hashed
SIGNATURES: dict[type, Callable[[Any], Any]] = {}  # for each type of array that a kernel has accepted


class Kernel(Traceable):
    """A tuned kernel. It takes NumPy, torch or CuPy arrays, returns the kind that it was given first, and tracks no
    gradients. A module that holds one can be compiled, exported, traced, copied and saved."""

    def __init__(
        self,
        name: str,
        parameters: Sequence[Parameter],
        program: Program,
        target: Target,
        builder: Builder | None = None,
    ) -> None:
        (executable,) = (builder or Builder()).link([program])
        if not isinstance(executable, Executable):
            raise DeviceError(f"{name} does not build here ({executable.status}):\n{executable.message}")
        self.name = name
        self._parameters = parameters
        self._program = program
        self._executable = executable
        self._target = target
        self._given = [parameter for parameter in parameters if parameter.given]
        self._written = [parameter for parameter in parameters if parameter.written]
        self._accepted: set[tuple[Any, ...]] = set()
        backend = backend_of(target.device)
        self._array_device = backend.array_device(target)
        self._call = backend.caller(executable, parameters, target)
        self.input_dtypes = tuple(parameter.dtype.name for parameter in self._given)
        self.updated = tuple((self._given.index(p), self._written.index(p)) for p in parameters if p.role == "inout")
        fields = {
            "kind": "tuned",
            "name": name,
            "device": target.device.json,
            "target": backend.target_name(target),
            "parameters": describe_parameters(parameters),
            "frozen": [parameter.name for parameter in parameters if parameter.frozen],
            "steps": describe_steps(program),
            "sources": {file: source.text for source, file in source_files(program).items()},
        }
        super().__init__(name, fields)

    def __repr__(self) -> str:
        return f"<kernel {self.name} on {self._target.device.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return load_kernel, (self.description,)

    def __call__(self, *arrays: Any) -> Any:
        results = traceable.call_operator(self, arrays) if traceable.is_traced(arrays) else self.run(arrays)
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        # The full check takes longer than a small kernel, so each signature has it once.
        try:
            signature = tuple([SIGNATURES[type(array)](array) for array in arrays])
        except KeyError:
            signature = None
        if signature not in self._accepted:
            arrays = self._accept(arrays)
        if self.updated:
            self._announce_updates(arrays)
        return self._call(arrays)

    def result_types(self, tensors: Sequence[Any]) -> list[tuple[Sequence[Any], str]]:
        self._check_count(tensors)
        for parameter, tensor in zip(self._given, tensors, strict=True):
            self._check(parameter, tensor)
        return [(parameter.shape, parameter.dtype.name) for parameter in self._written]

    def freeze(self, *arrays: Any) -> "FrozenKernel":
        """Takes the frozen inputs, which must not change afterwards, and returns a function of the others.

        Whatever depends on them alone, such as packing weights, is done now.
        """
        if not any(parameter.frozen for parameter in self._given):
            raise TypeError(f"{self.name} has no frozen inputs; name them in `frozen`, or end its name in -frozen")
        prepare, rest = map(self._kernel_of, split(self._parameters, self._executable))
        # A tensor that autograd has computed cannot be copied with its module.
        frozen_arrays = (array.detach() if library_of(array) == "torch" else array for array in arrays)
        prepared = prepare.run(arrays)
        template = [next(frozen_arrays) if parameter.frozen else None for parameter in self._given]
        return FrozenKernel(rest, template + prepared)

    def _kernel_of(self, half: Half) -> "Kernel":
        parameters, executable = half
        built_steps = zip(self._executable.steps, self._program.steps, strict=True)
        sources = {binary: step.source for (binary, _), step in built_steps}
        program = Program(tuple(Step(sources[binary], launch) for binary, launch in executable.steps))
        return Kernel(self.name, parameters, program, self._target)

    def _announce_updates(self, arrays: Sequence[Any]) -> None:
        """Tells autograd of the in-out tensors, so that a backward pass that needs their old values raises."""
        for position, _ in self.updated:
            if library_of(array := arrays[position]) == "torch":
                traceable.require_no_gradient(array)
                sys.modules["torch"].autograd.graph.increment_version(array)

    def _accept(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """Checks the arguments, and returns them with each number as an array."""
        self._check_count(arrays)
        arrays = tuple(map(_as_array, self._given, arrays))
        for parameter, array in zip(self._given, arrays, strict=True):
            self._check(parameter, array)
            SIGNATURES[type(array)] = CUPY_SIGNATURE if library_of(array) == "cupy" else SIGNATURE
        self._accepted.add(tuple(SIGNATURES[type(array)](array) for array in arrays))
        return arrays

    def _check_count(self, arrays: Sequence[Any]) -> None:
        if len(arrays) != len(self._given):
            names = ", ".join(parameter.name for parameter in self._given)
            raise TypeError(f"{self.name} takes {len(self._given)} arrays ({names}), but got {len(arrays)}")

    def _check(self, parameter: Parameter, array: Any) -> None:
        name = parameter.name
        library = library_of(array)
        if library is None:
            raise TypeError(f"{name} is a {type(array).__name__}, but {self.name} takes NumPy, torch or CuPy arrays")
        # NumPy arrays can live nowhere but the host, so a GPU kernel copies them over.
        if library != "numpy":
            place = str(array.device) if library == "torch" else f"cuda:{array.device.id}"
            if place != self._array_device:
                raise ValueError(
                    f"{name} is on device {place}, but {self.name} was tuned for {self._array_device}; move it there"
                )
        if library == "torch":
            right_dtype = str(array.dtype) == f"torch.{parameter.dtype.name}"
        else:
            right_dtype = array.dtype == parameter.dtype
        if not right_dtype:
            raise TypeError(
                f"{name} has dtype {array.dtype}, but {self.name} was tuned for {parameter.dtype}; convert it"
            )
        shape = tuple(array.shape)
        if shape != parameter.shape:
            hint = "; its axes are in another order" if sorted(shape) == sorted(parameter.shape) else ""
            raise ValueError(f"{name} has shape {shape}, but {self.name} needs {parameter.shape}{hint}")


class FrozenKernel:
    """What `Kernel.freeze` returns. `template` holds all of the kernel's inputs, with None for each that is open."""

    def __init__(self, kernel: Kernel, template: list[Any]) -> None:
        self._kernel = kernel
        self._template = template
        self._open_slots = [slot for slot, array in enumerate(template) if array is None]

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenKernel, (self._kernel, self._template)

    def __call__(self, *others: Any) -> Any:
        if len(others) != len(self._open_slots):
            wanted = len(self._open_slots)
            raise TypeError(f"{self._kernel.name} has {wanted} inputs that are not frozen, but got {len(others)}")
        given = self._template.copy()
        for slot, array in zip(self._open_slots, others, strict=True):
            given[slot] = array
        return self._kernel(*given)


def load_kernel(description: str) -> Kernel:
    """Builds a described kernel for this host. Saved modules name this function and `FrozenKernel`."""
    with traceable.reading(description) as fields:
        name = fields["name"]
        device = Device.from_json(fields["device"])
        parameters = read_parameters(fields["parameters"], fields["frozen"])
        program = read_steps(fields["steps"], backend_of(device).language, fields["sources"])
        target_name = fields["target"]
    return Kernel(name, parameters, program, target_for(name, program, device, target_name))


def _as_array(parameter: Parameter, argument: Any) -> Any:
    """An input without axes may be given as a NumPy scalar, or as a Python number if it is of floats."""
    if parameter.written:
        return argument
    if isinstance(argument, np.generic):
        return np.asarray(argument)
    if isinstance(argument, int | float) and parameter.dtype.kind not in "iub":
        return np.asarray(argument, parameter.dtype)
    return argument
