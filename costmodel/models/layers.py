"""The parts that the neural models share."""

import torch
from torch import Tensor, nn

Batch = dict[str, Tensor]
CLIP = 5  # standard deviations: an unfamiliar size or device must not send a prediction anywhere


def _inverse_spread(variance: Tensor) -> Tensor:
    """Zero for what never varied in training, since no weight for it was learned."""
    return torch.where(variance > 1e-6, variance.clamp(min=1e-2).rsqrt(), 0)


class Standardise(nn.Module):
    """Features to zero mean and unit spread. A missing one becomes 0, and so does a constant one."""

    mean: Tensor
    scale: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(count))
        self.register_buffer("scale", torch.ones(count))

    def calibrate(self, features: Tensor) -> None:
        self.mean = features.nanmean(0).nan_to_num()
        self.scale = _inverse_spread((features - self.mean).square().nanmean(0).nan_to_num())

    def forward(self, features: Tensor) -> Tensor:
        return ((features - self.mean) * self.scale).nan_to_num().clamp(-CLIP, CLIP)


class ItemEmbedding(nn.Module):
    """Embeds tokens or nodes. Each kind has its own vector, and its own linear map of its three values."""

    mean: Tensor
    scale: Tensor

    def __init__(self, kinds: int, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(kinds, 3))
        self.register_buffer("scale", torch.zeros(kinds, 3))
        self.weight = nn.Parameter(torch.randn(4 * kinds, width) / 2)

    def calibrate(self, kinds: Tensor, values: Tensor) -> None:
        for kind in kinds.unique().tolist():
            mine = values[kinds == kind]
            self.mean[kind], self.scale[kind] = mine.mean(0), _inverse_spread(mine.var(0, correction=0))

    def forward(self, kinds: Tensor, values: Tensor) -> Tensor:
        flat = kinds.reshape(-1).long()
        standard = ((values.reshape(-1, 3) - self.mean.index_select(0, flat)) * self.scale.index_select(0, flat)).clamp(
            -CLIP, CLIP
        )
        # As a product with a sparse row, whose gradient costs far less than that of a lookup.
        columns = 4 * flat[:, None] + torch.arange(4, device=flat.device)
        rows = standard.new_zeros(len(flat), len(self.weight)).scatter_(
            1, columns, nn.functional.pad(standard, (0, 1), value=1)
        )
        return (rows @ self.weight).view(*kinds.shape, self.weight.shape[1])


class Encoder(nn.Module):
    """Reads a program's structure into `width` numbers. This one reads nothing, which leaves a plain MLP."""

    width = 0

    def calibrate(self, batch: Batch) -> None:
        pass

    def forward(self, batch: Batch, features: Tensor) -> Tensor:
        return features[:, :0]


class Network(nn.Module):
    """Plan features and an encoder's reading, to the logarithm of measured over analytic time."""

    def __init__(self, features: int, encoder: Encoder, width: int, depth: int) -> None:
        super().__init__()
        self.standardise, self.encoder = Standardise(features), encoder
        self.entry = nn.Linear(features + encoder.width, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(depth)
        )
        self.head = nn.Linear(width, 1)
        nn.init.zeros_(self.head.weight)  # so that training starts from the analytic estimate

    def calibrate(self, batch: Batch, typical_label: float) -> None:
        self.standardise.calibrate(batch["features"])
        self.encoder.calibrate(batch)
        nn.init.constant_(self.head.bias, typical_label)

    def forward(self, batch: Batch) -> Tensor:
        features = self.standardise(batch["features"])
        hidden = self.entry(torch.cat([features, self.encoder(batch, features)], 1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)[:, 0]
