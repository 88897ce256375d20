"""A graph network over the lowered program: its loops, its storage at each memory level, and its operations."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch_geometric.nn import GINEConv, global_mean_pool

from costmodel.models.features import Lowered
from costmodel.models.layers import Batch, Encoder, ItemEmbedding
from costmodel.models.neural import Mlp
from costmodel.models.structure import (
    EDGE_KINDS,
    FIRST_KIND,
    NODE_SLOTS,
    PADDING,
    Arrays,
    edge_arrays,
    item_arrays,
    kind_vocabulary,
    nodes,
)

EDGE_VALUE_SCALE = 8  # the logarithms on edges reach about twice this


@dataclass(eq=False)
class Gnn(Mlp):
    kind = "gnn"
    node_width: int = 32
    layers: int = 2

    def _encoder(self) -> Encoder:
        return GraphEncoder(FIRST_KIND + len(self._kinds), self.node_width, self.layers)

    def _find_kinds(self, lowered: Sequence[Lowered]) -> list[str]:
        return kind_vocabulary(lowered, nodes)

    def _encode(self, lowered: Lowered) -> Arrays:
        return super()._encode(lowered) | item_arrays(lowered, nodes, self._kinds, NODE_SLOTS) | edge_arrays(lowered)


class GraphEncoder(Encoder):
    def __init__(self, kinds: int, width: int, layers: int) -> None:
        super().__init__()
        self.width = width
        self.embed = ItemEmbedding(kinds, NODE_SLOTS, width)
        # Each kind of edge, in each direction, has a flag and a value.
        self.edge_embed = nn.Linear(4 * EDGE_KINDS, width, bias=False)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers))
        self.layers = nn.ModuleList(
            GINEConv(nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))) for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)

    def calibrate(self, batch: Batch) -> None:
        self.embed.calibrate(batch["kinds"], batch["values"])

    def forward(self, batch: Batch) -> Tensor:
        present = batch["kinds"] != PADDING
        graph_of_node, sizes = present.nonzero()[:, 0], present.sum(1)
        states = self.embed(batch["kinds"][present], batch["values"][present])
        edge_index, edge_states = self._edges(batch, sizes.cumsum(0) - sizes)
        for norm, layer in zip(self.norms, self.layers, strict=True):
            states = states + layer(norm(states), edge_index, edge_states)
        return self.norm(global_mean_pool(states, graph_of_node, len(sizes)))

    def _edges(self, batch: Batch, first_node: Tensor) -> tuple[Tensor, Tensor]:
        present = batch["edges"][..., 2] != PADDING
        edges, values = batch["edges"][present].long(), batch["edge_values"][present] / EDGE_VALUE_SCALE
        ends = (edges[:, :2] + first_node[present.nonzero()[:, :1]]).T
        flags = nn.functional.one_hot(
            torch.cat([edges[:, 2] - 1, edges[:, 2] - 1 + EDGE_KINDS]), 2 * EDGE_KINDS
        ).float()
        return torch.cat([ends, ends.flip(0)], 1), self.edge_embed(
            torch.cat([flags, flags * values.repeat(2)[:, None]], 1)
        )
