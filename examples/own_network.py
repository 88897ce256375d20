"""An architecture of your own: a GRU over a schedule's tokens, beside the plan features."""

import torch
from torch import nn


class TokenGru(nn.Module):
    reads = "tokens"  # or "features", or "graph"

    def __init__(self, features, kinds, width=48):
        super().__init__()
        self.kind = nn.Embedding(kinds, width)
        self.values = nn.Linear(5, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Sequential(
            nn.Linear(width + features, 2 * width), nn.GELU(), nn.Dropout(0.05), nn.Linear(2 * width, 1)
        )

    def forward(self, batch):
        """Returns the logarithm of each program's measured time over its analytic estimate."""
        states, _ = self.gru(self.kind(batch["kinds"]) + self.values(batch["values"]))
        last = states[torch.arange(len(states)), batch["mask"].sum(1) - 1]
        return self.head(torch.cat([last, batch["features"]], 1))
