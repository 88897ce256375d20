"""Encoded programs with their labels, the lists that a step draws from them, and the loss on those lists."""

import hashlib
import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from costmodel.models.layers import Batch, Network
from costmodel.models.structure import Arrays
from costmodel.models.validation import FOLDS

LIST_LENGTH = 16
FAST_POWER = 4  # half of each list is drawn in proportion to (best time / time) ** this
FULL_GROUP = 200  # a task with fewer programs is drawn less often
TEMPERATURE = 0.1  # of the ranking loss, in log time
RANKING_WEIGHT = 0.1
INFERENCE_ROWS = 512


@dataclass
class Examples:
    arrays: Arrays
    log_estimate: np.ndarray
    log_latency: np.ndarray
    fold: np.ndarray
    bounds: np.ndarray  # where each (task, device) starts, and the last ends
    chances: np.ndarray | None = None  # of each being drawn, if not by its size

    def lists(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Rows of programs, each of one task on one device."""
        sizes = np.minimum(np.diff(self.bounds), FULL_GROUP) if self.chances is None else self.chances
        groups = random.choice(len(sizes), (count, 1), p=sizes / sizes.sum())
        rows = np.searchsorted(self._cumulative, groups + random.random((count, LIST_LENGTH)))
        return rows.clip(self.bounds[groups], self.bounds[groups + 1] - 1)

    def error(self, network: Network, rows: np.ndarray, *, held_out: bool = False) -> Tensor:
        """Each member's loss on the programs that it learns from, or on the others."""
        device = network.head.bias.device
        measured, estimate = (
            torch.as_tensor(column[rows], dtype=torch.float32, device=device)
            for column in (self.log_latency, self.log_estimate)
        )
        predicted = network(batch_of(self.arrays, rows.ravel(), device)).view(FOLDS, *rows.shape) + estimate
        counted = (self.fold[rows] == np.arange(FOLDS)[:, None, None]) == held_out
        return loss(predicted, measured.expand_as(predicted), torch.as_tensor(counted, device=device))

    def digest(self) -> str:
        digest = hashlib.sha256()
        for array in (*self.arrays.values(), self.log_latency, self.fold, self.bounds):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    @cached_property
    def _cumulative(self) -> np.ndarray:
        """Group g owns the interval from g to g + 1."""
        chances = []
        for start, end in itertools.pairwise(self.bounds):
            speed = np.exp(FAST_POWER * (self.log_latency[start:end].min() - self.log_latency[start:end]))
            chances.append((speed / speed.sum() + 1 / len(speed)) / 2)
        return np.cumsum(np.concatenate(chances))


def loss(predicted: Tensor, measured: Tensor, counted: Tensor) -> Tensor:
    """Both are log times, with a list along the last axis.

    The ranking term compares softmaxes over each list, so it looks mostly at the fast end. It is least where the
    predictions are right up to a constant, so it never pulls against the latency term, which fixes that constant.
    """
    wanted, given = (torch.log_softmax(torch.where(counted, -t / TEMPERATURE, -1e4), -1) for t in (measured, predicted))
    ranking = (wanted.exp() * (wanted - given)).sum() / counted.any(-1).sum().clamp(min=1)
    errors = torch.nn.functional.smooth_l1_loss(predicted, measured, reduction="none", beta=0.02)
    return RANKING_WEIGHT * ranking + (errors * counted).sum() / counted.sum().clamp(min=1)


def infer(network: Network, arrays: Arrays) -> np.ndarray:
    """A row for each member."""
    count, device = len(arrays["features"]), network.head.bias.device
    with torch.inference_mode():
        starts = range(0, count, INFERENCE_ROWS)
        parts = [network(batch_of(arrays, slice(at, at + INFERENCE_ROWS), device)) for at in starts]
    return torch.cat(parts, 1).double().cpu().numpy()


def batch_of(arrays: Arrays, rows: np.ndarray | slice, device: torch.device | str = "cpu") -> Batch:
    return {name: torch.from_numpy(array[rows]).to(device) for name, array in arrays.items()}
