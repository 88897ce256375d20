"""A seeded sample of the kernels that networks run, with which a user can describe a GPU."""

import random
from collections.abc import Callable
from dataclasses import replace

from costmodel.kernels.library import Attention, Convolution, Elementwise, Gemm, LibraryKernel, Pooling, RowWise

WIDTHS = (64, 96, 128, 192, 256, 384, 512, 768, 1024, 1280, 1536, 2048, 3072, 4096, 5120, 8192, 11008, 14336)
CHANNELS = (16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 768, 1024, 1536, 2048)
SIDES = (7, 14, 28, 56, 112)
LENGTHS = (49, 64, 128, 197, 256, 512, 577, 1024, 2048, 4096)
MAX_VALUES = 1 << 27  # of a kernel's largest tensor, so that a GPU of 8 GB holds every kernel
MAX_GEMM_MACS = 1 << 38


def standard_kernels(count: int, dtype: str, seed: int = 0) -> list[LibraryKernel]:
    """Returns so many distinct kernels. A longer list with the same seed starts with the shorter one."""
    generator = random.Random(seed)
    kernels: dict[LibraryKernel, None] = {}
    while len(kernels) < count:
        kernels[SAMPLERS[generator.randrange(len(SAMPLERS))](generator, dtype)] = None
    return list(kernels)


def _size(generator: random.Random, most: float) -> int:
    """From 1 to `most`, evenly in its logarithm. Half of the sizes are powers of two."""
    exponent = generator.uniform(0, max(1, int(most)).bit_length() - 1)
    return 1 << round(exponent) if generator.random() < 0.5 else round(2**exponent)


def _linear(generator: random.Random, dtype: str) -> LibraryKernel:
    n, k = generator.choices(WIDTHS, k=2)
    m = _size(generator, min(MAX_VALUES / max(n, k), MAX_GEMM_MACS / (n * k)))
    return Gemm(dtype=dtype, m=m, n=n, k=k, bias=generator.random() < 0.5)


def _batched_gemm(generator: random.Random, dtype: str) -> LibraryKernel:
    length = generator.choice(LENGTHS)
    depth = generator.choice((32, 64, 80, 128))
    batch = 2 * _size(generator, MAX_VALUES / (2 * length * max(length, depth)))
    scores = Gemm(dtype=dtype, batch=batch, m=length, n=length, k=depth)
    return scores if generator.random() < 0.5 else replace(scores, n=depth, k=length, layout="nn")


def _convolution(generator: random.Random, dtype: str) -> LibraryKernel:
    side = generator.choice(SIDES)
    channels, outputs = generator.choices([count for count in CHANNELS if count * side <= 2048 * 14], k=2)
    kind = generator.choice(("pointwise", "pointwise", "dense", "dense", "grouped", "depthwise", "depthwise", "stem"))
    size = {"pointwise": 1, "depthwise": generator.choice((3, 3, 5, 7)), "stem": generator.choice((3, 7))}.get(kind, 3)
    groups = {"grouped": channels // generator.choice((4, 8)), "depthwise": channels}.get(kind, 1)
    stride = generator.choice((1, 1, 1, 2))
    if groups > 1:
        outputs = channels
    if kind == "stem":
        side, channels, outputs, stride = 224, 3, generator.choice(CHANNELS[:6]), 2
    return Convolution(
        dtype="tfloat32" if dtype == "float32" else dtype,  # cuDNN's default
        batch=_size(generator, min(1024, MAX_VALUES / (side * side * max(channels, outputs)))),
        height=side,
        width=side,
        channels=channels,
        outputs=outputs,
        filter=(size, size),
        stride=(stride, stride),
        padding=(size // 2, size // 2),
        groups=groups,
        channels_last=generator.random() < 0.5,
    )


def _pooling(generator: random.Random, dtype: str) -> LibraryKernel:
    side = generator.choice(SIDES)
    channels = generator.choice(CHANNELS)
    size = generator.choice((2, 3))
    return Pooling(
        operator=generator.choice(("maxpool", "avgpool")),
        dtype=dtype,
        batch=_size(generator, MAX_VALUES / (side * side * channels)),
        height=side,
        width=side,
        channels=channels,
        filter=(size, size),
        stride=(2, 2),
        padding=(size - 2, size - 2),
        channels_last=generator.random() < 0.5,
    )


def _attention(generator: random.Random, dtype: str) -> LibraryKernel:
    heads = generator.choice((4, 8, 12, 16, 32))
    depth = generator.choice((32, 64, 64, 128, 128))
    keys = generator.choice(LENGTHS)
    kind = generator.choice(("encoder", "encoder", "prefill", "decoding"))
    # In float32 PyTorch has no fused kernel for shared key heads.
    shared = kind != "encoder" and dtype in ("float16", "bfloat16") and generator.random() < 0.5
    return Attention(
        dtype=dtype,
        batch=_size(generator, MAX_VALUES / (2 * heads * keys * depth)),
        heads=heads,
        queries=1 if kind == "decoding" else keys,
        keys=keys,
        depth=depth,
        causal=kind == "prefill",
        key_heads=heads // 4 if shared else 0,
    )


def _row_wise(generator: random.Random, dtype: str) -> LibraryKernel:
    operator = generator.choice(("softmax", "layernorm", "layernorm", "rmsnorm", "reduce"))
    columns = generator.choice(LENGTHS if operator in ("softmax", "reduce") else WIDTHS)
    return RowWise(operator=operator, dtype=dtype, rows=_size(generator, MAX_VALUES / columns), columns=columns)


def _elementwise(generator: random.Random, dtype: str) -> LibraryKernel:
    operator = generator.choice(("copy", "copy", "add", "add", "mul", "mul", "div", "pow", "relu", "gelu", "tanh"))
    columns = generator.choice(WIDTHS)
    return Elementwise(
        operator=operator,
        dtype=dtype,
        rows=2 * _size(generator, MAX_VALUES / (2 * columns)),
        columns=columns,
        inputs=generator.choice((1, 2)) if operator in ("add", "mul", "div") else 1,
        strided=operator in ("copy", "add", "mul") and generator.random() < 0.5,
    )


# One that is listed more often is drawn more often.
SAMPLERS: list[Callable[[random.Random, str], LibraryKernel]] = [
    *[_linear, _convolution, _elementwise] * 3,
    *[_attention, _row_wise] * 2,
    _batched_gemm,
    _pooling,
]
