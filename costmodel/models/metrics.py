"""Scores of predictions against measurements. docs/models.md defines each."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from costmodel.data.groups import Group
from costmodel.models.errors import ModelError
from costmodel.models.interface import CostModel
from costmodel.models.novelty import checked_prediction

TOP_KS = (1, 5, 16)


@dataclass(frozen=True)
class Scored:
    """A group's measurements beside a model's predictions of them."""

    group: Group
    predicted_us: np.ndarray
    interval_us: np.ndarray | None = None  # a row of low ends and a row of high ends

    @classmethod
    def of(cls, model: CostModel, group: Group) -> "Scored":
        predicted_us = checked_prediction(model, group.task, group.device, group.schedules)
        if not (np.isfinite(predicted_us) & (predicted_us > 0)).all():
            raise ModelError(f"{model.kind} predicts times for {group.task.name} that are not positive and finite")
        interval_us = model.interval(group.schedules, predicted_us)
        return cls(group, predicted_us, None if np.isnan(interval_us).any() else interval_us)

    @property
    def errors(self) -> np.ndarray:
        """The relative error of each prediction."""
        return np.abs(self.predicted_us / self.group.latency_us - 1)

    @property
    def covered(self) -> np.ndarray:
        """Whether each measurement lies in its interval. It is empty for a model that has no intervals."""
        if self.interval_us is None:
            return np.empty(0, bool)
        low_us, high_us = self.interval_us
        return (low_us <= self.group.latency_us) & (self.group.latency_us <= high_us)

    def picks(self, k: int) -> np.ndarray:
        """The rows of the k lowest predictions. Ties are broken at random, and never by the records' order."""
        shuffled = np.random.default_rng(0).permutation(len(self.predicted_us))
        return shuffled[np.argsort(self.predicted_us[shuffled], kind="stable")[:k]]

    def picked_us(self, k: int) -> float:
        """The best measured time among the model's first k picks."""
        return float(self.group.latency_us[self.picks(k)].min())

    def random_us(self, k: int) -> float:
        """The expected best time among k picks at random."""
        times_us = np.sort(self.group.latency_us)
        remaining = len(times_us) - np.arange(len(times_us))
        picked_if_no_faster_was = np.minimum(1, k / remaining)
        no_faster_was_picked = np.cumprod([1, *(1 - picked_if_no_faster_was[:-1])])
        return float((times_us * picked_if_no_faster_was * no_faster_was_picked).sum())

    def rank_correlation(self) -> float:
        """Spearman's. It is NaN where the predictions or the measurements are all equal."""
        ranks = pd.DataFrame({"predicted": self.predicted_us, "measured": self.group.latency_us}).rank()
        return float(ranks.corr().iloc[0, 1])


def top_k(scored: Sequence[Scored], picked_us: Callable[[Scored], float]) -> float:
    """TenSet's score: a network's best total time over its picked total, averaged over networks and devices.

    A task that belongs to no network counts as a network of its own.
    """
    best_total_us: dict[tuple[str, str], float] = defaultdict(float)
    picked_total_us: dict[tuple[str, str], float] = defaultdict(float)
    for item in scored:
        group = item.group
        for network in group.networks or (group.task.name,):
            best_total_us[group.device.name, network] += group.latency_us.min()
            picked_total_us[group.device.name, network] += picked_us(item)
    return float(np.mean([best_total_us[key] / picked_total_us[key] for key in best_total_us]))


def summarise(scored: Sequence[Scored]) -> dict[str, float | None]:
    """Every metric over these groups. One that is undefined for them is None."""
    correlations = np.array([item.rank_correlation() for item in scored])
    correlations = correlations[np.isfinite(correlations)]
    covered = np.concatenate([item.covered for item in scored])
    return {
        **{f"top_{k}": top_k(scored, partial(Scored.picked_us, k=k)) for k in TOP_KS},
        **{f"random_top_{k}": top_k(scored, partial(Scored.random_us, k=k)) for k in TOP_KS},
        "latency_error": float(np.concatenate([item.errors for item in scored]).mean()),
        "rank_correlation": float(correlations.mean()) if len(correlations) else None,
        "coverage": float(covered.mean()) if len(covered) else None,
        "tasks": len({item.group.task.name for item in scored}),
        "programs": sum(len(item.predicted_us) for item in scored),
    }
