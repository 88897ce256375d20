"""The network of a neural model, and inference with it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from collectors.progress import Progress, silent
from costmodel.models.encoder import Batch, EncoderModule
from costmodel.models.layers import GatedBlock, MemberLinear, Standardise
from costmodel.models.structure import Arrays
from costmodel.models.validation import FOLDS

INFERENCE_BATCH = 512  # programs


@contextmanager
def one_thread() -> Iterator[None]:
    """Runs PyTorch on one thread.

    At these sizes threads gain little, crawl on a busy machine, and make a seed's result depend on their number.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Ensemble(nn.Module):
    """Predicts the logarithm of measured over analytic time, from an encoder's output and the plan features.

    The members share the encoder. There is one for each fold, which never learns from that fold. So every task both
    trains the model and validates it.
    """

    def __init__(self, features: int, encoder: EncoderModule, width: int, depth: int) -> None:
        super().__init__()
        self.standardise = Standardise(features)
        self.encoder = encoder
        self.entry = MemberLinear(encoder.width + features, width)
        self.head = MemberLinear(width, 1)
        self.blocks = nn.Sequential(*(GatedBlock(width) for _ in range(depth)))
        nn.init.zeros_(self.head.weight)  # so that training starts from the analytic estimate

    @property
    def device(self) -> torch.device:
        return self.head.bias.device

    @one_thread()
    def calibrate(self, batch: Batch) -> None:
        """Takes the means and variances of all inputs from a sample of the training data."""
        self.standardise.calibrate(batch["features"])
        self.encoder.calibrate(batch)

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
        """The last hidden states, as `[member, program, width]`."""
        inputs = torch.cat([self.encoder(batch), self.standardise(batch["features"])], 1)
        return self.blocks(self.entry(inputs.expand(FOLDS, -1, -1)))

    def forward(self, batch: Batch) -> Tensor:
        """The log corrections, as `[member, program]`."""
        return self.head(self.hidden(batch))[..., 0]

    @torch.inference_mode()
    def infer(self, arrays: Arrays, progress: Progress = silent) -> np.ndarray:
        """The log corrections of any number of programs, as `[member, program]`."""
        corrections = []
        programs = len(arrays["features"])
        for start in range(0, programs, INFERENCE_BATCH):
            end = min(programs, start + INFERENCE_BATCH)
            corrections.append(self(batch_of(arrays, slice(start, end), self.device)))
            progress("Predicting", end, programs)
        return torch.cat(corrections, 1).double().cpu().numpy()


def batch_of(arrays: Arrays, rows: np.ndarray | slice, device: torch.device | str = "cpu") -> Batch:
    return {name: torch.from_numpy(array[rows]).to(device) for name, array in arrays.items()}
