"""Gaussian processes that choose what to measure next. In all of them, a lower value is better."""

import itertools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

Covariance = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of two arrays of feature rows

MIN_SPREAD = 1e-9  # keeps a division by a standard deviation finite


class Hyperparameters(NamedTuple):
    spread: float  # the standard deviation of a cost model's errors, in log time
    length_scale: float  # the distance between features over which those errors stay alike
    noise: float  # the standard deviation of a timing, in log time


# For `residual_posterior`, with the usual ones first. Chosen by replay of the H100's training tasks.
HYPERPARAMETERS = tuple(
    itertools.starmap(Hyperparameters, itertools.product((0.15, 0.4, 1.0), (1.4, 0.7, 2.8), (0.02, 0.06)))
)
MIN_OBSERVATIONS_TO_CHOOSE = 3
OFFSET_VARIANCE = 25.0  # an error shared by all programs may be any size, and changes no ranking

# For `RelevanceProcess`.
LOG_PRIOR_SPREAD = 1.3  # the standard deviation of the prior on each logarithm that is learned
PRIOR_NOISE_VARIANCE = 0.03
PROBLEM_VARIANCE = 0.5  # of the offset that the values of one problem share
MIN_OBSERVATIONS_TO_FIT = 5
REFIT_GROWTH = 1.15  # fitting costs most, so it waits until there are this many times the observations
FIT_STEPS = 12
FIRST_STEP_SIZE = 0.25
STEP_GROWTH = 1.1
STEP_SHRINKAGE = 0.5


def one_blas_thread() -> AbstractContextManager[object]:
    """Threads would gain nothing on matrices this small, and would still be spinning when the next timing starts."""
    return _thread_pools().limit(limits=1, user_api="blas")


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()  # finding them takes milliseconds, since it reads through every loaded library


class Posterior:
    """The `mean` and `variance` of each row of the `pool`, given the `values` that were seen at the `observed` rows."""

    def __init__(
        self, covariance: Covariance, noise: float, observed: np.ndarray, values: np.ndarray, pool: np.ndarray
    ) -> None:
        self._covariance = covariance
        self._noise = noise
        self._pool = pool
        cholesky = np.linalg.cholesky(covariance(observed, observed) + noise**2 * np.eye(len(observed)))
        whitening = np.linalg.inv(cholesky)
        self._explained = whitening @ covariance(observed, pool)  # a row for each observation
        prior_variance = covariance(pool[:1], pool[:1]).sum()
        self.mean = self._explained.T @ (whitening @ values)
        self.variance = np.maximum(prior_variance - (self._explained**2).sum(0), 0)

    def most_promising(self, count: int, optimism: float) -> list[int]:
        """Picks rows of the pool by their mean less `optimism` standard deviations: the lower confidence bound.

        Each pick lowers its neighbours' variance as if it had been measured, so that a batch is varied.
        """
        explained = self._explained
        variance = self.variance
        picks: list[int] = []
        for _ in range(min(count, len(self._pool))):
            if picks:
                last = picks[-1]
                shared = self._covariance(self._pool[[last]], self._pool)[0] - explained[:, last] @ explained
                explained = np.vstack([explained, shared / np.sqrt(variance[last] + self._noise**2)])
                variance = np.maximum(variance - explained[-1] ** 2, 0)
            bound = self.mean - optimism * np.sqrt(variance)
            bound[picks] = np.inf
            picks.append(int(np.argmin(bound)))
        return picks

    def expected_improvement(self, best: float) -> float:
        """By how much one more measurement should lower the best value."""
        (pick,) = self.most_promising(1, optimism=1.0)
        spread = math.sqrt(self.variance[pick]) + MIN_SPREAD
        z = (best - self.mean[pick]) / spread
        normal_cdf = math.erfc(-z / math.sqrt(2)) / 2
        normal_pdf = math.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        return spread * (z * normal_cdf + normal_pdf)


def residual_posterior(observed: np.ndarray, errors: np.ndarray, pool: np.ndarray) -> Posterior:
    """Of a cost model's errors in log time, over standardised plan features that all count alike.

    It suits few observations, since it only chooses the likeliest of a few fixed hyperparameters.
    """
    offset = errors.mean() if len(errors) else 0
    chosen = HYPERPARAMETERS[0]
    if len(errors) >= MIN_OBSERVATIONS_TO_CHOOSE:
        loss = partial(_negative_log_likelihood, squared_distances(observed, observed), errors - offset)
        chosen = min(HYPERPARAMETERS, key=loss)

    def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return _error_covariance(squared_distances(a, b), chosen)

    posterior = Posterior(covariance, chosen.noise, observed, errors - offset, pool)
    posterior.mean += offset
    return posterior


def _error_covariance(squared: np.ndarray, hyperparameters: Hyperparameters) -> np.ndarray:
    return OFFSET_VARIANCE + hyperparameters.spread**2 * matern(squared / hyperparameters.length_scale**2)


def _negative_log_likelihood(squared: np.ndarray, errors: np.ndarray, hyperparameters: Hyperparameters) -> float:
    covariance = _error_covariance(squared, hyperparameters) + hyperparameters.noise**2 * np.eye(len(errors))
    cholesky = np.linalg.cholesky(covariance)
    return float((np.linalg.solve(cholesky, errors) ** 2).sum() / 2 + np.log(cholesky.diagonal()).sum())


class RelevanceProcess:
    """Learns from its data how much each group of features matters: automatic relevance determination.

    Column 0 of the features numbers the problem that a row belongs to. `groups` gives each further column's group, and
    `weights` each group's prior share of the `total` relevance.
    """

    def __init__(self, groups: np.ndarray, weights: np.ndarray, total: float = 1) -> None:
        self._groups = groups
        # The logarithms of each group's relevance, then of the signal's variance, then of the noise's.
        self._prior_logs = np.log([*(total * weights / weights.sum()), 1.0, PRIOR_NOISE_VARIANCE])
        self._logs = self._prior_logs.copy()
        self._next_fit: float = MIN_OBSERVATIONS_TO_FIT

    def posterior(self, observed: np.ndarray, values: np.ndarray, pool: np.ndarray, count: int) -> Posterior:
        """`count` is the number of all observations so far, of which `observed` may be a sample."""
        centre = values.mean()
        spread = values.std() + MIN_SPREAD
        if count >= self._next_fit:
            self._fit(observed, (values - centre) / spread)
            self._next_fit = REFIT_GROWTH * count
        noise = spread * float(np.exp(self._logs[-1] / 2))
        posterior = Posterior(lambda a, b: spread**2 * self._covariance(a, b), noise, observed, values - centre, pool)
        posterior.mean += centre
        return posterior

    def scaled(self, rows: np.ndarray) -> np.ndarray:
        """The features, each stretched by its relevance, and without the problem's number."""
        return rows[:, 1:] * np.exp(self._logs[self._groups] / 2)

    def _covariance(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        correlation = matern(squared_distances(self.scaled(a), self.scaled(b)))
        same_problem = a[:, :1] == b[:, 0]
        return np.exp(self._logs[-2]) * correlation + np.where(same_problem, PROBLEM_VARIANCE, 0)

    def _fit(self, observed: np.ndarray, values: np.ndarray) -> None:
        """Climbs the marginal likelihood times the prior, by Rprop: a step shrinks when its gradient changes sign."""
        steps = np.full(len(self._logs), FIRST_STEP_SIZE)
        last_direction = np.zeros(len(self._logs))
        for _ in range(FIT_STEPS):
            prior_gradient = -(self._logs - self._prior_logs) / LOG_PRIOR_SPREAD**2
            direction = np.sign(self._gradient(observed, values) + prior_gradient)
            steps *= np.where(direction * last_direction < 0, STEP_SHRINKAGE, STEP_GROWTH)
            self._logs += steps * direction
            last_direction = direction

    def _gradient(self, observed: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Of the log marginal likelihood, with respect to `_logs`."""
        signal_variance, noise_variance = np.exp(self._logs[-2:])
        scaled = self.scaled(observed)
        squared = squared_distances(scaled, scaled)
        inverse = np.linalg.inv(self._covariance(observed, observed) + noise_variance * np.eye(len(observed)))
        # The chain rule: through each entry of the covariance, each squared distance, each column and each group.
        by_covariance = (np.outer(inverse @ values, inverse @ values) - inverse) / 2
        by_distance = by_covariance * -1.5 * signal_variance * np.exp(-np.sqrt(3 * squared))
        by_column = 2 * (by_distance.sum(1) @ scaled**2 - (scaled * (by_distance @ scaled)).sum(0))
        by_group = np.bincount(self._groups, by_column, len(self._logs) - 2)
        by_signal = signal_variance * (by_covariance * matern(squared)).sum()
        by_noise = noise_variance * np.trace(by_covariance)
        return np.array([*by_group, by_signal, by_noise])


def matern(squared: np.ndarray) -> np.ndarray:
    """The Matérn 3/2 correlation at these squared distances. Performance has cliffs, which a smoother one denies."""
    scaled = np.sqrt(3 * squared)
    return (1 + scaled) * np.exp(-scaled)


def squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Between each row of `a` and each row of `b`."""
    a = a.astype(np.float64)
    b = b.astype(np.float64)
    return np.maximum((a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T, 0)
