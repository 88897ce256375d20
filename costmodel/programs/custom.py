"""Users' own CUDA and C kernels, as a family like ours."""

import inspect
import itertools
import json
import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from collectors.check_data import Buffer, CheckData
from collectors.device import Device
from collectors.files import digest
from collectors.program import Argument, Launch, Pointer, Program, Source, Value
from costmodel.backends.cuda.sources import architecture
from costmodel.backends.registry import backend_of
from costmodel.kernels.family import defines
from costmodel.kernels.knob_grid import KnobGrid
from costmodel.kernels.parameters import InOut, Output, Parameter, buffer_of, parameter_of
from costmodel.kernels.schedule import Knob, Schedule
from costmodel.programs.check_data import MAX_LAUNCHES, require_memory, tolerance
from costmodel.programs.includes import IncludedFiles
from costmodel.tasks.dtypes import DTYPES
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import RecordedTask

IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
MAX_GRID = (2**31 - 1, 65535, 65535)
HOST_COPIES = 3  # of the arrays while they are checked: the arguments, the reference's and the worker's
TAKEN_NAMES = ("linear", "conv2d", "mma", "wgmma", "simt", "outer", "dot")

KnobFunction = Callable[[SimpleNamespace], Any]  # sees the knobs and the sizes as attributes


@dataclass(frozen=True, kw_only=True, eq=False)
class CustomKernel:
    """A C or CUDA kernel of your own, whose knobs are tuned. docs/custom-kernels.md says more.

    Args:
        name: The function to call. In CUDA it is `extern "C" __global__`.
        language: `"c"` or `"cuda"`.
        source: The text, in which each knob is a `#define`.
        knobs: Each knob's values: numbers or C identifiers.
        arguments: Given a seeded NumPy generator and the sizes, returns the function's arguments in order.
        reference: Given the arguments other than `Output`s, returns the value of each written one.
        constraints: Functions of `p`, which has the knobs and sizes as attributes. All must hold.
        grid: For CUDA, a function of `p`. So are `block` and `shared_bytes`.
        options: More compiler options.
        tolerance: The error allowed, as a share of the largest reference value.

    Example:
        >>> double = CustomKernel(
        ...     name="twice",
        ...     language="c",
        ...     source="void twice(TYPE* x) { for (int i = 0; i < 8; i++) x[i] *= 2; }",
        ...     knobs={"TYPE": ["int"]},
        ...     arguments=lambda random: [InOut(np.arange(8, dtype=np.int32))],
        ...     reference=lambda x: 2 * x,
        ... )
        >>> double.task().name
        'twice'
    """

    name: str
    language: Literal["c", "cuda"]
    source: str
    knobs: Mapping[str, Sequence[Knob]]
    arguments: Callable[..., Sequence[Any]]
    reference: Callable[..., Any]
    constraints: Sequence[KnobFunction] = ()
    grid: KnobFunction | None = None
    block: KnobFunction | None = None
    shared_bytes: KnobFunction | None = None
    options: Sequence[str] = ()
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if self.language not in ("c", "cuda"):
            raise TaskError(f"language is {self.language!r}, but must be 'c' or 'cuda'")
        if self.language == "cuda" and not (self.grid and self.block):
            raise TaskError(f"{self.name}: a CUDA kernel needs grid= and block=")
        if self.name in TAKEN_NAMES:
            raise TaskError(f"{self.name!r} is the name of a built-in operator or family; choose another")
        for name in (self.name, *self.knobs):
            _require_identifier(name)
        for name, values in self.knobs.items():
            if isinstance(values, str) or not isinstance(values, Sized) or not len(values):
                raise TaskError(f"knob {name} needs a list of values, not {values!r}")
            if len({isinstance(_knob_value(name, value), str) for value in values}) > 1:
                raise TaskError(f"knob {name} mixes numbers and words")

    def task(self, **sizes: int) -> "CustomTask":
        """This kernel at these sizes, which `arguments` receives by name."""
        for name, size in sizes.items():
            _require_identifier(name)
            if name in self.knobs:
                raise TaskError(f"{name} is both a size and a knob of {self.name}")
            if not isinstance(size, int | np.integer) or size < 0:
                raise TaskError(f"size {name} is {size!r}, but must be a whole number")
        ordered = tuple(sorted((name, int(size)) for name, size in sizes.items()))
        label = "-".join([self.name, *(f"{name}{size}" for name, size in ordered)])
        unresolved = CustomTask(label=label, sizes=ordered, kernel=self)
        arguments = unresolved.draw_arguments()
        signature = tuple(parameter_of(index, argument) for index, argument in enumerate(arguments))
        written = [parameter for parameter in signature if parameter.written]
        if not written:
            raise TaskError(f"{self.name} has no Output or InOut among its arguments, so nothing could be checked")
        return CustomTask(label=label, sizes=ordered, kernel=self, signature=signature, dtype=written[0].dtype.name)

    @property
    def version(self) -> int:
        """A checksum of the source and its headers, so that an edited kernel's timings never pass for the old one's."""
        return zlib.crc32(np.array(self.included_files.checksums(), "<u4").tobytes(), self._source_checksum)

    @cached_property
    def included_files(self) -> IncludedFiles:
        return IncludedFiles(self.source, self.options)

    @cached_property
    def _source_checksum(self) -> int:
        return zlib.crc32(json.dumps([self.language, self.source, list(self.options)]).encode())

    @cached_property
    def grid_of_knobs(self) -> KnobGrid:
        knobs = {name: [_knob_value(name, value) for value in values] for name, values in self.knobs.items()}
        return KnobGrid(self.name, knobs)


@dataclass(frozen=True, kw_only=True)
class CustomTask(RecordedTask):
    """A `CustomKernel` at certain sizes."""

    is_runnable = True

    kernel: CustomKernel = field(repr=False)
    signature: tuple[Parameter, ...] = field(default=(), repr=False)

    def draw_arguments(self) -> list[Any]:
        """Calls the kernel's `arguments`, which gives the same values every time."""
        sizes = dict(self.sizes)
        try:
            inspect.signature(self.kernel.arguments).bind(None, **sizes)
        except TypeError as error:
            raise TaskError(f"the sizes {sizes} do not suit {self.kernel.name}: {error}") from None
        return list(self.kernel.arguments(np.random.default_rng(0), **sizes))

    def allows(self, schedule: Schedule) -> bool:
        return self._meets_constraints(schedule) and self._fits_grid(schedule)

    def space(self, device: Device) -> list[Schedule]:
        """The allowed schedules, or a fixed sample of them if there are too many to list."""
        kernel = self.kernel
        if kernel.language != backend_of(device).language:
            raise TaskError(f"{kernel.name} is written in {kernel.language.upper()} and cannot run on {device.name}")
        allowed = kernel.grid_of_knobs.schedules(self._meets_constraints)
        if not allowed:
            raise TaskError(f"no combination of knobs meets the constraints of {self.name}")
        launchable = list(filter(self._fits_grid, allowed))
        if not launchable:
            grid = self._dimensions(kernel.grid, allowed[0])
            raise TaskError(f"{self.name} needs a grid of {grid}, past CUDA's limit of {MAX_GRID}; fold it into x")
        return launchable

    def program(self, schedule: Schedule, device: Device) -> Program:
        kernel = self.kernel
        text = f"{defines(schedule, spell=str)}#line 1\n{kernel.source}\n"
        if kernel.included_files.checksums():
            text += f"// version {kernel.version}\n"  # binaries are cached by their text
        if kernel.language == "c":
            source = Source("c", text + self._c_entry(), tuple(kernel.options), "costmodel_entry")
        else:
            source = Source("cuda", text, (architecture(device), *kernel.options), kernel.name)
        return Program.of(source, self._launch(schedule))

    def version(self, schedules: Sequence[Schedule]) -> int:
        return self.kernel.version

    def launch_digest(self, schedules: Sequence[Schedule]) -> str:
        """Stands for what the version leaves out: the knobs, the arrays' shapes, the scalars and the launch sizes."""
        launches = [self._launch(schedule) for schedule in schedules]
        return digest(repr([self.signature, list(map(str, schedules)), launches]))

    def parameters(self) -> list[Parameter]:
        return [parameter for parameter in self.signature if parameter.role != "scalar"]

    def check_data(self, device: Device) -> CheckData:
        size_bytes = sum(math.prod(array.shape) * array.dtype.itemsize for array in self.parameters())
        replay_bytes = backend_of(device).replay_sizing.custom_kernel_bytes
        launches = max(1, min(MAX_LAUNCHES, replay_bytes // size_bytes))
        require_memory(self.name, size_bytes * (HOST_COPIES + launches))
        arguments = self.draw_arguments()
        answers = iter(self._reference_answers(arguments))
        buffers = tuple(
            buffer_of(self.kernel.name, parameter, argument, next(answers) if parameter.written else None)
            for parameter, argument in zip(self.signature, arguments, strict=True)
            if parameter.role != "scalar"
        )
        allowed = _default_tolerance(buffers) if self.kernel.tolerance is None else self.kernel.tolerance
        return CheckData(buffers=buffers, tolerance=allowed, launches=launches)

    def _launch(self, schedule: Schedule) -> Launch:
        kernel = self.kernel
        buffers = itertools.count()
        arguments: tuple[Argument, ...] = tuple(
            Value(parameter.raw) if parameter.role == "scalar" else Pointer(next(buffers))
            for parameter in self.signature
        )
        if kernel.language == "c":
            return Launch(arguments)
        return Launch(
            arguments,
            grid=self._dimensions(kernel.grid, schedule),
            block=self._dimensions(kernel.block, schedule),
            shared_bytes=int(self._apply(kernel.shared_bytes, schedule)) if kernel.shared_bytes else 0,
        )

    def _reference_answers(self, arguments: Sequence[Any]) -> list[Any]:
        """The value of each written argument. The reference gets copies, since it may change them."""
        given = [argument for argument in arguments if not isinstance(argument, Output)]
        values = [argument.initial if isinstance(argument, InOut) else argument for argument in given]
        answer = self.kernel.reference(*(value.copy() for value in values))
        answers = list(answer) if isinstance(answer, tuple) else [answer]
        written = len([parameter for parameter in self.signature if parameter.written])
        if len(answers) != written:
            raise TaskError(
                f"the reference of {self.kernel.name} gives {len(answers)} results for {written} written arguments"
            )
        return answers

    def _c_entry(self) -> str:
        """The entry point that `Source` describes, which calls the user's function."""
        passed = []
        for position, parameter in enumerate(self.signature):
            address = f"costmodel_at[{position}]"
            if parameter.role == "scalar":
                passed.append(f"*({DTYPES[parameter.dtype.name].scalar_type}*){address}")
            else:
                passed.append(address)
        return f"void costmodel_entry(void** costmodel_at) {{ {self.kernel.name}({', '.join(passed)}); }}\n"

    def _meets_constraints(self, schedule: Schedule) -> bool:
        return all(self._apply(rule, schedule) for rule in self.kernel.constraints)

    def _fits_grid(self, schedule: Schedule) -> bool:
        if not self.kernel.grid:
            return True
        grid = self._dimensions(self.kernel.grid, schedule)
        return all(size <= limit for size, limit in zip(grid, MAX_GRID, strict=False))

    def _dimensions(self, rule: KnobFunction | None, schedule: Schedule) -> tuple[int, ...]:
        assert rule is not None
        value = self._apply(rule, schedule)
        dimensions = tuple(int(size) for size in np.atleast_1d(value))
        if not 1 <= len(dimensions) <= len(MAX_GRID) or min(dimensions) < 1:
            raise TaskError(f"a grid or block has one to three positive sizes, not {value!r}")
        return dimensions

    def _apply(self, rule: KnobFunction, schedule: Schedule) -> Any:
        known = SimpleNamespace(**dict(self.sizes), **schedule)
        try:
            return rule(known)
        except AttributeError as error:
            if error.obj is not known:
                raise
            raise TaskError(f"{self.name} has no knob or size {error.name}, only {', '.join(vars(known))}") from None


def _default_tolerance(buffers: Sequence[Buffer]) -> float:
    """How many terms an output sums is unknown, but none can sum more than the largest array holds."""
    terms = max(buffer.size for buffer in buffers)
    outputs = [buffer for buffer in buffers if buffer.expected is not None and buffer.dtype.kind == "f"]
    return max((tolerance(output.dtype, terms) for output in outputs), default=0.0)


def _require_identifier(name: str) -> None:
    if not IDENTIFIER.fullmatch(str(name)):
        raise TaskError(f"{name!r} is not a C identifier")


def _knob_value(name: str, value: Any) -> Knob:
    """Values become `#define`s, so a word must be one token."""
    if isinstance(value, int | np.integer | np.bool_):
        return int(value)
    if (isinstance(value, float) and math.isfinite(value)) or (isinstance(value, str) and IDENTIFIER.fullmatch(value)):
        return value
    raise TaskError(f"knob {name} has the value {value!r}, which is neither a number nor a C identifier")
