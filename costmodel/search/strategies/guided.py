"""Bayesian optimisation."""

from collections.abc import Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from costmodel.kernels.schedule import Schedule
from costmodel.search.gaussian_process import Posterior, Relevance, residual_posterior
from costmodel.search.strategies.interface import POOL
from costmodel.search.strategies.ranked import RankedSearch

OPTIMISM = 1.5  # standard deviations
ENOUGH_FOR_RELEVANCE = 32  # measurements, from which it pays to learn which features matter
TRUST_PRIOR = 1.0  # the sum of squares that the evidence against a model must outweigh


class GuidedSearch(RankedSearch):
    """Starts from a cost model's ranking, and learns from each measurement where that model is wrong on this task."""

    def __init__(
        self,
        candidates: Sequence[Schedule],
        predicted_us: np.ndarray,
        features: np.ndarray,
        random: np.random.Generator,
    ) -> None:
        super().__init__(candidates, predicted_us, random)
        varying = _standardised(features)
        self._features, count = np.pad(varying, ((0, 0), (1, 0))), varying.shape[1]  # all of one problem
        self._relevance = Relevance(np.arange(count), np.ones(count), total=count)

    def expected_gain(self) -> float:
        best_us = np.fmin.reduce(list(self._measured.values()), initial=np.inf)
        if not self._untried.any() or np.isinf(best_us):
            return float(self._untried.any())
        with threadpool_limits(1, "blas"):
            pool = self._ranked(np.flatnonzero(self._untried))[:POOL]
            return self._posterior(pool).expected_improvement(np.log(best_us))

    def optimistic_us(self, optimism: float) -> np.ndarray:
        """For every candidate, measured or not: the expected time, less so many standard deviations."""
        with threadpool_limits(1, "blas"):
            posterior = self._posterior(np.arange(len(self._candidates)))
        return np.exp(posterior.mean - optimism * np.sqrt(posterior.variance))

    def _choose(self, untried: np.ndarray, count: int) -> np.ndarray:
        pool = self._ranked(untried)[:POOL]
        # Threads would gain nothing at this size, and would still be spinning when the next timing starts.
        with threadpool_limits(1, "blas"):
            return pool[self._posterior(pool).most_promising(count, OPTIMISM)]

    def _posterior(self, pool: np.ndarray) -> Posterior:
        tried, latencies = self._remembered()
        if np.isnan(latencies).all():
            tried, latencies = tried[:0], latencies[:0]
        # To steer away from its neighbours a failure counts as the slowest time seen. That number goes nowhere else.
        times = np.log(np.nan_to_num(latencies, nan=np.fmax.reduce(latencies, initial=0)))
        prior = self._prior * _trust(self._prior[tried], times)
        evidence = self._features[tried], times - prior[tried], self._features[pool]
        if len(tried) < ENOUGH_FOR_RELEVANCE:
            posterior = residual_posterior(*evidence)
        else:
            posterior = self._relevance.posterior(*evidence, len(self._measured))
        posterior.mean += prior[pool]
        return posterior


def _trust(predicted: np.ndarray, measured: np.ndarray) -> float:
    """The slope of measured on predicted log times, which stays near 1 until they have spread."""
    spread = predicted - predicted.sum() / max(1, len(predicted))
    return float(np.clip((spread @ measured + TRUST_PRIOR) / (spread @ spread + TRUST_PRIOR), 0, 1))


def _standardised(features: np.ndarray) -> np.ndarray:
    """Scaled so that two random candidates lie about 1 apart. A feature that a family lacks takes the mean."""
    centred = np.nan_to_num(features - np.nanmean(features, 0))
    spread = centred.std(0)
    varying = centred[:, spread > 1e-3] / spread[spread > 1e-3]
    return varying / np.sqrt(2 * max(1, varying.shape[1]))
