"""Decides which weights are frozen, and tells when their folded and packed copies have gone stale.

PyTorch counts no write through `.data` or NumPy, by a fused optimiser, or to a tensor made in inference mode. So unless
the user promises to make no such write, a frozen weight is compared with a copy at each call.
"""

import ctypes
import math
from collections.abc import Collection, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any, Literal, Protocol

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from costmodel.graphs.graph import Weights
from costmodel.graphs.recorder import is_plain

MAX_SMALL_WEIGHT_BYTES = 64 << 10  # comparing this much takes about as long as one call into PyTorch

Freezing = Literal["auto"] | bool


def frozen_weights(arguments: Sequence[Any], positions: Collection[int], freezing: Freezing) -> Weights:
    """Decides which of the weights at these positions are frozen. True is the user's promise, and freezes all."""
    if freezing == "auto":
        frozen = frozenset(position for position in positions if _is_worth_comparing(arguments[position]))
        return Weights(frozenset(positions), frozen)
    return Weights(frozenset(positions), frozenset(positions if freezing else ()), promised=True)


def _is_worth_comparing(weight: torch.Tensor) -> bool:
    """Whether comparing a weight at each call costs less than preparing it again.

    A GEMM packs a large matrix about as quickly as it reads it, but a filter with a window is slow to rearrange. On a
    GPU, each call would have to wait for the comparison's answer.
    """
    if not weight.is_cpu or not is_plain(weight):
        return False
    has_window = math.prod(weight.shape[2:]) > 1
    return has_window or _span_bytes(weight) <= MAX_SMALL_WEIGHT_BYTES


class WeightWatch(Protocol):
    def has_changed(self, weights: Sequence[torch.Tensor]) -> bool:
        """The weights must lie at the addresses that they had when the watch was made."""


class ContentWatch:
    """Notices every write to CPU weights, since it compares all their bytes with a copy."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        # These views do not keep the weights alive.
        self._views = [(ctypes.c_char * _span_bytes(weight)).from_address(weight.data_ptr()) for weight in weights]
        self._copies = list(map(bytes, self._views))

    def has_changed(self, weights: Sequence[torch.Tensor]) -> bool:
        return not all(map(bytes.startswith, self._copies, self._views))  # one `memcmp` each, which `==` is not


class VersionWatch:
    """Notices the writes that PyTorch counts, on any device."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._storages = [StorageWeakRef(weight.untyped_storage()) for weight in weights]
        self._counted = [not weight.is_inference() for weight in weights]
        self._first_versions = self._versions(weights)

    def has_changed(self, weights: Sequence[torch.Tensor]) -> bool:
        # A new tensor may have taken the address of one that was freed.
        return any(map(StorageWeakRef.expired, self._storages)) or self._versions(weights) != self._first_versions

    def _versions(self, weights: Sequence[torch.Tensor]) -> list[int]:
        return list(map(attrgetter("_version"), compress(weights, self._counted)))


def _span_bytes(weight: torch.Tensor) -> int:
    """From its first value to its last, with any gaps."""
    if not weight.numel():
        return 0
    last = sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
    return (last + 1) * weight.itemsize
