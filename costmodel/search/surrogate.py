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
