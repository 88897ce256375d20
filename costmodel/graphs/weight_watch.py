"""Decides which weights are frozen, and tells when their folded and packed copies have gone stale.

PyTorch counts no write through `.data` or NumPy, by a fused optimiser, or to a tensor made in inference mode. So unless
the user promises to make no such write, a frozen weight's checksum is taken at each call.
"""

import math
import weakref
from collections.abc import Collection, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any, Literal, Protocol

import torch

from collectors.device import Device
from costmodel.backends.cpu.checksum import Checksum
from costmodel.graphs.graph import Weights
from costmodel.graphs.recorder import is_plain

MAX_SMALL_WEIGHT_BYTES = 64 << 10  # a checksum of this much takes about as long as one call into PyTorch

Freezing = Literal["auto"] | bool


def frozen_weights(arguments: Sequence[Any], positions: Collection[int], freezing: Freezing) -> Weights:
    """Decides which of the weights at these positions are frozen. True is the user's promise, and freezes all."""
    if freezing == "auto":
        frozen = frozenset(position for position in positions if _is_worth_watching(arguments[position]))
    else:
        frozen = frozenset(positions if freezing else ())
    addresses = tuple(
        (position, arguments[position].data_ptr()) for position in frozen if is_plain(arguments[position])
    )
    return Weights(frozenset(positions), frozen, promised=freezing != "auto", addresses=addresses)


def _is_worth_watching(weight: torch.Tensor) -> bool:
    """Whether taking a weight's checksum at each call costs less than preparing it again.

    A GEMM packs a large matrix about as quickly as it reads it, but a filter with a window is slow to rearrange. On a
    GPU, each call would have to wait for the answer.
    """
    if not weight.is_cpu or not is_plain(weight):
        return False
    has_window = math.prod(weight.shape[2:]) > 1
    return has_window or _span_bytes(weight) <= MAX_SMALL_WEIGHT_BYTES


class Lifetimes:
    """Notices that a weight's memory has been freed, after which a new tensor may take its address."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._freed: list[object] = []
        self._storages = [weakref.ref(weight.untyped_storage(), self._freed.append) for weight in weights]

    @property
    def expired(self) -> bool:
        return bool(self._freed)


class WeightWatch(Protocol):
    def has_changed(self, weights: Sequence[torch.Tensor]) -> bool:
        """The weights must lie at the addresses that they had when the watch was made."""


class ContentWatch:
    """Notices any write to CPU weights, by a checksum of all their bytes. It does not keep them alive."""

    def __init__(self, weights: Sequence[torch.Tensor], host: Device) -> None:
        self._checksum = Checksum([(weight.data_ptr(), _span_bytes(weight)) for weight in weights], host)
        self._first = self._checksum()

    def has_changed(self, weights: Sequence[torch.Tensor]) -> bool:
        return self._checksum() != self._first


class VersionWatch:
    """Notices the writes that PyTorch counts, on any device."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._counted = [not weight.is_inference() for weight in weights]
        self._first_versions = self._versions(weights)

    def has_changed(self, weights: Sequence[torch.Tensor]) -> bool:
        return self._versions(weights) != self._first_versions

    def _versions(self, weights: Sequence[torch.Tensor]) -> list[int]:
        return list(map(attrgetter("_version"), compress(weights, self._counted)))


def _span_bytes(weight: torch.Tensor) -> int:
    """From its first value to its last, with any gaps."""
    if not weight.numel():
        return 0
    last = sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
    return (last + 1) * weight.itemsize
