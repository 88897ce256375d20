"""The parts that the neural models share."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from costmodel.models.validation import FOLDS

Batch = dict[str, Tensor]
CLIP = 5  # standard deviations: an unfamiliar size or device must not send a prediction anywhere


@contextmanager
def one_thread() -> Iterator[None]:
    """At these sizes threads gain little, crawl on a busy machine, and make a seed's result depend on their number."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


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
    """Embeds tokens or nodes. Each kind has its own vector, and its own linear map of its values."""

    mean: Tensor
    scale: Tensor

    def __init__(self, kinds: int, slots: int, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(kinds, slots))
        self.register_buffer("scale", torch.zeros(kinds, slots))
        self.table = nn.Parameter(torch.randn((slots + 1) * kinds, width) / 2)

    def calibrate(self, kinds: Tensor, values: Tensor) -> None:
        for kind in kinds.unique().tolist():
            mine = values[kinds == kind]
            self.mean[kind], self.scale[kind] = mine.mean(0), _inverse_spread(mine.var(0, correction=0))

    def forward(self, kinds: Tensor, values: Tensor) -> Tensor:
        flat, slots = kinds.reshape(-1).long(), values.shape[-1]
        standard = (values.reshape(-1, slots) - self.mean.index_select(0, flat)) * self.scale.index_select(0, flat)
        # As a product with a sparse row, whose gradient costs far less than that of a lookup.
        columns = (slots + 1) * flat[:, None] + torch.arange(slots + 1, device=flat.device)
        rows = standard.new_zeros(len(flat), len(self.table))
        rows.scatter_(1, columns, nn.functional.pad(standard.clamp(-CLIP, CLIP), (0, 1), value=1))
        return (rows @ self.table).view(*kinds.shape, self.table.shape[1])


class Encoder(nn.Module):
    """Reads a program's structure into `width` numbers. This one reads nothing, which leaves a plain MLP."""

    width = 0

    def calibrate(self, batch: Batch) -> None:
        pass

    def forward(self, batch: Batch) -> Tensor:
        return batch["features"][:, :0]


class MemberLinear(nn.Module):
    """A linear layer for each member of the ensemble."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(FOLDS, inputs, outputs) * (3 * inputs) ** -0.5)
        self.bias = nn.Parameter(torch.zeros(FOLDS, 1, outputs))

    def forward(self, states: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, states, self.weight)


class GatedBlock(nn.Module):
    """Costs are products of counts, which a gate can form and a plain layer only approximates."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate, self.value, self.out = (MemberLinear(width, width) for _ in range(3))

    def forward(self, states: Tensor) -> Tensor:
        normal = nn.functional.layer_norm(states, states.shape[-1:])
        return states + self.out(nn.functional.silu(self.gate(normal)) * self.value(normal))


class Network(nn.Module):
    """An encoder's reading and the plan features, to the logarithm of measured over analytic time.

    Above the encoder it is an ensemble, with a member for each fold that never learns from that fold. So every task
    both trains the model and validates it.
    """

    def __init__(self, features: int, encoder: Encoder, width: int, depth: int) -> None:
        super().__init__()
        self.standardise, self.encoder = Standardise(features), encoder
        self.entry, self.head = MemberLinear(encoder.width + features, width), MemberLinear(width, 1)
        self.blocks = nn.Sequential(*(GatedBlock(width) for _ in range(depth)))
        nn.init.zeros_(self.head.weight)  # so that training starts from the analytic estimate

    @one_thread()
    def calibrate(self, batch: Batch) -> None:
        self.standardise.calibrate(batch["features"])
        self.encoder.calibrate(batch)

    def inherit(self, smaller: "Network") -> None:
        """Computes what `smaller` does. Features and kinds that it lacked come last, and start with no weight.

        So does a feature that never varied for it, such as the device's after training on one.
        """
        dead = (smaller.standardise.scale == 0).nonzero()[:, 0]
        mean, scale = self.standardise.mean[dead], self.standardise.scale[dead]
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.zero_()
            for name, known in smaller.state_dict().items():
                self.state_dict()[name][tuple(map(slice, known.shape))] = known
            self.standardise.mean[dead], self.standardise.scale[dead] = mean, scale
            self.entry.weight[:, self.encoder.width + dead] = 0

    def hidden(self, batch: Batch) -> Tensor:
        inputs = torch.cat([self.encoder(batch), self.standardise(batch["features"])], 1)
        return self.blocks(self.entry(inputs.expand(FOLDS, -1, -1)))

    def forward(self, batch: Batch) -> Tensor:
        """A row for each member."""
        return self.head(self.hidden(batch))[..., 0]
