"""Where generated C and generated CUDA differ. All else is in the macros of each back end's `vectors` header."""

from collections.abc import Sequence
from typing import Protocol

from costmodel.kernels.lowering.stage import Tensor
from costmodel.tasks.dtypes import DTYPES

C_TYPES = {"float32": "float", "bfloat16": "struct bfloat16"}  # of a tensor's values; see cpu/bfloat16.h


class Dialect(Protocol):
    prefetches: bool  # whether code should ask for memory before it needs it
    needs_aligned_vectors: bool  # whether a vector's load or store must start at a multiple of its width
    splits_loops: bool  # whether whole vectors and unpadded rows get copies of a loop, without masks or bounds
    exp_subnormal: str  # the template of that function, whose argument is `{0}`

    def declarations(self, tensors: Sequence[Tensor], size_count: int, fits_32_bits: bool) -> str:
        """The types of positions, `Frame`, and the macros by which a kernel makes one from its arguments."""

    def size_format(self, fits_32_bits: bool) -> str:
        """The `struct` module's code for one run-time size."""


class C(Dialect):
    prefetches = True
    needs_aligned_vectors = False
    splits_loops = True
    # `exp_` is 0 below -87. So a low argument is raised by 32, and the result multiplied by exp(-32).
    exp_subnormal = (
        "exp_(choose({0} < -80.0f, {0} + 32.0f, {0})) * choose({0} < -80.0f, splat(1.26641655e-14f), splat(1))"
    )

    def declarations(self, tensors: Sequence[Tensor], size_count: int, fits_32_bits: bool) -> str:
        pointers = "".join(f"{C_TYPES[tensor.dtype]}* t{slot}; " for slot, tensor in enumerate(tensors))
        arguments = ", ".join(f"at[{slot}]" for slot in range(len(tensors) + 1))
        return (
            "typedef long offset;\n"
            f"typedef {_count_type(fits_32_bits)} count;\n"
            f"typedef struct {{ {pointers}const long* s; }} Frame;\n"
            f"#define FRAME(at) {{{arguments}}}\n"
        )

    def size_format(self, fits_32_bits: bool) -> str:
        return "q"


class Cuda(Dialect):
    prefetches = False
    needs_aligned_vectors = True
    splits_loops = False
    exp_subnormal = "exp_({0})"

    def declarations(self, tensors: Sequence[Tensor], size_count: int, fits_32_bits: bool) -> str:
        *inputs, output = (DTYPES[tensor.dtype].tensor_type for tensor in tensors)
        types = [*(f"const {name}" for name in inputs), output]
        names = [f"t{slot}" for slot in range(len(tensors))]
        pointers = [f"{type_name}* __restrict__ {name}" for type_name, name in zip(types, names, strict=True)]
        return (
            f"typedef {'int' if fits_32_bits else 'long long'} offset;\n"
            f"typedef {_count_type(fits_32_bits)} count;\n"
            "struct Half { unsigned short bits; };\n"
            "struct Brain { unsigned short bits; };\n"  # bfloat16
            f"struct Sizes {{ offset s[{size_count}]; }};\n"
            f"struct Frame {{ {'; '.join(pointers)}; const offset* s; }};\n"
            f"#define FRAME_PARAMETERS {', '.join(pointers)}, const Sizes sizes\n"
            f"#define FRAME {{{', '.join(names)}, sizes.s}}\n"
        )

    def size_format(self, fits_32_bits: bool) -> str:
        return "i" if fits_32_bits else "q"


C_DIALECT = C()
CUDA_DIALECT = Cuda()


def _count_type(fits_32_bits: bool) -> str:
    """The unsigned type in which flat positions are divided into indices."""
    return "unsigned" if fits_32_bits else "unsigned long long"
