"""The network of our neural models: an encoder under an ensemble of gated MLPs."""

import torch
from torch import Tensor, nn

from costmodel.models.encoder import Batch, EncoderModule
from costmodel.models.layers import GatedBlock, MemberLinear, Standardise
from costmodel.models.network import Network, one_thread
from costmodel.models.validation import FOLDS


class Ensemble(Network):
    """Its members share the encoder, and each reads that one's output beside the plan features."""

    def __init__(self, features: int, encoder: EncoderModule, width: int, depth: int) -> None:
        super().__init__()
        self.standardise = Standardise(features)
        self.encoder = encoder
        self.entry = MemberLinear(encoder.width + features, width)
        self.head = MemberLinear(width, 1)
        self.blocks = nn.Sequential(*(GatedBlock(width) for _ in range(depth)))
        nn.init.zeros_(self.head.weight)  # so that training starts from the analytic estimate

    @one_thread()
    def calibrate(self, batch: Batch) -> None:
        self.standardise.calibrate(batch["features"])
        self.encoder.calibrate(batch)

    @torch.no_grad()
    def shift(self, log_factor: float) -> None:
        self.head.bias.add_(log_factor)

    @torch.no_grad()
    def inherit(self, smaller: "Ensemble") -> None:
        """Takes the weights of a network that has fewer inputs, and then computes what that one does.

        The features and kinds that it lacked come last, and start with zero weights. So does a feature that was
        constant for it, such as the device's after training on one device. Those keep this network's calibration.
        """
        was_constant = (smaller.standardise.scale == 0).nonzero()[:, 0]
        new_means = self.standardise.mean[was_constant]
        new_scales = self.standardise.scale[was_constant]
        for parameter in self.parameters():
            parameter.zero_()
        own = self.state_dict()
        for name, known in smaller.state_dict().items():
            leading_corner = tuple(slice(size) for size in known.shape)
            own[name][leading_corner] = known
        self.standardise.mean[was_constant] = new_means
        self.standardise.scale[was_constant] = new_scales
        self.entry.weight[:, self.encoder.width + was_constant] = 0

    def hidden(self, batch: Batch) -> Tensor:
        return self.members(self.encoder(batch), batch["features"])

    def members(self, encoded: Tensor, features: Tensor) -> Tensor:
        """Each member's last hidden states."""
        inputs = torch.cat([encoded, self.standardise(features)], 1)
        return self.blocks(self.entry(inputs.expand(FOLDS, -1, -1)))

    def forward(self, batch: Batch) -> Tensor:
        return self.head(self.hidden(batch))[..., 0]
