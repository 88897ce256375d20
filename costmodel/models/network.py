"""What the trainer and the transfer methods need of a neural model's network, and inference with it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from collectors.progress import Progress, silent
from costmodel.models.encoder import Batch
from costmodel.models.structure import Arrays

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


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds PyTorch for the block, and leaves the caller's random numbers where they were."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        yield


class Network(nn.Module):
    """Its `forward` gives the logarithm of measured over analytic time, as `[member, program]`.

    There is a member for each fold, which never learns from that fold. So every task both trains and validates it.
    """

    loss = "both"  # the name of what it minimises
    identity: tuple[str, ...] = ()  # whatever else, besides its weights' shapes, a checkpoint must agree in

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def calibrate(self, batch: Batch) -> None:
        """Takes the means and variances of all inputs from a sample of the training data."""
        raise NotImplementedError

    def shift(self, log_factor: float) -> None:
        """Adds a number to every output."""
        raise NotImplementedError

    def hidden(self, batch: Batch) -> Tensor:
        """The last hidden states, as `[member, program, width]`."""
        raise NotImplementedError

    @torch.inference_mode()
    def infer(self, arrays: Arrays, progress: Progress = silent) -> np.ndarray:
        """The outputs for any number of programs."""
        outputs = []
        programs = len(arrays["features"])
        for start in range(0, programs, INFERENCE_BATCH):
            end = min(programs, start + INFERENCE_BATCH)
            outputs.append(self(batch_of(arrays, slice(start, end), self.device)))
            progress("Predicting", end, programs)
        return torch.cat(outputs, 1).double().cpu().numpy()


def batch_of(arrays: Arrays, rows: np.ndarray | slice, device: torch.device | str = "cpu") -> Batch:
    return {name: torch.from_numpy(array[rows]).to(device) for name, array in arrays.items()}
