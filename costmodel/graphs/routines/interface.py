"""What a routine's writer is given, and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from collectors.program import Launch, Pointer, Program, Scratch, Source
from costmodel.graphs.graph import Buffer
from costmodel.kernels.codegen.frame import sizes_argument

FAULT = Scratch("fault", 4)  # an int. A routine sets it where PyTorch would raise, and the call is then made there


@dataclass(frozen=True)
class Strided:
    """A tensor as it lies in memory. Its strides and its offset count values from the start of its buffer."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype


@dataclass(frozen=True)
class RoutineCall:
    """One call of `void kernel(void** arguments)`.

    Its arguments are `sizes` as an array of `long`, the scratch, `FAULT`, and then the start of each of `buffers`.
    """

    source: Source
    buffers: Sequence[Buffer]  # all that it reads or writes
    sizes: Sequence[int]
    scratch_bytes: int = 0  # it is written before it is read

    @property
    def program(self) -> Program:
        scratch = Scratch("routine", self.scratch_bytes, zeroed=False)
        pointers = map(Pointer, range(len(self.buffers)))
        return Program.of(self.source, Launch((sizes_argument(self.sizes), scratch, FAULT, *pointers)))


# It takes the `Device`, the call's first result, and the operator's own arguments, with a `Strided` for each tensor.
# It raises `NotCovered`, or lacks an argument in its signature, to leave the call with PyTorch.
Writer = Callable[..., RoutineCall]
