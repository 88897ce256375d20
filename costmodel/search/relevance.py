"""A Gaussian process that learns from its data how much each group of features matters."""

import numpy as np

from costmodel.search.surrogate import Posterior, matern, squared_distances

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
