"""A program in two halves: what depends on its frozen inputs alone, and the rest."""

from collections.abc import Sequence

import numpy as np

from collectors.builder import Executable
from collectors.program import Pointer, Scratch
from costmodel.kernels.parameters import Parameter

Half = tuple[list[Parameter], Executable]


def split(parameters: Sequence[Parameter], program: Executable) -> tuple[Half, Half]:
    """The first takes the frozen inputs and writes some bytes. The second takes those after the other parameters."""
    early, late = ([step for step in program.steps if step[1].once == once] for once in (True, False))
    needed = {need for _, launch in late for need in launch.scratch}
    passed = list(dict.fromkeys(need for _, launch in early for need in launch.scratch if need in needed))
    halves = []
    for steps, is_early in ((early, True), (late, False)):
        kept = [at for at, parameter in enumerate(parameters) if parameter.frozen or not is_early]
        places = {place: Pointer(at) for at, place in enumerate([*map(Pointer, kept), *passed])}
        extra = [
            Parameter(s.name, "output" if is_early else "input", np.dtype(np.uint8), (s.size_bytes,)) for s in passed
        ]

        def moved(place: Pointer | Scratch, places: dict[object, Pointer] = places) -> Pointer | Scratch:
            return places.get(place, place)

        executable = Executable(tuple((binary, launch.moved(moved)) for binary, launch in steps))
        halves.append(([parameters[at] for at in kept] + extra, executable))
    return halves[0], halves[1]
