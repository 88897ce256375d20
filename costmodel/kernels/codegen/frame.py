"""All that generated code is given at run time: a stage's tensors, and its sizes."""

import math
import struct

from collectors.program import Argument, Pointer, Value
from costmodel.kernels.lowering.stage import Stage
from costmodel.tasks.affine import volume
from costmodel.tasks.formula import walk

CUDA_TYPES = {"float32": "float", "float16": "Half", "bfloat16": "Brain"}
NARROW = 2**31 - 2**20  # positions below this fit 32 bits, with room for a ragged tile


class Frame:
    """Tensors go by position, so no name of a user's reaches the source. Stages of one form share a binary."""

    def __init__(self, stage: Stage, language: str, fixed: bool = False) -> None:
        self.stage, self.language, self._fixed = stage, language, fixed
        self._slots = {tensor.name: slot for slot, tensor in enumerate(stage.tensors)}
        self._sizes: list[int] = []

    def size(self, number: int) -> str:
        if self._fixed:
            return f"({number})"
        self._sizes.append(number)
        return f"f->s[{len(self._sizes) - 1}]"

    def tensor(self, name: str) -> str:
        return f"f->t{self._slots[name]}"

    def declaration(self) -> str:
        """It must be asked for last, when all sizes are known."""
        count, tensors = "unsigned" if self._narrow else "unsigned long long", self.stage.tensors
        if self.language == "c":
            fields = "".join(f"float* t{slot}; " for slot in range(len(tensors)))
            values = ", ".join(f"at[{slot}]" for slot in range(len(tensors) + 1))
            return (
                f"typedef long offset;\ntypedef {count} count;\n"
                f"typedef struct {{ {fields}const long* s; }} Frame;\n#define FRAME(at) {{{values}}}\n"
            )
        pointers = [
            f"{'const ' * (t is not tensors[-1])}{CUDA_TYPES[t.dtype]}* __restrict__ t{n}"
            for n, t in enumerate(tensors)
        ]
        return (
            f"typedef {'int' if self._narrow else 'long long'} offset;\ntypedef {count} count;\n"
            "struct Half { unsigned short bits; };\nstruct Brain { unsigned short bits; };\n"
            f"struct Sizes {{ offset s[{len(self._sizes) + 1}]; }};\n"
            f"struct Frame {{ {'; '.join(pointers)}; const offset* s; }};\n"
            f"#define FRAME_PARAMETERS {', '.join(pointers)}, const Sizes sizes\n"
            f"#define FRAME {{{', '.join(f't{slot}' for slot in range(len(tensors)))}, sizes.s}}\n"
        )

    def arguments(self) -> tuple[Argument, ...]:
        code = "i" if self.language == "cuda" and self._narrow else "q"
        sizes = struct.pack(f"{len(self._sizes) + 1}{code}", *self._sizes, 0)  # a C array cannot be empty
        return (*map(Pointer, range(len(self.stage.tensors))), Value(sizes))

    @property
    def _narrow(self) -> bool:
        stage = self.stage
        reach = [abs(end) for part in walk(stage.value) for a in part.affines for end in (a.lowest, a.highest)]
        spans = [math.prod(tensor.shape) for tensor in stage.tensors] + [volume(r.indices) for r in stage.reductions]
        return max([*reach, *spans, *map(abs, self._sizes)]) < NARROW
