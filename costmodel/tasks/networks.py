"""The linear and dense convolution layers of named networks.

Attention's own GEMMs, depthwise convolutions, embeddings and classifier heads are not among them. T5 and
Whisper stand for their encoders.
"""

import difflib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Conv2d, Linear, Operator

ROWS_PER_ITEM = (1, 7**2, 14**2, 28**2, 56**2)  # of a linear layer: one for a token, or ConvNeXt's pixels of an image
MAX_CACHED_COUNTS = 1024


@dataclass(frozen=True)
class NetworkLayers:
    layers: Callable[[int], Iterator[Operator]]  # at a batch size, each as often as the network runs it
    batches: tuple[int, ...]  # tokens for a transformer, images for a convolutional network


def _transformer(
    depth: int, width: int, hidden: int, tokens: tuple[int, ...], qkv: int = 0, gated: bool = False
) -> NetworkLayers:
    """Queries, keys and values are one GEMM, of `qkv` outputs where heads share keys."""

    def layers(m: int) -> Iterator[Operator]:
        for _ in range(depth):
            yield Linear(m=m, n=qkv or 3 * width, k=width)
            yield Linear(m=m, n=width, k=width)
            yield from [Linear(m=m, n=hidden, k=width)] * (2 if gated else 1)
            yield Linear(m=m, n=width, k=hidden)

    return NetworkLayers(layers, tokens)


def _conv(
    batch: int, side: int, channels: int, outputs: int, size: int, stride: int = 1, padding: int | None = None
) -> Conv2d:
    if padding is None:
        padding = size // 2
    return Conv2d(
        batch=batch, height=side, width=side, channels=channels, outputs=outputs, filter=size, stride=stride,
        padding=padding,
    )  # fmt: skip


def _strides(first: int, blocks: int) -> list[int]:
    """Only the first block of a stage shrinks the image."""
    return [first] + [1] * (blocks - 1)


def _resnet(*, bottleneck: bool, widening: int = 1, batches: tuple[int, ...] = (1, 16)) -> NetworkLayers:
    def layers(batch: int) -> Iterator[Operator]:
        yield _conv(batch, 224, 3, 64, 7, 2)
        side = 56
        channels = 64
        depths = (3, 4, 6, 3) if bottleneck else (2, 2, 2, 2)
        for (planes, stride), blocks in zip(((64, 1), (128, 2), (256, 2), (512, 2)), depths, strict=True):
            inner = planes * widening
            outputs = 4 * planes if bottleneck else planes
            if channels != outputs:
                yield _conv(batch, side, channels, outputs, 1, stride)
            for step in _strides(stride, blocks):
                if bottleneck:
                    yield _conv(batch, side, channels, inner, 1)
                    yield _conv(batch, side, inner, inner, 3, step)
                    yield _conv(batch, side // step, inner, outputs, 1)
                else:
                    yield _conv(batch, side, channels, inner, 3, step)
                    yield _conv(batch, side // step, inner, outputs, 3)
                side //= step
                channels = outputs

    return NetworkLayers(layers, batches)


def _vgg(batch: int) -> Iterator[Operator]:
    channels = 3
    for side, outputs, depth in ((224, 64, 2), (112, 128, 2), (56, 256, 3), (28, 512, 3), (14, 512, 3)):
        for _ in range(depth):
            yield _conv(batch, side, channels, outputs, 3)
            channels = outputs
    yield Linear(m=batch, n=4096, k=25088)
    yield Linear(m=batch, n=4096, k=4096)


def _alexnet(batch: int) -> Iterator[Operator]:
    yield _conv(batch, 224, 3, 64, 11, 4, 2)
    yield _conv(batch, 27, 64, 192, 5)
    yield from (_conv(batch, 13, channels, outputs, 3) for channels, outputs in ((192, 384), (384, 256), (256, 256)))
    yield Linear(m=batch, n=4096, k=9216)
    yield Linear(m=batch, n=4096, k=4096)


def _mobilenet_v2(batch: int) -> Iterator[Operator]:
    yield _conv(batch, 224, 3, 32, 3, 2)
    yield _conv(batch, 112, 32, 16, 1)
    side = 112
    channels = 16
    for outputs, blocks, stride in ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)):
        for step in _strides(stride, blocks):
            yield _conv(batch, side, channels, 6 * channels, 1)
            side //= step
            yield _conv(batch, side, 6 * channels, outputs, 1)
            channels = outputs
    yield _conv(batch, 7, 320, 1280, 1)


def _squeezenet(batch: int) -> Iterator[Operator]:
    yield _conv(batch, 224, 3, 64, 3, 2, 0)
    channels = 64
    for side, squeeze in ((55, 16), (27, 32), (13, 48), (13, 64)):
        yield from (_conv(batch, side, inputs, squeeze, 1) for inputs in (channels, 8 * squeeze))
        yield from [_conv(batch, side, squeeze, 4 * squeeze, size) for size in (1, 3)] * 2
        channels = 8 * squeeze


def _darknet(batch: int) -> Iterator[Operator]:
    yield _conv(batch, 256, 3, 32, 3)
    for side, channels, blocks in ((256, 32, 1), (128, 64, 2), (64, 128, 8), (32, 256, 8), (16, 512, 4)):
        yield _conv(batch, side, channels, 2 * channels, 3, 2)
        for _ in range(blocks):
            yield _conv(batch, side // 2, 2 * channels, channels, 1)
            yield _conv(batch, side // 2, channels, 2 * channels, 3)


def _convnext_tiny(batch: int) -> Iterator[Operator]:
    yield _conv(batch, 224, 3, 96, 4, 4, 0)
    for side, width, blocks in ((56, 96, 3), (28, 192, 3), (14, 384, 9), (7, 768, 3)):
        if side < 56:
            yield _conv(batch, 2 * side, width // 2, width, 2, 2, 0)
        yield from [Linear(m=batch * side**2, n=n, k=k) for n, k in ((4 * width, width), (width, 4 * width))] * blocks


NETWORKS = {
    "alexnet": NetworkLayers(_alexnet, (1, 16)),
    "bert-base": _transformer(12, 768, 3072, (128, 1024, 4096)),
    "bert-large": _transformer(24, 1024, 4096, (128, 1024, 4096)),
    "convnext-tiny": NetworkLayers(_convnext_tiny, (1, 16)),
    "darknet-53": NetworkLayers(_darknet, (1, 8)),
    "deit-tiny": _transformer(12, 192, 768, (197, 1576)),
    "gpt2": _transformer(12, 768, 3072, (1, 32, 256)),
    "gpt2-xl": _transformer(48, 1600, 6400, (32, 256)),
    "llama-2-7b": _transformer(32, 4096, 11008, (1, 32, 512), gated=True),
    "llama-3-8b": _transformer(32, 4096, 14336, (1, 16, 128, 1024), qkv=6144, gated=True),
    "llama-3.2-1b": _transformer(16, 2048, 8192, (1, 16, 256), qkv=3072, gated=True),
    "minilm-l6": _transformer(6, 384, 1536, (32, 128, 512)),
    "mobilenet-v2": NetworkLayers(_mobilenet_v2, (1, 16)),
    "qwen2.5-0.5b": _transformer(24, 896, 4864, (1, 8, 64), qkv=1152, gated=True),
    "qwen2.5-1.5b": _transformer(28, 1536, 8960, (8, 64, 512), qkv=2048, gated=True),
    "resnet-18": _resnet(bottleneck=False),
    "resnet-50": _resnet(bottleneck=True),
    "smollm2-135m": _transformer(30, 576, 1536, (1, 4, 16, 96), qkv=960, gated=True),
    "squeezenet-1.1": NetworkLayers(_squeezenet, (1, 16)),
    "t5-small": _transformer(6, 512, 2048, (2, 48, 384)),
    "vgg-16": NetworkLayers(_vgg, (4,)),
    "vit-base": _transformer(12, 768, 3072, (197, 1576)),
    "vit-large": _transformer(24, 1024, 4096, (197, 1576)),
    "whisper-large": _transformer(32, 1280, 5120, (1500,)),
    "whisper-tiny": _transformer(4, 384, 1536, (1500,)),
    "wide-resnet-50": _resnet(bottleneck=True, widening=2),
}


def network_tasks(name: str, batches: Sequence[int] | None = None) -> list[Operator]:
    """The distinct `linear` and `conv2d` tasks of a named network.

    Args:
        name: Such as `bert-base` or `resnet-50`.
        batches: Numbers of tokens for a transformer, or of images. By default, a few that are usual for the network.

    Example:
        >>> network_tasks("bert-base", [128])[0].name
        'linear-128x2304x768'
    """
    network = NETWORKS.get(name.strip().lower())
    if network is None:
        near = difflib.get_close_matches(name.lower(), NETWORKS, 1)
        hint = f"did you mean {near[0]}? " if near else ""
        raise TaskError(f"unknown network {name!r}; {hint}The networks are {', '.join(NETWORKS)}")
    return list(dict.fromkeys(task for batch in batches or network.batches for task in network.layers(batch)))


def runs_of(network: str, task: Operator) -> int:
    """How often a named network runs a task, at whichever batch size has it. It is 0 for a task of no such batch."""
    if isinstance(task, Conv2d):
        batches = [task.batch]
    else:
        rows = task.mnk[0]
        batches = [rows // pixels for pixels in ROWS_PER_ITEM if rows % pixels == 0]
    return max(_layer_counts(network, batch)[task.name] for batch in batches)


@lru_cache(maxsize=MAX_CACHED_COUNTS)
def _layer_counts(network: str, batch: int) -> Counter[str]:
    try:
        return Counter(task.name for task in NETWORKS[network].layers(batch))
    except TaskError:  # a layer is too large at this batch size
        return Counter()
