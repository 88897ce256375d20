"""The frame is all that generated code is given at run time: a stage's tensors, and its sizes."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from collectors.program import Argument, Pointer, Value
from costmodel.kernels.codegen.dialects import Dialect
from costmodel.kernels.lowering.stage import Stage
from costmodel.tasks.affine import volume
from costmodel.tasks.formula import walk
from costmodel.tasks.symbols import hint, is_symbolic

MAX_32_BIT_POSITION = 2**31 - 2**20  # it leaves room for a ragged tile


@dataclass(frozen=True, slots=True)
class SymbolicSizes(Value):
    """An array of sizes, some of which only a call gives. Its bytes are those at the symbols' hints."""

    sizes: tuple[int, ...]


@dataclass(frozen=True)
class GeneratedCode:
    stage: Stage
    declarations: str  # they go before the back end's headers
    functions: str  # they go after those, and before the kernel
    arguments: tuple[Argument, ...]  # of the frame: a pointer for each tensor, and then the sizes
    kernel_sizes: tuple[str, ...]  # expressions for the sizes that the kernel asked for


class Frame:
    """Gives generated code its names for tensors and sizes.

    Tensors go by position, so no name of a user's reaches the source. Sizes are run-time arguments unless `fixed`, so
    stages of one form share a binary.
    """

    def __init__(self, stage: Stage, dialect: Dialect, fixed: bool) -> None:
        self.stage = stage
        self.dialect = dialect
        self.sizes: list[int] = []
        self._fixed = fixed
        self._slots = {tensor.name: slot for slot, tensor in enumerate(stage.tensors)}

    def size(self, number: int) -> str:
        if self._fixed:
            return f"({number})"
        self.sizes.append(number)
        return f"f->s[{len(self.sizes) - 1}]"

    def tensor(self, name: str) -> str:
        return f"f->t{self._slots[name]}"


def generate(
    stage: Stage, dialect: Dialect, fixed: bool, write: Callable[[Frame], str], kernel_sizes: Sequence[int] = ()
) -> GeneratedCode:
    """Has `write` generate its functions, and declares the frame that they turned out to need."""
    frame = Frame(stage, dialect, fixed)
    functions = write(frame)
    expressions = tuple(map(frame.size, kernel_sizes))
    sizes = [*frame.sizes, 0]  # a C array cannot be empty
    fits_32_bits = all(abs(position) < MAX_32_BIT_POSITION for position in {*_positions(stage), *sizes})
    return GeneratedCode(
        stage=stage,
        declarations=dialect.declarations(stage.tensors, len(sizes), fits_32_bits),
        functions=functions,
        arguments=(*map(Pointer, range(len(stage.tensors))), sizes_argument(sizes, dialect.size_format(fits_32_bits))),
        kernel_sizes=expressions,
    )


def sizes_argument(sizes: Sequence[int], size_format: str = "q") -> Value:
    """An array of sizes. `size_format` is the `struct` module's code for one, by default a `long`."""
    raw = struct.pack(f"{len(sizes)}{size_format}", *map(hint, sizes))
    return SymbolicSizes(raw, tuple(sizes)) if any(map(is_symbolic, sizes)) else Value(raw)


def _positions(stage: Stage) -> list[int]:
    """The extremes of all that generated code counts."""
    affines = [affine for part in walk(stage.value) for affine in part.affines]
    subscripts = [end for affine in affines for end in (affine.lowest, affine.highest)]
    offsets = [math.prod(tensor.shape) for tensor in stage.tensors]
    terms = [volume(reduction.indices) for reduction in stage.reductions]
    return subscripts + offsets + terms
