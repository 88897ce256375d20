"""The MLP: a neural model that sees the plan features alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from costmodel.models.encoder import Batch, EncoderModule
from costmodel.models.features import Lowered
from costmodel.models.neural import NeuralModel
from costmodel.models.structure import Arrays


@dataclass(frozen=True)
class NoEncoder:
    """Reads nothing of a program's structure."""

    def find_kinds(self, lowered: Sequence[Lowered]) -> list[str]:
        return []

    def arrays(self, lowered: Lowered, kinds: Sequence[str]) -> Arrays:
        return {}

    def context(self) -> nn.Module:
        return NoContext()

    def module(self, kinds: Sequence[str]) -> EncoderModule:
        return EmptyModule()


class EmptyModule(EncoderModule):
    width = 0

    def forward(self, batch: Batch) -> Tensor:
        return batch["features"][:, :0]


class NoContext(nn.Module):
    def forward(self, states: Tensor, batch: Batch) -> Tensor:
        return states


class Mlp(NeuralModel):
    kind = "mlp"
    encoder_class = NoEncoder
