"""How good predictions are."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from costmodel.data.groups import Group
from costmodel.models.interface import CostModel, ModelError
from costmodel.models.novelty import checked_prediction

TOP_KS = (1, 5, 16)


@dataclass(frozen=True)
class Scored:
    group: Group
    predicted_us: np.ndarray
    interval_us: np.ndarray | None = None  # its low ends, then its high ones

    @classmethod
    def of(cls, model: CostModel, group: Group) -> "Scored":
        predicted_us = checked_prediction(model, group.task, group.device, group.schedules)
        if not (np.isfinite(predicted_us) & (predicted_us > 0)).all():
            raise ModelError(f"{model.kind} predicts times for {group.task.name} that are not positive and finite")
        interval_us = model.interval(group.schedules, predicted_us)
        return cls(group, predicted_us, None if np.isnan(interval_us).any() else interval_us)

    @property
    def errors(self) -> np.ndarray:
        return np.abs(self.predicted_us / self.group.latency_us - 1)

    @property
    def covered(self) -> np.ndarray:
        if self.interval_us is None:
            return np.empty(0, bool)
        return (self.interval_us[0] <= self.group.latency_us) & (self.group.latency_us <= self.interval_us[1])

    def picks(self, k: int) -> np.ndarray:
        """Ties are broken at random, and never by the records' order."""
        shuffled = np.random.default_rng(0).permutation(len(self.predicted_us))
        return shuffled[np.argsort(self.predicted_us[shuffled], kind="stable")[:k]]

    def picked_us(self, k: int) -> float:
        return float(self.group.latency_us[self.picks(k)].min())

    def random_us(self, k: int) -> float:
        """The expected best time among k picks at random."""
        times = np.sort(self.group.latency_us)
        left = len(times) - np.arange(len(times))
        first_here = np.minimum(1, k / left)  # the chance that this one is picked, if no faster one was
        return float((times * first_here * np.cumprod([1, *(1 - first_here[:-1])])).sum())

    def rank_correlation(self) -> float:
        ranks = pd.DataFrame({"predicted": self.predicted_us, "measured": self.group.latency_us}).rank()
        return float(ranks.corr().iloc[0, 1])


def top_k(scored: Sequence[Scored], picked_us: Callable[[Scored], float]) -> float:
    """TenSet's score: for each network on each device, its tasks' best total time over the picked total; then the mean.

    A task that belongs to no network counts as a network of its own.
    """
    totals: dict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.zeros(2))
    for item in scored:
        for network in item.group.networks or (item.group.task.name,):
            totals[item.group.device.name, network] += item.group.latency_us.min(), picked_us(item)
    return float(np.mean([best / picked for best, picked in totals.values()]))


def summarise(scored: Sequence[Scored]) -> dict[str, float | None]:
    correlations = [value for item in scored if np.isfinite(value := item.rank_correlation())]
    covered = np.concatenate([item.covered for item in scored])
    return {
        **{f"top_{k}": top_k(scored, partial(Scored.picked_us, k=k)) for k in TOP_KS},
        **{f"random_top_{k}": top_k(scored, partial(Scored.random_us, k=k)) for k in TOP_KS},
        "latency_error": float(np.concatenate([item.errors for item in scored]).mean()),
        "rank_correlation": float(np.mean(correlations)) if correlations else None,
        "coverage": float(covered.mean()) if len(covered) else None,
        "tasks": len({item.group.task.name for item in scored}),
        "programs": sum(len(item.predicted_us) for item in scored),
    }
