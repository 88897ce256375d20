"""Scores of predictions against measurements. docs/models.md defines each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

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
    is_latency: bool = True  # if not, the model only ranks, and `predicted_us` is no time

    @classmethod
    def of(cls, model: CostModel, group: Group) -> "Scored":
        predicted_us = checked_prediction(model, group.task, group.device, group.schedules)
        if not (np.isfinite(predicted_us) & (predicted_us > 0)).all():
            fault = "times that are not positive and finite" if model.predicts_latency else "scores that are not finite"
            raise ModelError(f"for {group.task.name}, {model.kind} gives {fault}")
        interval_us = model.interval(group.schedules, predicted_us)
        return cls(group, predicted_us, None if np.isnan(interval_us).any() else interval_us, model.predicts_latency)

    @property
    def errors(self) -> np.ndarray:
        """The relative error of each prediction. It is empty for a model that only ranks."""
        if not self.is_latency:
            return np.empty(0)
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
        return self._order[:k]

    @cached_property
    def _order(self) -> np.ndarray:
        shuffled = np.random.default_rng(0).permutation(len(self.predicted_us))
        return shuffled[np.argsort(self.predicted_us[shuffled], kind="stable")]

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


def network_weights(groups: Sequence[Group]) -> csr_array:
    """A row for each network on each device, which has its weight for each group.

    A task that belongs to no network counts as a network of its own.
    """
    row_of: dict[tuple[str, str], int] = {}
    rows = []
    columns = []
    weights = []
    for column, group in enumerate(groups):
        for network in group.networks or (group.task.name,):
            rows.append(row_of.setdefault((group.device.name, network), len(row_of)))
            columns.append(column)
            weights.append(float(group.weights.get(network, 1)))
    return csr_array((weights, (rows, columns)))


def top_k(scored: Sequence[Scored], picked_us: Callable[[Scored], float], *, weighted: bool = True) -> float:
    """TenSet's score: a network's best total time over its picked total, averaged over networks and devices.

    A task counts as often as its network runs it, or once if not `weighted`.
    """
    weights = network_weights([item.group for item in scored])
    if not weighted:
        weights = weights.sign()
    best_us = np.array([item.group.latency_us.min() for item in scored])
    return float(np.mean((weights @ best_us) / (weights @ np.array(list(map(picked_us, scored))))))


def summarise(scored: Sequence[Scored]) -> dict[str, float | None]:
    """Every metric over these groups. One that is undefined for them is None."""
    correlations = np.array([item.rank_correlation() for item in scored])
    return {
        **_top_k_scores(scored, "", weighted=True),
        **_top_k_scores(scored, "unweighted_", weighted=False),
        "latency_error": _mean(np.concatenate([item.errors for item in scored])),
        "rank_correlation": _mean(correlations[np.isfinite(correlations)]),
        "coverage": _mean(np.concatenate([item.covered for item in scored])),
        "tasks": len({item.group.task.name for item in scored}),
        "programs": sum(len(item.predicted_us) for item in scored),
    }


def _top_k_scores(scored: Sequence[Scored], prefix: str, weighted: bool) -> dict[str, float]:
    return {
        f"{prefix}{name}_{k}": top_k(scored, partial(picked_us, k=k), weighted=weighted)
        for name, picked_us in (("top", Scored.picked_us), ("random_top", Scored.random_us))
        for k in TOP_KS
    }


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None
