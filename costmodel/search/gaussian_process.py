"""Gaussian processes that choose what to measure next."""

import itertools
import math
from collections.abc import Callable

import numpy as np

OFFSET_VARIANCE = 25.0  # an error shared by all programs may be any size, and changes no ranking
# (spread of the model's errors, distance over which they stay alike, timing noise), the usual one first.
# Chosen by replay of the H100's training tasks.
SETTINGS = tuple(itertools.product((0.15, 0.4, 1.0), (1.4, 0.7, 2.8), (0.02, 0.06)))

Covariance = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of two arrays of feature rows


class Posterior:
    """What values seen at `tried` say of the `pool`, where lower is better."""

    def __init__(
        self, covariance: Covariance, noise: float, tried: np.ndarray, values: np.ndarray, pool: np.ndarray
    ) -> None:
        self._covariance, self._noise, self._pool = covariance, noise, pool
        whiten = np.linalg.inv(np.linalg.cholesky(covariance(tried, tried) + noise**2 * np.eye(len(tried))))
        self._known = whiten @ covariance(tried, pool)
        self.mean = self._known.T @ (whiten @ values)
        self.variance = np.maximum(covariance(pool[:1], pool[:1]).sum() - (self._known**2).sum(0), 0)

    def most_promising(self, count: int, optimism: float) -> list[int]:
        """Picks by the lower confidence bound. Each pick lowers the doubt about its neighbours, so batches vary."""
        known, variance = self._known, self.variance
        picks: list[int] = []
        for _ in range(min(count, len(self._pool))):
            if picks:
                last = picks[-1]
                shared = self._covariance(self._pool[[last]], self._pool)[0] - known[:, last] @ known
                known = np.vstack([known, shared / np.sqrt(variance[last] + self._noise**2)])
                variance = np.maximum(variance - known[-1] ** 2, 0)
            bound = self.mean - optimism * np.sqrt(variance)
            bound[picks] = np.inf
            picks.append(int(np.argmin(bound)))
        return picks

    def expected_improvement(self, best: float) -> float:
        """Of one more measurement."""
        (pick,) = self.most_promising(1, 1.0)
        spread = math.sqrt(self.variance[pick]) + 1e-9
        z = (best - self.mean[pick]) / spread
        return spread * (z * math.erfc(-z / math.sqrt(2)) / 2 + math.exp(-z * z / 2) / math.sqrt(2 * math.pi))


def residual_posterior(tried: np.ndarray, errors: np.ndarray, pool: np.ndarray) -> Posterior:
    """Of a cost model's errors in log time, over standardised plan features."""
    offset, distances = errors.mean() if len(errors) else 0, squared_distances(tried, tried)

    def surprise(setting: tuple[float, float, float]) -> float:
        spread, reach, noise = setting
        covariance = OFFSET_VARIANCE + spread**2 * matern(distances / reach**2) + noise**2 * np.eye(len(errors))
        factor = np.linalg.cholesky(covariance)
        return float((np.linalg.solve(factor, errors - offset) ** 2).sum() / 2 + np.log(factor.diagonal()).sum())

    def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return OFFSET_VARIANCE + spread**2 * matern(squared_distances(a, b) / reach**2)

    spread, reach, noise = min(SETTINGS, key=surprise) if len(errors) > 2 else SETTINGS[0]
    posterior = Posterior(covariance, noise, tried, errors - offset, pool)
    posterior.mean += offset
    return posterior


def matern(squared: np.ndarray) -> np.ndarray:
    """Of order 3/2: performance has cliffs, which a smoother kernel would deny."""
    scaled = np.sqrt(3 * squared)
    return (1 + scaled) * np.exp(-scaled)


def squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a, b = a.astype(np.float64), b.astype(np.float64)
    return np.maximum((a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T, 0)


PRIOR_SPREAD = 1.3  # of each logarithm that is learned
USUAL_NOISE = 0.03  # as a variance
CONTEXT_VARIANCE = 0.5  # of the offset that the values of one problem share
STEPS, STEP_SIZE = 12, 0.25


class Relevance:
    """Column 0 of the features numbers the problem that a row belongs to."""

    def __init__(self, groups: np.ndarray, weights: np.ndarray, total: float = 1) -> None:
        """`groups` gives each further column's group, and `weights` how much each group should matter, of `total`."""
        self._groups = groups
        self._usual = np.log([*(total * weights / weights.sum()), 1.0, USUAL_NOISE])
        self._logs, self._fitted_on = self._usual.copy(), 4.0

    def posterior(self, tried: np.ndarray, values: np.ndarray, pool: np.ndarray, count: int) -> Posterior:
        """`count` is how much has been seen. Fitting costs most, so it waits until that has grown."""
        centre, spread = values.mean(), values.std() + 1e-9
        if count >= 1.15 * self._fitted_on:
            self._fit(tried, (values - centre) / spread)
            self._fitted_on = count
        noise = spread * float(np.exp(self._logs[-1] / 2))
        posterior = Posterior(lambda a, b: spread**2 * self._covariance(a, b), noise, tried, values - centre, pool)
        posterior.mean += centre
        return posterior

    def scaled(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, 1:] * np.exp(self._logs[self._groups] / 2)

    def _covariance(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        near = matern(squared_distances(self.scaled(a), self.scaled(b)))
        return np.exp(self._logs[-2]) * near + CONTEXT_VARIANCE * (a[:, :1] == b[:, 0])

    def _fit(self, tried: np.ndarray, values: np.ndarray) -> None:
        """Climbs the marginal likelihood. Each step shrinks when its gradient changes sign."""
        steps, last = np.full(len(self._logs), STEP_SIZE), np.zeros(len(self._logs))
        for _ in range(STEPS):
            direction = np.sign(self._gradient(tried, values) - (self._logs - self._usual) / PRIOR_SPREAD**2)
            steps *= np.where(direction * last < 0, 0.5, 1.1)
            self._logs += steps * direction
            last = direction

    def _gradient(self, tried: np.ndarray, values: np.ndarray) -> np.ndarray:
        scaled, (variance, noise) = self.scaled(tried), np.exp(self._logs[-2:])
        squared = squared_distances(scaled, scaled)
        inverse = np.linalg.inv(self._covariance(tried, tried) + noise * np.eye(len(tried)))
        pull = (np.outer(inverse @ values, inverse @ values) - inverse) / 2
        slope = pull * -1.5 * variance * np.exp(-np.sqrt(3 * squared))
        by_column = 2 * (slope.sum(1) @ scaled**2 - (scaled * (slope @ scaled)).sum(0))
        by_group = np.bincount(self._groups, by_column, len(self._logs) - 2)
        return np.array([*by_group, variance * (pull * matern(squared)).sum(), noise * np.trace(pull)])
