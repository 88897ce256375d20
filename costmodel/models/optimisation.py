"""The loss and the training loop of the neural models."""

import copy
import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from collectors.progress import Progress
from costmodel.models.interface import ModelError
from costmodel.models.layers import Batch, Network
from costmodel.models.structure import Arrays

LISTS, LIST_LENGTH = 16, 16  # a batch: so many (task, device) pairs, and so many programs of each
FEWEST_STEPS = 20  # in an epoch, however small the dataset
FAST_POWER = 4  # half of each list is drawn in proportion to (best time / time) ** this
TEMPERATURE = 0.1  # of the ranking loss, in log time
RANKING_WEIGHT = 0.2
WEIGHT_DECAY = 0.05
CALIBRATION_ROWS = 50_000
INFERENCE_ROWS = 512


@dataclass
class Examples:
    arrays: Arrays
    log_estimate: np.ndarray
    log_latency: np.ndarray
    bounds: np.ndarray  # where each (task, device) starts, and the last ends

    def spans(self) -> list[slice]:
        return [slice(*pair) for pair in itertools.pairwise(self.bounds)]


def loss(predicted: Tensor, measured: Tensor) -> Tensor:
    """Both are log times, a list to a row.

    The ranking term compares softmaxes over each list, so it looks mostly at the fast end. It is least where the
    predictions are right up to a constant, so it never pulls against the latency term, which fixes that constant.
    """
    wanted, given = (torch.log_softmax(-times / TEMPERATURE, 1) for times in (measured, predicted))
    ranking = (wanted.exp() * (wanted - given)).sum(1).mean()
    return RANKING_WEIGHT * ranking + torch.nn.functional.smooth_l1_loss(predicted, measured, beta=0.02)


def infer(network: Network, arrays: Arrays) -> np.ndarray:
    count, device = len(arrays["features"]), network.head.bias.device
    with torch.inference_mode():
        parts = [
            network(_batch(arrays, slice(at, at + INFERENCE_ROWS), device)) for at in range(0, count, INFERENCE_ROWS)
        ]
    return torch.cat(parts).double().cpu().numpy()


def optimise(
    network: Network,
    train: Examples,
    validation: Examples | None,
    epochs: int,
    learning_rate: float,
    seed: int,
    progress: Progress,
) -> int:
    """Leaves the network on the CPU with the weights of its best epoch, or of its last, and returns that epoch."""
    random, count = np.random.default_rng(seed), len(train.log_latency)
    sample = random.permutation(count)[:CALIBRATION_ROWS]
    network.calibrate(
        _batch(train.arrays, sample, torch.device("cpu")), float(np.median(train.log_latency - train.log_estimate))
    )
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    network.to(device)
    steps = max(FEWEST_STEPS, count // (LISTS * LIST_LENGTH))
    matrices, vectors = ([p for p in network.parameters() if (p.ndim > 1) == wide] for wide in (True, False))
    optimiser = torch.optim.AdamW(
        [{"params": matrices, "weight_decay": WEIGHT_DECAY}, {"params": vectors, "weight_decay": 0}],
        betas=(0.9, 0.98),
        fused=True,
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, learning_rate, epochs * steps, pct_start=0.1, cycle_momentum=False
    )
    draw = _ListSampler(train, random)
    best_score, best_epoch, best_weights = np.inf, epochs, None
    for epoch in range(1, epochs + 1):
        for step in range(steps):
            rows = draw.lists()
            measured, estimate = (
                torch.as_tensor(a[rows], dtype=torch.float32, device=device)
                for a in (train.log_latency, train.log_estimate)
            )
            error = loss(network(_batch(train.arrays, rows.ravel(), device)).view(rows.shape) + estimate, measured)
            optimiser.zero_grad()
            error.backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
            optimiser.step()
            schedule.step()
            progress("Training", (epoch - 1) * steps + step + 1, epochs * steps)
        if not error.isfinite():
            raise ModelError(f"training diverged in epoch {epoch}; lower learning_rate from {learning_rate}")
        if validation and (score := _validation_score(network, validation)) < best_score:
            best_score, best_epoch, best_weights = score, epoch, copy.deepcopy(network.state_dict())
    if best_weights:
        network.load_state_dict(best_weights)
    network.cpu()
    return best_epoch


class _ListSampler:
    def __init__(self, examples: Examples, random: np.random.Generator) -> None:
        self._random, self._bounds = random, examples.bounds
        chances = []
        for span in examples.spans():
            speed = np.exp(FAST_POWER * (examples.log_latency[span].min() - examples.log_latency[span]))
            chances.append((speed / speed.sum() + 1 / len(speed)) / 2)
        self._cumulative = np.cumsum(np.concatenate(chances))  # group g owns the interval from g to g + 1

    def lists(self) -> np.ndarray:
        groups = self._random.integers(len(self._bounds) - 1, size=(LISTS, 1))
        rows = np.searchsorted(self._cumulative, groups + self._random.random((LISTS, LIST_LENGTH)))
        return rows.clip(self._bounds[groups], self._bounds[groups + 1] - 1)


def _validation_score(network: Network, validation: Examples) -> float:
    """The latency error, plus how much slower than the best the first few picks are."""
    predicted, measured = infer(network, validation.arrays) + validation.log_estimate, validation.log_latency
    regret = [
        measured[span][np.argsort(predicted[span])[:5]].mean() - measured[span].min() for span in validation.spans()
    ]
    return float(np.abs(predicted - measured).mean() + np.mean(regret))


def _batch(arrays: Arrays, rows: np.ndarray | slice, device: torch.device) -> Batch:
    return {name: torch.from_numpy(array[rows]).to(device) for name, array in arrays.items()}
