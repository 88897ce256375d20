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

from collectors.check_data import CheckData
from collectors.device import Device
from collectors.program import Argument, Launch, Pointer, Program, Source, Value
from costmodel.backends.cuda.sources import architecture
from costmodel.backends.registry import backend_of
from costmodel.kernels.family import defines
from costmodel.kernels.knob_grid import KnobGrid
from costmodel.kernels.parameters import InOut, Output, Parameter, buffer_of, parameter_of
from costmodel.kernels.schedule import Knob, Schedule
from costmodel.programs.check_data import MAX_LAUNCHES, require_memory, tolerance
from costmodel.tasks.dtypes import DTYPES
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import RecordedTask

IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
LARGEST_GRID = (2**31 - 1, 65535, 65535)
TAKEN_NAMES = ("linear", "conv2d", "mma", "wgmma", "simt", "outer", "dot")

Rule = Callable[[SimpleNamespace], Any]  # sees the knobs and the sizes as attributes


@dataclass(frozen=True, kw_only=True, eq=False)
class CustomKernel:
    """A kernel of your own. docs/custom-kernels.md has a worked example."""

    name: str
    language: Literal["c", "cuda"]
    source: str
    knobs: Mapping[str, Sequence[Knob]]
    arguments: Callable[..., Sequence[Any]]
    reference: Callable[..., Any]
    constraints: Sequence[Rule] = ()
    grid: Rule | None = None
    block: Rule | None = None
    shared_bytes: Rule | None = None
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

    @cached_property
    def version(self) -> int:
        """Follows the source, so that timings of an edited kernel never pass for the old one's."""
        return zlib.crc32(json.dumps([self.language, self.source, list(self.options)]).encode())

    @cached_property
    def grid_of_knobs(self) -> KnobGrid:
        return KnobGrid(self.name, {n: [_knob_value(n, value) for value in values] for n, values in self.knobs.items()})

    def allows(self, task: "CustomTask", schedule: Schedule) -> bool:
        return all(_apply(rule, task, schedule) for rule in self.constraints) and self._launchable(task, schedule)

    def _launchable(self, task: "CustomTask", schedule: Schedule) -> bool:
        return not self.grid or all(map(int.__le__, _dimensions(_apply(self.grid, task, schedule)), LARGEST_GRID))

    def space(self, task: "CustomTask", device: Device) -> list[Schedule]:
        """A fixed sample of it, if it is too large to list."""
        if (self.language == "cuda") != (device.kind == "cuda"):
            raise TaskError(f"{self.name} is written in {self.language.upper()} and cannot run on {device.name}")
        allowed = self.grid_of_knobs.schedules(lambda s: all(_apply(rule, task, s) for rule in self.constraints))
        if not allowed:
            raise TaskError(f"no combination of knobs meets the constraints of {task.name}")
        legal = [schedule for schedule in allowed if self._launchable(task, schedule)]
        if self.grid and not legal:
            grid = _dimensions(_apply(self.grid, task, allowed[0]))
            raise TaskError(f"{task.name} needs a grid of {grid}, past CUDA's limit of {LARGEST_GRID}; fold it into x")
        return legal

    def program(self, task: "CustomTask", schedule: Schedule, device: Device) -> Program:
        buffers = itertools.count()
        arguments: tuple[Argument, ...] = tuple(
            Value(parameter.raw) if parameter.role == "scalar" else Pointer(next(buffers))
            for parameter in task.signature
        )
        text = f"{defines(schedule, spell=str)}#line 1\n{self.source}\n"
        if self.language == "c":
            return Program.of(
                Source("c", text + self._entry(task), tuple(self.options), "costmodel_entry"), Launch(arguments)
            )
        assert self.grid and self.block
        launch = Launch(
            arguments,
            grid=_dimensions(_apply(self.grid, task, schedule)),
            block=_dimensions(_apply(self.block, task, schedule)),
            shared_bytes=int(_apply(self.shared_bytes, task, schedule)) if self.shared_bytes else 0,
        )
        return Program.of(Source("cuda", text, (architecture(device), *self.options), self.name), launch)

    def check_data(self, task: "CustomTask", device: Device) -> CheckData:
        arrays = [parameter for parameter in task.signature if parameter.role != "scalar"]
        size_bytes = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
        launches = max(1, min(MAX_LAUNCHES, backend_of(device).replay_sizing.custom_kernel_bytes // size_bytes))
        require_memory(task.name, size_bytes * (3 + launches))
        arguments = task.draw_arguments()
        given = [a.initial if isinstance(a, InOut) else a for a in arguments if not isinstance(a, Output)]
        answer = self.reference(*(value.copy() for value in given))
        answers = list(answer) if isinstance(answer, tuple) else [answer]
        if len(answers) != (written := sum(array.written for array in arrays)):
            raise TaskError(
                f"the reference of {self.name} gives {len(answers)} results for {written} written arguments"
            )
        buffers = [
            buffer_of(self.name, parameter, argument, answers.pop(0) if parameter.written else None)
            for parameter, argument in zip(task.signature, arguments, strict=True)
            if parameter.role != "scalar"
        ]
        # How many terms an output sums is unknown; none can sum more than the largest input holds.
        terms = max(buffer.size for buffer in buffers)
        floats = [buffer.dtype for buffer in buffers if buffer.expected is not None and buffer.dtype.kind == "f"]
        default = max((tolerance(dtype, terms) for dtype in floats), default=0.0)
        return CheckData(
            buffers=tuple(buffers), tolerance=default if self.tolerance is None else self.tolerance, launches=launches
        )

    def _entry(self, task: "CustomTask") -> str:
        passed = (
            f"*({DTYPES[parameter.dtype.name].scalar_type}*)costmodel_at[{index}]"
            if parameter.role == "scalar"
            else f"costmodel_at[{index}]"
            for index, parameter in enumerate(task.signature)
        )
        return f"void costmodel_entry(void** costmodel_at) {{ {self.name}({', '.join(passed)}); }}\n"


@dataclass(frozen=True, kw_only=True)
class CustomTask(RecordedTask):
    kernel: CustomKernel = field(repr=False)
    signature: tuple[Parameter, ...] = field(default=(), repr=False)

    def draw_arguments(self) -> list[Any]:
        """The same values every time."""
        try:
            inspect.signature(self.kernel.arguments).bind(None, **dict(self.sizes))
        except TypeError as error:
            raise TaskError(f"the sizes {dict(self.sizes)} do not suit {self.kernel.name}: {error}") from None
        return list(self.kernel.arguments(np.random.default_rng(0), **dict(self.sizes)))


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


def _apply(rule: Rule, task: CustomTask, schedule: Schedule) -> Any:
    known = SimpleNamespace(**dict(task.sizes), **schedule)
    try:
        return rule(known)
    except AttributeError as error:
        if error.obj is not known:
            raise
        raise TaskError(f"{task.name} has no knob or size {error.name}, only {', '.join(vars(known))}") from None


def _dimensions(value: Any) -> tuple[int, ...]:
    dimensions = tuple(int(size) for size in np.atleast_1d(value))
    if not 1 <= len(dimensions) <= 3 or min(dimensions) < 1:
        raise TaskError(f"a grid or block has one to three positive sizes, not {value!r}")
    return dimensions
