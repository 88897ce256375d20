"""What tells the neural models apart: how each reads the structure of a program."""

from collections.abc import Sequence
from dataclasses import Field
from typing import Any, ClassVar, Protocol

from torch import Tensor, nn

from costmodel.models.features import Lowered
from costmodel.models.structure import Arrays

Batch = dict[str, Tensor]  # some rows of `Arrays`, as tensors


class EncoderModule(nn.Module):
    """The trainable part of an encoder. Its `forward` gives `width` numbers for each program of a batch."""

    width: int

    def calibrate(self, batch: Batch) -> None:
        """Takes the means and variances of its inputs from a sample of the training data."""


class Encoder(Protocol):
    """Turns programs into arrays, and builds the module that reads them. It is a dataclass of its own settings."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    def find_kinds(self, lowered: Sequence[Lowered]) -> list[str]:
        """The kinds of token or node that these programs have."""

    def arrays(self, lowered: Lowered, kinds: Sequence[str]) -> Arrays:
        """The module's inputs, for a model that knows these kinds."""

    def context(self) -> nn.Module:
        """A module with random weights, which tells each kernel of a chain of the others."""

    def module(self, kinds: Sequence[str]) -> EncoderModule:
        """A module with random weights, for a model that knows these kinds."""
