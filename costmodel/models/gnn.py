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
from costmodel.models.neural import NeuralModel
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
DIRECTED_EDGE_KINDS = 2 * EDGE_KINDS  # messages pass along each edge and against it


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
        self.layers = nn.ModuleList(
            GINEConv(nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))) for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)

    def calibrate(self, batch: Batch) -> None:
        self.embed.calibrate(batch["kinds"], batch["values"])

    def forward(self, batch: Batch) -> Tensor:
        # PyTorch Geometric takes a batch as one large graph, without padding.
        present = batch["kinds"] != PADDING
        program_of_node = present.nonzero()[:, 0]
        node_counts = present.sum(1)
        first_node = node_counts.cumsum(0) - node_counts
        states = self.embed(batch["kinds"][present], batch["values"][present])
        edge_index, edge_states = self._edges(batch, first_node)

        for norm, layer in zip(self.norms, self.layers, strict=True):
            states = states + layer(norm(states), edge_index, edge_states)
        return self.norm(global_mean_pool(states, program_of_node, len(node_counts)))

    def _edges(self, batch: Batch, first_node: Tensor) -> tuple[Tensor, Tensor]:
        """The ends and the embedding of every edge, followed by those of its reverse."""
        present = batch["edges"][..., 2] != PADDING
        edges = batch["edges"][present].long()
        program_of_edge = present.nonzero()[:, :1]
        ends = (edges[:, :2] + first_node[program_of_edge]).T
        edge_index = torch.cat([ends, ends.flip(0)], 1)

        forward_kinds = edges[:, 2] - 1
        directed_kinds = torch.cat([forward_kinds, forward_kinds + EDGE_KINDS])
        flags = nn.functional.one_hot(directed_kinds, DIRECTED_EDGE_KINDS).float()
        values = (batch["edge_values"][present] / EDGE_VALUE_SCALE).repeat(2)
        return edge_index, self.edge_embed(torch.cat([flags, flags * values[:, None]], 1))


class Gnn(NeuralModel):
    kind = "gnn"
    encoder_class = GraphEncoder
