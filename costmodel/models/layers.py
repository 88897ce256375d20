"""The layers that the neural models share. Their attributes' names are the keys of stored weights."""

import torch
from torch import Tensor, nn

from costmodel.models.validation import FOLDS

MAX_DEVIATIONS = 5  # inputs are clipped here, so that an unfamiliar size or device cannot send a prediction anywhere
CONSTANT_VARIANCE = 1e-6  # an input that varies no more than this in training counts as constant
MIN_VARIANCE = 1e-2  # an input that varies less is scaled as if it varied this much


def _inverse_deviation(variance: Tensor) -> Tensor:
    """The factor that standardises an input. It is 0 for a constant one, for which no weight was learned."""
    return torch.where(variance > CONSTANT_VARIANCE, variance.clamp(min=MIN_VARIANCE).rsqrt(), 0)


class Standardise(nn.Module):
    """Scales features to zero mean and unit variance. A missing one becomes 0, and so does a constant one."""

    mean: Tensor
    scale: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("scale", torch.ones(features))

    def calibrate(self, features: Tensor) -> None:
        """Takes the means and variances from a sample of the training data."""
        self.mean = features.nanmean(0).nan_to_num()
        variance = (features - self.mean).square().nanmean(0).nan_to_num()
        self.scale = _inverse_deviation(variance)

    def forward(self, features: Tensor) -> Tensor:
        return ((features - self.mean) * self.scale).nan_to_num().clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)


class StandardiseItems(nn.Module):
    """Scales the values of tokens or nodes, each kind by its own means and variances."""

    mean: Tensor
    scale: Tensor

    def __init__(self, kinds: int, slots: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(kinds, slots))
        self.register_buffer("scale", torch.zeros(kinds, slots))

    def calibrate(self, kinds: Tensor, values: Tensor) -> None:
        """Takes each kind's means and variances from a sample of the training data."""
        for kind in kinds.unique().tolist():
            own = values[kinds == kind]
            self.mean[kind] = own.mean(0)
            self.scale[kind] = _inverse_deviation(own.var(0, correction=0))

    def standardised(self, kinds: Tensor, values: Tensor) -> Tensor:
        """A row for each item."""
        item_kinds = kinds.reshape(-1).long()
        centred = values.reshape(-1, values.shape[-1]) - self.mean.index_select(0, item_kinds)
        return (centred * self.scale.index_select(0, item_kinds)).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)


class ItemEmbedding(StandardiseItems):
    """Embeds tokens or nodes. Each kind has its own linear map of its standardised values, and its own bias."""

    def __init__(self, kinds: int, slots: int, width: int) -> None:
        super().__init__(kinds, slots)
        # Each kind owns a row for each slot, followed by a row for its bias.
        self.table = nn.Parameter(torch.randn((slots + 1) * kinds, width) / 2)

    def forward(self, kinds: Tensor, values: Tensor) -> Tensor:
        slots = values.shape[-1]
        item_kinds = kinds.reshape(-1).long()
        with_bias = nn.functional.pad(self.standardised(item_kinds, values), (0, 1), value=1)

        # Each item becomes a sparse row that multiplies the table. Its gradient costs far less than a lookup's.
        table_rows = (slots + 1) * item_kinds[:, None] + torch.arange(slots + 1, device=kinds.device)
        sparse = with_bias.new_zeros(len(item_kinds), len(self.table))
        sparse.scatter_(1, table_rows, with_bias)
        return (sparse @ self.table).view(*kinds.shape, self.table.shape[1])


class MemberLinear(nn.Module):
    """A linear layer for each member of the ensemble. States are `[member, program, width]`."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        deviation = (3 * inputs) ** -0.5  # as nn.Linear's weights have
        self.weight = nn.Parameter(torch.randn(FOLDS, inputs, outputs) * deviation)
        self.bias = nn.Parameter(torch.zeros(FOLDS, 1, outputs))

    def forward(self, states: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, states, self.weight)


class GatedBlock(nn.Module):
    """A residual SwiGLU block. Costs are products of counts, which a gate forms and a plain layer only approximates."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = MemberLinear(width, width)
        self.value = MemberLinear(width, width)
        self.out = MemberLinear(width, width)

    def forward(self, states: Tensor) -> Tensor:
        normalised = nn.functional.layer_norm(states, states.shape[-1:])
        return states + self.out(nn.functional.silu(self.gate(normalised)) * self.value(normalised))
