"""A network's loss on the lists of programs that a training step draws."""

import numpy as np
import torch
from torch import Tensor

from costmodel.models.examples import Examples
from costmodel.models.losses import LOSSES, latency_loss
from costmodel.models.network import Network
from costmodel.models.validation import FOLDS


class Objective:
    """The examples are copied once to the device that the network is on, so a step sends it only row numbers."""

    def __init__(self, network: Network, examples: Examples) -> None:
        device = network.device
        self._network = network
        self._loss = LOSSES[network.loss] if examples.ranked else latency_loss
        self._inputs = {name: torch.as_tensor(array, device=device) for name, array in examples.arrays.items()}
        self._log_latency = torch.as_tensor(examples.log_latency, dtype=torch.float32, device=device)
        self._log_estimate = torch.as_tensor(examples.log_estimate, dtype=torch.float32, device=device)
        self._fold = torch.as_tensor(examples.fold, device=device)
        self._members = torch.arange(FOLDS, device=device).view(FOLDS, 1, 1)

    def __call__(self, lists: np.ndarray, *, held_out: bool = False) -> Tensor:
        """The loss of each member on the programs that it learns from, or with `held_out` on its own fold."""
        rows = torch.as_tensor(lists, device=self._network.device)
        batch = {name: tensor.index_select(0, rows.flatten()) for name, tensor in self._inputs.items()}
        predicted = self._network(batch).view(FOLDS, *rows.shape) + self._log_estimate[rows]
        in_own_fold = self._fold[rows] == self._members
        counted = in_own_fold if held_out else ~in_own_fold
        return self._loss(predicted, self._log_latency[rows].expand_as(predicted), counted)
