"""The GNN: a neural model that also reads the lowered program as a graph."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import torch
from torch import Tensor, nn
from torch_geometric.nn import GINEConv, global_mean_pool

from costmodel.models.encoder import Batch, EncoderModule
from costmodel.models.errors import require_counts
from costmodel.models.features import Lowered
from costmodel.models.layers import ItemEmbedding
from costmodel.models.module_inputs import EDGE_VALUE_SCALE, graph_of
from costmodel.models.neural import NeuralModel
from costmodel.models.structure import (
    EDGE_KINDS,
    FIRST_KIND,
    NODE_SLOTS,
    Arrays,
    edge_arrays,
    item_arrays,
    kind_vocabulary,
    nodes,
)

DIRECTIONS = 2  # messages pass along each edge and against it
DIRECTED_EDGE_KINDS = DIRECTIONS * EDGE_KINDS


@dataclass(frozen=True, kw_only=True)
class GraphEncoder:
    """Reads the loops, the storage at each memory level and the operations, joined by nesting, reads and writes."""

    node_width: int = 32
    layers: int = 2

    def __post_init__(self) -> None:
        require_counts(**asdict(self))

    def find_kinds(self, lowered: Sequence[Lowered]) -> list[str]:
        return kind_vocabulary(lowered, nodes)

    def arrays(self, lowered: Lowered, kinds: Sequence[str]) -> Arrays:
        return item_arrays(lowered, nodes, kinds, NODE_SLOTS) | edge_arrays(lowered)

    def context(self) -> nn.Module:
        return KernelGraph(self.node_width)

    def module(self, kinds: Sequence[str]) -> EncoderModule:
        return GraphModule(FIRST_KIND + len(kinds), self.node_width, self.layers)


class GraphModule(EncoderModule):
    """Outputs the mean state of a program's nodes after some rounds of message passing."""

    def __init__(self, kinds: int, width: int, layers: int) -> None:
        super().__init__()
        self.width = width
        self.embed = ItemEmbedding(kinds, NODE_SLOTS, width)
        self.edge_embed = nn.Linear(2 * DIRECTED_EDGE_KINDS, width, bias=False)  # a flag and a value for each kind
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers))
        self.layers = nn.ModuleList(_convolution(width) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def calibrate(self, batch: Batch) -> None:
        self.embed.calibrate(batch["kinds"], batch["values"])

    def forward(self, batch: Batch) -> Tensor:
        graph = graph_of(batch)
        states = self.embed(graph.kind, graph.x)
        edge_index = torch.cat([graph.edge_index, graph.edge_index.flip(0)], 1)
        edge_states = self._edge_states(graph.edge_attr)
        for norm, layer in zip(self.norms, self.layers, strict=True):
            states = states + layer(norm(states), edge_index, edge_states)
        return self.norm(global_mean_pool(states, graph.batch, len(batch["kinds"])))

    def _edge_states(self, attributes: Tensor) -> Tensor:
        """The embedding of every edge, followed by those of their reverses."""
        flags = torch.block_diag(attributes[:, :EDGE_KINDS], attributes[:, :EDGE_KINDS])
        values = attributes[:, EDGE_KINDS:].repeat(2, 1)
        return self.edge_embed(torch.cat([flags, flags * values], 1))


class KernelGraph(nn.Module):
    """The kernels of a chain are nodes too, joined by the tensors that pass between them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.edge_embed = nn.Linear(2 * DIRECTIONS, width, bias=False)  # a flag and a value for each direction
        self.layer = _convolution(width)

    def forward(self, states: Tensor, batch: Batch) -> Tensor:
        present = batch["shares"] > 0
        node_of = present.flatten().cumsum(0).view_as(present) - 1
        programs, readers, writers = batch["flows"].nonzero(as_tuple=True)
        edge_index = torch.stack([node_of[programs, writers], node_of[programs, readers]])
        values = batch["flows"][programs, readers, writers] / EDGE_VALUE_SCALE
        attributes = torch.stack([torch.ones_like(values), values], 1)
        edge_states = self.edge_embed(torch.block_diag(attributes, attributes))
        return states + self.layer(states, torch.cat([edge_index, edge_index.flip(0)], 1), edge_states)


def _convolution(width: int) -> GINEConv:
    return GINEConv(nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)))


class Gnn(NeuralModel):
    kind = "gnn"
    encoder_class = GraphEncoder
