"""What the neural models minimise: the error in log latency, and a listwise ranking loss."""

import numpy as np
import torch
from torch import Tensor

from costmodel.models.ensemble import Ensemble
from costmodel.models.examples import Examples
from costmodel.models.validation import FOLDS

TEMPERATURE = 0.1  # of the ranking loss's softmax, in log time
RANKING_WEIGHT = 0.1  # against 1 for the latency term
QUADRATIC_BELOW = 0.02  # the error in log time under which the latency term is quadratic, and not linear
MASKED_LOGIT = -1e4  # finite, since a list may be masked as a whole


class Objective:
    """A network's loss on lists of examples.

    The examples are copied once to the device that the network is on, so a step sends it nothing but row numbers.
    """

    def __init__(self, network: Ensemble, examples: Examples) -> None:
        device = network.device
        self._network = network
        self._ranked = examples.ranked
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
        measured = self._log_latency[rows].expand_as(predicted)
        return (loss if self._ranked else latency_loss)(predicted, measured, counted)


def loss(predicted: Tensor, measured: Tensor, counted: Tensor) -> Tensor:
    """The loss over the `counted` programs. Times are logarithms, and each list lies along the last axis.

    The ranking term is the KL divergence between softmaxes over each list, so it looks mostly at the fast end. It is
    least where the predictions are right up to a constant, so it never pulls against the latency term, which fixes
    that constant.
    """
    wanted = _log_chance_of_being_fastest(measured, counted)
    given = _log_chance_of_being_fastest(predicted, counted)
    lists = counted.any(-1).sum().clamp(min=1)
    ranking_term = (wanted.exp() * (wanted - given)).sum() / lists
    return RANKING_WEIGHT * ranking_term + latency_loss(predicted, measured, counted)


def latency_loss(predicted: Tensor, measured: Tensor, counted: Tensor) -> Tensor:
    errors = torch.nn.functional.smooth_l1_loss(predicted, measured, reduction="none", beta=QUADRATIC_BELOW)
    return (errors * counted).sum() / counted.sum().clamp(min=1)


def _log_chance_of_being_fastest(log_times: Tensor, counted: Tensor) -> Tensor:
    return torch.log_softmax(torch.where(counted, -log_times / TEMPERATURE, MASKED_LOGIT), -1)
