"""The MLP: a neural model that sees the plan features alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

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

    def module(self, kinds: Sequence[str]) -> EncoderModule:
        return EmptyModule()


class EmptyModule(EncoderModule):
    width = 0

    def forward(self, batch: Batch) -> Tensor:
        return batch["features"][:, :0]


class Mlp(NeuralModel):
    kind = "mlp"
    encoder_class = NoEncoder
