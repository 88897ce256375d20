"""The transformer: a neural model that also reads a schedule as a sequence of tokens."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import torch
from torch import Tensor, nn

from costmodel.models.encoder import Batch, EncoderModule
from costmodel.models.errors import ModelError, require_counts
from costmodel.models.features import Lowered
from costmodel.models.kernelwise import MAX_KERNELS
from costmodel.models.layers import ItemEmbedding
from costmodel.models.neural import NeuralModel
from costmodel.models.structure import FIRST_KIND, PADDING, TOKEN_SLOTS, Arrays, item_arrays, kind_vocabulary, tokens

MAX_POSITIONS = 64  # later tokens share the last position's embedding


@dataclass(frozen=True, kw_only=True)
class TokenEncoder:
    """Reads a token for each knob or step, and for each loop."""

    token_width: int = 32
    layers: int = 2
    heads: int = 2

    def __post_init__(self) -> None:
        require_counts(**asdict(self))
        if self.token_width % self.heads:
            raise ModelError(f"token_width ({self.token_width}) must be a multiple of heads ({self.heads})")

    def find_kinds(self, lowered: Sequence[Lowered]) -> list[str]:
        return kind_vocabulary(lowered, tokens)

    def arrays(self, lowered: Lowered, kinds: Sequence[str]) -> Arrays:
        return item_arrays(lowered, tokens, kinds, TOKEN_SLOTS)

    def context(self) -> nn.Module:
        return KernelSequence(self.token_width, self.heads)

    def module(self, kinds: Sequence[str]) -> EncoderModule:
        return TokenModule(FIRST_KIND + len(kinds), self.token_width, self.layers, self.heads)


class TokenModule(EncoderModule):
    """Outputs the final state of a summary token, which is put before the program's own.

    The task's features join only above it. All members share it, so it would carry their validation tasks to them.
    """

    def __init__(self, kinds: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.width = width
        self.embed = ItemEmbedding(kinds, TOKEN_SLOTS, width)
        self.summary = nn.Parameter(torch.zeros(1, 1, width))
        self.position = nn.Parameter(torch.zeros(MAX_POSITIONS, width))
        self.layers = nn.ModuleList(TransformerLayer(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def calibrate(self, batch: Batch) -> None:
        self.embed.calibrate(batch["kinds"], batch["values"])

    def forward(self, batch: Batch) -> Tensor:
        kinds = batch["kinds"]
        programs, length = kinds.shape
        positions = torch.arange(length, device=kinds.device).clamp(max=MAX_POSITIONS - 1)
        embedded = self.embed(kinds, batch["values"]) + self.position[positions]
        states = torch.cat([self.summary.expand(programs, -1, -1), embedded], 1)
        present = nn.functional.pad(kinds != PADDING, (1, 0), value=True)

        *inner_layers, last_layer = self.layers
        for layer in inner_layers:
            states = layer(states, present, queries=1 + length)
        summary = last_layer(states, present, queries=1)  # no other token is read, which makes this layer nearly free
        return self.norm(summary[:, 0])


class KernelSequence(nn.Module):
    """The kernels of a chain are tokens too, and attend to each other."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.position = nn.Parameter(torch.zeros(MAX_KERNELS, width))
        self.share = nn.Parameter(torch.zeros(width))
        self.layer = TransformerLayer(width, heads)

    def forward(self, states: Tensor, batch: Batch) -> Tensor:
        shares = batch["shares"]
        present = shares > 0
        slots = shares.shape[1]
        sequences = states.new_zeros(*shares.shape, states.shape[-1]).index_put((present,), states)
        sequences = sequences + self.position[:slots] + shares[..., None] * self.share
        return self.layer(sequences, present, queries=slots)[present]


class TransformerLayer(nn.Module):
    """A pre-norm layer of self-attention and a feed-forward network."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, states: Tensor, present: Tensor, queries: int) -> Tensor:
        """Returns the new states of the first `queries` tokens, which attend to all that are `present`."""
        normalised = self.norm(states)
        query = self._split_heads(self.query(normalised[:, :queries]))
        key = self._split_heads(self.key(normalised))
        value = self._split_heads(self.value(normalised))
        attended = nn.functional.scaled_dot_product_attention(query, key, value, present[:, None, None])
        states = states[:, :queries] + self.out(attended.transpose(1, 2).flatten(2))
        return states + self.feed(states)

    def _split_heads(self, states: Tensor) -> Tensor:
        """From `[program, token, width]` to `[program, head, token, width / heads]`."""
        return states.unflatten(2, (self.heads, -1)).transpose(1, 2)


class Transformer(NeuralModel):
    kind = "transformer"
    encoder_class = TokenEncoder
