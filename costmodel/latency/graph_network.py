"""The graph model's neural network, which scales the time of each launch by what it and its neighbours are."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from costmodel.models.layers import Standardise
from costmodel.models.library.rates import LAUNCH_US

MAX_LOG_FACTOR = 3.0
UNKNOWN_WORD = 0
EMBEDDING_DEVIATION = 0.3  # of the embeddings' first values


class Nodes(NamedTuple):
    """The nodes of one folded graph on one GPU, or of several."""

    words: Tensor  # [node, 3]: its operator, its kernel and the GPU
    values: Tensor
    estimate_us: Tensor  # by the plans
    least_us: Tensor
    counts: Tensor
    network: Tensor  # the position of its graph among those that were joined
    edges: Tensor

    @classmethod
    def joined(cls, parts: Sequence["Nodes"]) -> "Nodes":
        sizes = torch.tensor([len(part.counts) for part in parts])
        starts = (sizes.cumsum(0) - sizes).tolist()
        columns = [torch.cat(column) for column in zip(*(part[:-2] for part in parts), strict=True)]
        edges = torch.cat([part.edges + start for part, start in zip(parts, starts, strict=True)], 1)
        return cls._make([*columns, torch.repeat_interleave(sizes), edges])

    def scaled_us(self, log_factors: Tensor) -> Tensor:
        """A kernel's start is not scaled, since whole networks at large batches say nothing of it."""
        return torch.maximum(LAUNCH_US + (self.estimate_us - LAUNCH_US) * log_factors.exp(), self.least_us)


class GraphNetwork(nn.Module):
    """Outputs the logarithm of each node's factor. It starts at 0. With no `rounds` of messages it is an MLP."""

    def __init__(self, words: int, features: int, width: int, rounds: int) -> None:
        super().__init__()
        self.standardise = Standardise(features)
        self.words = nn.Embedding(words, width, padding_idx=UNKNOWN_WORD)
        self.values = nn.Linear(features, width)
        self.own = nn.Sequential(nn.SiLU(), nn.Linear(width, width))
        self.messages = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(rounds))
        self.head = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.out = nn.Linear(width, 1)
        with torch.no_grad():
            self.words.weight.mul_(EMBEDDING_DEVIATION)
            self.out.weight.zero_()
            self.out.bias.zero_()

    def forward(self, nodes: Nodes) -> Tensor:
        states = self.words(nodes.words).sum(1) + self.values(self.standardise(nodes.values))
        states = states + self.own(states)
        producers, consumers = nodes.edges
        for message in self.messages:
            around = [_mean_over(states, producers, consumers), _mean_over(states, consumers, producers)]
            states = states + message(nn.functional.silu(torch.cat(around, 1)))
        return MAX_LOG_FACTOR * torch.tanh(self.out(self.head(states))[:, 0] / MAX_LOG_FACTOR)


def _mean_over(states: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    sums = torch.zeros_like(states).index_add_(0, targets, states.index_select(0, sources))
    return sums / torch.bincount(targets, minlength=len(states)).clamp(min=1)[:, None]
