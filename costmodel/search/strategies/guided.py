"""The default strategy: Bayesian optimisation, with a cost model as its prior."""

from collections.abc import Sequence

import numpy as np

from costmodel.kernels.schedule import Schedule
from costmodel.search.gaussian_process import Posterior, RelevanceProcess, one_blas_thread, residual_posterior
from costmodel.search.strategies.interface import MAX_POOL
from costmodel.search.strategies.listed import ListedSearch, lowest_first

OPTIMISM = 1.5  # standard deviations
MIN_OBSERVATIONS_FOR_RELEVANCE = 32  # from which it pays to learn which features matter
TRUST_PRIOR = 1.0  # the sum of squares that the evidence against a model must outweigh
MIN_FEATURE_SPREAD = 1e-3  # a feature with a smaller standard deviation counts as constant


class GuidedSearch(ListedSearch):
    """Starts from a cost model's ranking, and learns from each measurement where that model is wrong on this task.

    `features` has a row of plan features for each candidate. A Gaussian process over them models its log errors.
    """

    def __init__(
        self,
        candidates: Sequence[Schedule],
        predicted_us: np.ndarray,
        features: np.ndarray,
        random: np.random.Generator,
    ) -> None:
        super().__init__(candidates, random)
        self._log_predicted = np.log(predicted_us)
        varying = _standardised(features)
        count = varying.shape[1]
        self._features = np.pad(varying, ((0, 0), (1, 0)))  # the first column numbers the problem, and there is one
        self._process = RelevanceProcess(groups=np.arange(count), weights=np.ones(count), total=count)

    def expected_gain(self) -> float:
        if not self._untried.any():
            return 0.0
        best_us = np.fmin.reduce(list(self._measured_us.values()), initial=np.inf)
        if np.isinf(best_us):
            return 1.0
        with one_blas_thread():
            pool = self._pool(np.flatnonzero(self._untried))
            return self._posterior(pool).expected_improvement(np.log(best_us))

    def optimistic_us(self, optimism: float) -> np.ndarray:
        """For every candidate, measured or not: the expected time, less so many standard deviations."""
        with one_blas_thread():
            posterior = self._posterior(np.arange(len(self._candidates)))
        return np.exp(posterior.mean - optimism * np.sqrt(posterior.variance))

    def _choose(self, untried: np.ndarray, count: int) -> np.ndarray:
        pool = self._pool(untried)
        with one_blas_thread():
            return pool[self._posterior(pool).most_promising(count, OPTIMISM)]

    def _pool(self, untried: np.ndarray) -> np.ndarray:
        return lowest_first(untried, self._log_predicted)[:MAX_POOL]

    def _posterior(self, pool: np.ndarray) -> Posterior:
        """Of the log times of the pool's candidates."""
        tried, latencies_us = self._observations()
        if np.isnan(latencies_us).all():
            tried = tried[:0]
            latencies_us = latencies_us[:0]
        # To steer away from its neighbours a failure counts as the slowest time seen. That number goes nowhere else.
        slowest_us = np.fmax.reduce(latencies_us, initial=0)
        log_times = np.log(np.nan_to_num(latencies_us, nan=slowest_us))
        prior = self._log_predicted * _trust(self._log_predicted[tried], log_times)
        errors = log_times - prior[tried]
        observed = self._features[tried]
        if len(tried) < MIN_OBSERVATIONS_FOR_RELEVANCE:
            posterior = residual_posterior(observed, errors, self._features[pool])
        else:
            posterior = self._process.posterior(observed, errors, self._features[pool], len(self._measured_us))
        posterior.mean += prior[pool]
        return posterior


def _trust(predicted: np.ndarray, measured: np.ndarray) -> float:
    """The slope of measured on predicted log times, from 0 to 1. It stays near 1 until the predictions have spread."""
    centred = predicted - predicted.sum() / max(1, len(predicted))
    slope = (centred @ measured + TRUST_PRIOR) / (centred @ centred + TRUST_PRIOR)
    return float(np.clip(slope, 0, 1))


def _standardised(features: np.ndarray) -> np.ndarray:
    """Scaled so that two random candidates lie about 1 apart. A feature that a family lacks takes the mean."""
    centred = np.nan_to_num(features - np.nanmean(features, 0))
    spread = centred.std(0)
    varies = spread > MIN_FEATURE_SPREAD
    varying = centred[:, varies] / spread[varies]
    return varying / np.sqrt(2 * max(1, varying.shape[1]))
