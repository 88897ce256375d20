"""Baselines in the style of two published cost models. Both only rank, and both learn by LambdaRank.

They follow the papers' architectures on our inputs, so their scores are not the papers' own.
"""

from typing import Any

import torch
from torch import Tensor, nn

from costmodel.models.errors import ModelError, require_counts
from costmodel.models.module_model import ModuleModel
from costmodel.models.structure import NODE_SLOTS, TOKEN_SLOTS


class SegmentSumModule(nn.Module):
    """TenSet's MLP: it encodes each part of the lowered program, sums them, and has two residual layers above."""

    reads = "graph"

    def __init__(self, kinds: int, width: int = 128) -> None:
        super().__init__()
        require_counts(width=width)
        self.kinds = kinds
        self.encoder = nn.Sequential(_layer(kinds * (1 + NODE_SLOTS), width), _layer(width, width))
        self.norm = nn.LayerNorm(width)
        self.residuals = nn.ModuleList(_layer(width, width) for _ in range(2))
        self.decoder = nn.Linear(width, 1)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        graph = batch["graph"]
        parts = self.encoder(_in_own_columns(graph.kind, graph.x, self.kinds))
        states = self.norm(parts.new_zeros(len(batch["features"]), parts.shape[1]).index_add(0, graph.batch, parts))
        for layer in self.residuals:
            states = states + layer(states)
        return self.decoder(states)


class PrimitiveAttentionModule(nn.Module):
    """TLP: it widens each of a schedule's tokens, lets them attend once, and sums a score for each."""

    reads = "tokens"

    def __init__(self, kinds: int, width: int = 64, heads: int = 8) -> None:
        super().__init__()
        require_counts(width=width, heads=heads)
        if width % heads:
            raise ModelError(f"width ({width}) must be a multiple of heads ({heads})")
        self.kinds = kinds
        self.encoder = nn.Sequential(_layer(kinds * (1 + TOKEN_SLOTS), width), _layer(width, width))
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.residuals = nn.ModuleList(_layer(width, width) for _ in range(2))
        self.decoder = nn.Sequential(_layer(width, width), nn.Linear(width, 1))

    def forward(self, batch: dict[str, Any]) -> Tensor:
        states = self.encoder(_in_own_columns(batch["kinds"], batch["values"], self.kinds))
        states = states + self.attention(states, states, states, ~batch["mask"], need_weights=False)[0]
        for layer in self.residuals:
            states = states + layer(states)
        return (self.decoder(states)[..., 0] * batch["mask"]).sum(1)


class TenSetMlp(ModuleModel):
    kind = "tenset"

    def __init__(self, **settings: Any) -> None:
        super().__init__(**{"loss": "lambdarank", **settings, "module": SegmentSumModule})


class Tlp(ModuleModel):
    kind = "tlp"

    def __init__(self, **settings: Any) -> None:
        super().__init__(**{"loss": "lambdarank", **settings, "module": PrimitiveAttentionModule})


def _layer(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU())


def _in_own_columns(kinds: Tensor, values: Tensor, kind_count: int) -> Tensor:
    """A vector for each item, in which only its kind's columns are set: to its values, and to 1."""
    with_flag = nn.functional.pad(values, (0, 1), value=1)
    columns = kinds[..., None] * with_flag.shape[-1] + torch.arange(with_flag.shape[-1], device=kinds.device)
    return with_flag.new_zeros(*kinds.shape, kind_count * with_flag.shape[-1]).scatter(-1, columns, with_flag)
