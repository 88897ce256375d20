"""A program in two halves: the steps that depend on its frozen inputs alone, and the rest."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from collectors.builder import Executable
from collectors.program import Pointer, Scratch
from costmodel.kernels.parameters import Parameter

Half = tuple[list[Parameter], Executable]


def split(parameters: Sequence[Parameter], program: Executable) -> tuple[Half, Half]:
    """The first half takes the frozen inputs and writes some bytes. The second takes those after all the parameters."""
    once = Executable(tuple((binary, launch) for binary, launch in program.steps if launch.once))
    each_call = Executable(tuple((binary, launch) for binary, launch in program.steps if not launch.once))
    passed_on = program.prepared
    every = {Pointer(position): parameter for position, parameter in enumerate(parameters)}
    frozen = {pointer: parameter for pointer, parameter in every.items() if parameter.frozen}
    return _half(once, frozen, passed_on, "output"), _half(each_call, every, passed_on, "input")


def _half(
    program: Executable,
    parameters: dict[Pointer, Parameter],
    passed_on: Sequence[Scratch],
    role: Literal["input", "output"],
) -> Half:
    """Renumbers the program's pointers, and turns the scratch that is passed on into further parameters."""
    pointers: dict[object, Pointer] = {old: Pointer(position) for position, old in enumerate([*parameters, *passed_on])}
    steps = tuple((binary, launch.moved(lambda old: pointers.get(old, old))) for binary, launch in program.steps)
    buffers = [Parameter(scratch.name, role, np.dtype(np.uint8), (scratch.size_bytes,)) for scratch in passed_on]
    return [*parameters.values(), *buffers], Executable(steps)
