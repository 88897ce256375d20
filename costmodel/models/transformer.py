"""A transformer over a schedule's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from costmodel.models.features import Lowered
from costmodel.models.interface import ModelError
from costmodel.models.layers import Batch, Encoder, ItemEmbedding
from costmodel.models.neural import Mlp
from costmodel.models.structure import FIRST_KIND, PADDING, TOKEN_SLOTS, Arrays, item_arrays, kind_vocabulary, tokens

POSITIONS = 64  # later tokens share the last


@dataclass(eq=False)
class Transformer(Mlp):
    kind = "transformer"
    token_width: int = 32
    layers: int = 2
    heads: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.token_width % self.heads:
            raise ModelError(f"token_width ({self.token_width}) must be a multiple of heads ({self.heads})")

    def _encoder(self) -> Encoder:
        return TokenEncoder(FIRST_KIND + len(self._kinds), self.token_width, self.layers, self.heads)

    def _find_kinds(self, lowered: Sequence[Lowered]) -> list[str]:
        return kind_vocabulary(lowered, tokens)

    def _encode(self, lowered: Lowered) -> Arrays:
        return super()._encode(lowered) | item_arrays(lowered, tokens, self._kinds, TOKEN_SLOTS)


class TokenEncoder(Encoder):
    """The reading is the final state of an extra first token.

    The task's features join only above it: all members share it, so it would carry their validation tasks to them.
    """

    def __init__(self, kinds: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.width = width
        self.embed, self.summary = ItemEmbedding(kinds, TOKEN_SLOTS, width), nn.Parameter(torch.zeros(1, 1, width))
        self.position = nn.Parameter(torch.zeros(POSITIONS, width))
        self.layers = nn.ModuleList(Attention(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def calibrate(self, batch: Batch) -> None:
        self.embed.calibrate(batch["kinds"], batch["values"])

    def forward(self, batch: Batch) -> Tensor:
        kinds = batch["kinds"]
        places = torch.arange(kinds.shape[1], device=kinds.device).clamp(max=POSITIONS - 1)
        states = torch.cat(
            [self.summary.expand(len(kinds), -1, -1), self.embed(kinds, batch["values"]) + self.position[places]], 1
        )
        present = nn.functional.pad(kinds != PADDING, (1, 0), value=True)
        for depth, layer in enumerate(self.layers, 1):
            states = layer(states, present, 1 if depth == len(self.layers) else states.shape[1])
        return self.norm(states[:, 0])


class Attention(nn.Module):
    """A pre-norm layer that updates only the first `kept` tokens, which makes the last layer nearly free."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, states: Tensor, present: Tensor, kept: int) -> Tensor:
        normal = self.norm(states)
        query, key, value = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(normal[:, :kept]), self.key(normal), self.value(normal))
        )
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, present[:, None, None])
        states = states[:, :kept] + self.out(mixed.transpose(1, 2).flatten(2))
        return states + self.feed(states)
