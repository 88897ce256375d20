"""Encoded programs in the form that a user's module is given: standardised, and with graphs for PyTorch Geometric."""

from typing import Any

import torch
from torch import nn

from costmodel.models.encoder import Batch, Encoder
from costmodel.models.errors import ModelError
from costmodel.models.layers import Standardise, StandardiseItems
from costmodel.models.mlp import NoEncoder
from costmodel.models.structure import EDGE_KINDS, NODE_SLOTS, PADDING, TOKEN_SLOTS
from costmodel.models.transformer import TokenEncoder

ITEM_SLOTS = {"features": 0, "tokens": TOKEN_SLOTS, "graph": NODE_SLOTS}  # by what a module reads
EDGE_VALUE_SCALE = 8  # the logarithms on edges reach about twice this


def encoder_class_for(reads: str) -> type[Encoder]:
    if reads not in ITEM_SLOTS:
        raise ModelError(f"reads is {reads!r}, but must be one of {', '.join(ITEM_SLOTS)}")
    if reads == "graph":
        from costmodel.models.gnn import GraphEncoder  # PyTorch Geometric takes seconds to load

        return GraphEncoder
    return TokenEncoder if reads == "tokens" else NoEncoder


class ModuleInputs(nn.Module):
    """Gives `features`, and either the tokens' `kinds`, `values` and `mask`, or the `graph`."""

    def __init__(self, reads: str, features: int, kinds: int) -> None:
        super().__init__()
        self.reads = reads
        self.standardise = Standardise(features)
        self.items = StandardiseItems(kinds, ITEM_SLOTS[reads])

    def calibrate(self, batch: Batch) -> None:
        self.standardise.calibrate(batch["features"])
        if self.reads != "features":
            self.items.calibrate(batch["kinds"], batch["values"])

    def forward(self, batch: Batch) -> dict[str, Any]:
        inputs: dict[str, Any] = {"features": self.standardise(batch["features"])}
        if self.reads == "features":
            return inputs
        kinds = batch["kinds"].long()
        values = self.items.standardised(kinds, batch["values"]).view(batch["values"].shape)
        if self.reads == "graph":
            return inputs | {"graph": graph_of(batch | {"values": values})}
        return inputs | {"kinds": kinds, "values": values, "mask": kinds != PADDING}


def graph_of(batch: Batch) -> Any:
    """The programs as one graph without padding, whose `batch` says which program a node is of.

    An edge's attributes are a flag for each of nesting, reading and writing, and its value.
    """
    from torch_geometric.data import Data

    has_node = batch["kinds"] != PADDING
    has_edge = batch["edges"][..., 2] != PADDING
    node_counts = has_node.sum(1)
    first_node = node_counts.cumsum(0) - node_counts
    edges = batch["edges"][has_edge].long()
    flags = nn.functional.one_hot(edges[:, 2] - 1, EDGE_KINDS)
    return Data(
        x=batch["values"][has_node],
        kind=batch["kinds"][has_node].long(),
        edge_index=(edges[:, :2] + first_node[has_edge.nonzero()[:, :1]]).T.contiguous(),
        edge_attr=torch.cat([flags, batch["edge_values"][has_edge, None] / EDGE_VALUE_SCALE], 1),
        batch=has_node.nonzero()[:, 0],
    )
