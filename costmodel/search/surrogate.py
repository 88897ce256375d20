"""A Gaussian process on a cost model's errors, in log time."""

import itertools

import numpy as np

OFFSET_VARIANCE = 25.0  # an error shared by all programs may be any size, and changes no ranking
OPTIMISM = 1.5  # standard deviations
# (spread of the model's errors, distance over which they stay alike, timing noise), the usual one first.
# Chosen by replay of the H100's training tasks.
SETTINGS = tuple(itertools.product((0.15, 0.4, 1.0), (1.4, 0.7, 2.8), (0.02, 0.06)))


class Residuals:
    def __init__(self, features: np.ndarray, errors: np.ndarray) -> None:
        self._features, self._errors = features, errors - (errors.mean() if len(errors) else 0)
        self._distances = _squared_distances(features, features)
        self._spread, self._reach, self._noise = min(SETTINGS, key=self._surprise) if len(errors) > 2 else SETTINGS[0]

    def most_promising(self, features: np.ndarray, prior: np.ndarray, count: int) -> list[int]:
        """Picks by the lower confidence bound. Each pick lowers the doubt about its neighbours, so batches vary."""
        factor = np.linalg.cholesky(self._noisy_covariance(self._spread, self._reach, self._noise))
        known = np.linalg.solve(factor, self._covariance(self._features, features))
        mean = prior + known.T @ np.linalg.solve(factor, self._errors)
        variance = OFFSET_VARIANCE + self._spread**2 - (known**2).sum(0)
        picks: list[int] = []
        for _ in range(count):
            bound = mean - OPTIMISM * np.sqrt(np.maximum(variance, 0))
            bound[picks] = np.inf
            picks.append(pick := int(np.argmin(bound)))
            shared = self._covariance(features[pick : pick + 1], features)[0] - known[:, pick] @ known
            known = np.vstack([known, shared / np.sqrt(max(variance[pick], 0) + self._noise**2)])
            variance = variance - known[-1] ** 2
        return picks

    def _covariance(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return _kernel(_squared_distances(a, b), self._spread, self._reach)

    def _noisy_covariance(self, spread: float, reach: float, noise: float) -> np.ndarray:
        return _kernel(self._distances, spread, reach) + noise**2 * np.eye(len(self._errors))

    def _surprise(self, setting: tuple[float, float, float]) -> float:
        """The negative log likelihood of the errors."""
        factor = np.linalg.cholesky(self._noisy_covariance(*setting))
        return float((np.linalg.solve(factor, self._errors) ** 2).sum() / 2 + np.log(factor.diagonal()).sum())


def _kernel(squared_distances: np.ndarray, spread: float, reach: float) -> np.ndarray:
    """Matérn 3/2: performance has cliffs, which a smoother kernel would deny."""
    scaled = np.sqrt(3 * squared_distances) / reach
    return OFFSET_VARIANCE + spread**2 * (1 + scaled) * np.exp(-scaled)


def _squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a, b = a.astype(np.float64), b.astype(np.float64)
    return np.maximum((a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T, 0)
