"""The distinct linear and dense convolution layers of named networks.

Attention's own GEMMs, depthwise convolutions, embeddings and classifier heads are not among them.
"""

import difflib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Conv2d, Linear, Operator


@dataclass(frozen=True)
class NetworkLayers:
    layers: Callable[[int], Iterator[Operator]]
    batches: tuple[int, ...]  # tokens for a transformer, images for a convolutional network


def _transformer(width: int, hidden: int, tokens: tuple[int, ...], qkv: int = 0) -> NetworkLayers:
    """Queries, keys and values are one GEMM, of `qkv` outputs where heads share keys."""

    def layers(m: int) -> Iterator[Operator]:
        for n, k in ((qkv or 3 * width, width), (width, width), (hidden, width), (width, hidden)):
            yield Linear(m=m, n=n, k=k)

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


def _resnet(*, bottleneck: bool, widening: int = 1, batches: tuple[int, ...] = (1, 16)) -> NetworkLayers:
    def layers(batch: int) -> Iterator[Operator]:
        yield _conv(batch, 224, 3, 64, 7, 2)
        side = 56
        channels = 64
        for planes, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
            inner = planes * widening
            outputs = 4 * planes if bottleneck else planes
            if channels != outputs:
                yield _conv(batch, side, channels, outputs, 1, stride)
            for step in (stride, 1):  # a stage's first block, then each of the rest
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
    for side, outputs in ((224, 64), (112, 128), (56, 256), (28, 512), (14, 512)):
        yield _conv(batch, side, channels, outputs, 3)
        yield _conv(batch, side, outputs, outputs, 3)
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
        for step in (stride, 1)[:blocks]:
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
        yield from (_conv(batch, side, squeeze, 4 * squeeze, size) for size in (1, 3))
        channels = 8 * squeeze


def _darknet(batch: int) -> Iterator[Operator]:
    yield _conv(batch, 256, 3, 32, 3)
    for side, channels in ((256, 32), (128, 64), (64, 128), (32, 256), (16, 512)):
        yield _conv(batch, side, channels, 2 * channels, 3, 2)
        yield _conv(batch, side // 2, 2 * channels, channels, 1)
        yield _conv(batch, side // 2, channels, 2 * channels, 3)


def _convnext_tiny(batch: int) -> Iterator[Operator]:
    yield _conv(batch, 224, 3, 96, 4, 4, 0)
    for side, width in ((56, 96), (28, 192), (14, 384), (7, 768)):
        if side < 56:
            yield _conv(batch, 2 * side, width // 2, width, 2, 2, 0)
        yield from (Linear(m=batch * side**2, n=n, k=k) for n, k in ((4 * width, width), (width, 4 * width)))


NETWORKS = {
    "alexnet": NetworkLayers(_alexnet, (1, 16)),
    "bert-base": _transformer(768, 3072, (128, 1024, 4096)),
    "bert-large": _transformer(1024, 4096, (128, 1024, 4096)),
    "convnext-tiny": NetworkLayers(_convnext_tiny, (1, 16)),
    "darknet-53": NetworkLayers(_darknet, (1, 8)),
    "deit-tiny": _transformer(192, 768, (197, 1576)),
    "gpt2": _transformer(768, 3072, (1, 32, 256)),
    "gpt2-xl": _transformer(1600, 6400, (32, 256)),
    "llama-2-7b": _transformer(4096, 11008, (1, 32, 512)),
    "llama-3-8b": _transformer(4096, 14336, (1, 16, 128, 1024), qkv=6144),
    "llama-3.2-1b": _transformer(2048, 8192, (1, 16, 256), qkv=3072),
    "minilm-l6": _transformer(384, 1536, (32, 128, 512)),
    "mobilenet-v2": NetworkLayers(_mobilenet_v2, (1, 16)),
    "qwen2.5-0.5b": _transformer(896, 4864, (1, 8, 64), qkv=1152),
    "qwen2.5-1.5b": _transformer(1536, 8960, (8, 64, 512), qkv=2048),
    "resnet-18": _resnet(bottleneck=False),
    "resnet-50": _resnet(bottleneck=True),
    "smollm2-135m": _transformer(576, 1536, (1, 4, 16, 96), qkv=960),
    "squeezenet-1.1": NetworkLayers(_squeezenet, (1, 16)),
    "t5-small": _transformer(512, 2048, (2, 48, 384)),
    "vgg-16": NetworkLayers(_vgg, (4,)),
    "vit-base": _transformer(768, 3072, (197, 1576)),
    "vit-large": _transformer(1024, 4096, (197, 1576)),
    "whisper-large": _transformer(1280, 5120, (1500,)),
    "whisper-tiny": _transformer(384, 1536, (1500,)),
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
