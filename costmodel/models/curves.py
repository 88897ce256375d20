"""What a training run tells of itself as it goes."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, kw_only=True)
class CurvePoint:
    """The state after an epoch, or after some trees. Without validation tasks there is only the loss."""

    unit: str  # "epoch" or "trees"
    done: int
    total: int
    loss: float
    validation_loss: float | None = None
    validation_top_1: float | None = None  # the mean over tasks of the best time over that of the first pick


Watch = Callable[[CurvePoint], None]


def mean_top_1(log_predicted: np.ndarray, log_latency: np.ndarray, bounds: np.ndarray) -> float:
    """`bounds` has the row at which each task starts, and then the number of rows."""
    log_ratios = [
        log_latency[start:end].min() - log_latency[start + log_predicted[start:end].argmin()]
        for start, end in itertools.pairwise(bounds)
    ]
    return float(np.exp(log_ratios).mean())
