"""Bayesian optimisation among programs of which only the knobs are known, as other tuners' are."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from costmodel.kernels.schedule import Schedule
from costmodel.search.gaussian_process import Posterior, RelevanceProcess, one_blas_thread, squared_distances
from costmodel.search.strategies.interface import MAX_OBSERVATIONS, MAX_POOL, Latencies
from costmodel.search.strategies.knob_features import Hints, feature_groups
from costmodel.search.strategies.listed import ListedSearch, lowest_first

MIN_OBSERVATIONS = 4  # before the Gaussian process chooses
OPTIMISM = 3.0  # standard deviations
SPEED_EXPONENT = 2  # the power of relative speed that is modelled
PREDICTION_RIDGE = 0.3  # draws the blend of the predictions toward their plain mean
NEIGHBOURED_LEADERS = 3  # half of a large space's pool lies nearest to so many of the fastest programs


@dataclass(frozen=True)
class RelatedTimings:
    """What was measured on another problem, with the same knobs."""

    schedules: Sequence[Schedule]
    latencies_us: Latencies
    hints: Hints = field(default_factory=dict)
    predictions_us: Sequence[np.ndarray] = ()  # as many as the search itself has


class KnobSearch(ListedSearch):
    """Models a score of each program over features of its knobs, and learns which of those matter.

    Args:
        hints: Further features, each with a value for every candidate.
        related: Timings of other problems, the most similar first, since only so many are used.
        predictions_us: Each is a time for every candidate, such as a model predicts for some other device. They are
            blended to fit the measurements.
    """

    def __init__(
        self,
        candidates: Sequence[Schedule],
        random: np.random.Generator,
        hints: Hints | None = None,
        related: Iterable[RelatedTimings] = (),
        predictions_us: Sequence[np.ndarray] = (),
    ) -> None:
        super().__init__(candidates, random)
        self._predicted = _predicted_scores(predictions_us, len(candidates))
        hints = _with_predictions(hints or {}, self._predicted)

        # The features have a row for each candidate, and then for each related timing.
        schedules = list(candidates)
        problem_numbers = [0] * len(candidates)
        self._related_errors = np.empty(0)  # their scores, less what was predicted
        for number, other in enumerate(_first_few(related), 1):
            schedules += other.schedules
            problem_numbers += [number] * len(other.schedules)
            predicted = _predicted_scores(other.predictions_us, len(other.schedules))
            expected = predicted.mean(1) if predicted.size else 0
            errors = _scores(np.array(other.latencies_us, float)) - expected
            self._related_errors = np.append(self._related_errors, errors)
            other_hints = _with_predictions(other.hints, predicted)
            missing = np.zeros(len(other.schedules))
            hints = {name: np.append(values, other_hints.get(name, missing)) for name, values in hints.items()}
        groups = feature_groups(schedules, hints)
        self._features = np.column_stack([problem_numbers, *(group.columns for group in groups)])
        self._process = RelevanceProcess(
            groups=np.repeat(np.arange(len(groups)), [group.columns.shape[1] for group in groups]),
            weights=np.array([group.weight for group in groups]),
        )

    @property
    def _observation_count(self) -> int:
        return len(self._measured_us) + len(self._related_errors)

    def _choose(self, untried: np.ndarray, count: int) -> np.ndarray:
        if self._predicted.size:
            untried = lowest_first(untried, self._predicted.mean(1))
        if self._observation_count < MIN_OBSERVATIONS:
            return self._favourites_in_turn(untried, count) if self._predicted.size else untried[:count]
        with one_blas_thread():
            pool = self._pool(untried)
            return pool[self._posterior(pool).most_promising(count, OPTIMISM)]

    def _favourites_in_turn(self, untried: np.ndarray, count: int) -> np.ndarray:
        """Each prediction's favourite, then each one's second. The turns go on from where the last batch ended."""
        favourites = self._predicted[untried].argsort(0, kind="stable")[:count]
        in_turn = np.roll(favourites, -self._given_count, axis=1).ravel()
        return untried[pd.unique(in_turn)[:count]]

    def _pool(self, untried: np.ndarray) -> np.ndarray:
        tried, _ = self._observations()
        if len(untried) <= MAX_POOL or not len(tried):
            return untried[:MAX_POOL]
        leaders = self._process.scaled(self._features[tried[:NEIGHBOURED_LEADERS]])
        distances = squared_distances(self._process.scaled(self._features[untried]), leaders).min(1)
        half = MAX_POOL // 2
        return np.union1d(untried[np.argsort(distances)[:half]], untried[:half])

    def _posterior(self, pool: np.ndarray) -> Posterior:
        """Of the scores of the pool's candidates."""
        tried, latencies_us = self._observations()
        scores = _scores(latencies_us)
        expected = self._blended_prediction(tried, scores)
        rows = np.concatenate([tried, np.arange(len(self._candidates), len(self._features))])
        values = np.concatenate([scores - expected[tried], self._related_errors])
        posterior = self._process.posterior(self._features[rows], values, self._features[pool], self._observation_count)
        posterior.mean += expected[pool]
        return posterior

    def _blended_prediction(self, tried: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Each candidate's score, by a ridge regression of the measured scores on the predicted ones."""
        count = self._predicted.shape[1]
        if not count:
            return np.zeros(len(self._candidates))
        if not len(tried):
            return self._predicted.mean(1)
        centred = self._predicted[tried] - self._predicted[tried].mean(0)
        gram = centred.T @ centred + PREDICTION_RIDGE * np.eye(count)
        shares = np.linalg.solve(gram, centred.T @ scores + PREDICTION_RIDGE / count)
        return self._predicted @ shares.clip(0)


def _first_few(related: Iterable[RelatedTimings]) -> list[RelatedTimings]:
    taken: list[RelatedTimings] = []
    for other in related:
        if sum(len(earlier.schedules) for earlier in taken) >= MAX_OBSERVATIONS:
            break
        taken.append(other)
    return taken


def _predicted_scores(predictions_us: Sequence[np.ndarray], count: int) -> np.ndarray:
    """A row for each of so many programs, and a column for each prediction."""
    return np.array([_scores(times_us) for times_us in predictions_us]).reshape(-1, count).T


def _with_predictions(hints: Hints, predicted: np.ndarray) -> Hints:
    return {**hints, **{f"prediction{index}": column for index, column in enumerate(predicted.T)}}


def _scores(latencies_us: np.ndarray) -> np.ndarray:
    """From -1 for the fastest to 0 for a failure. They follow speed, so how slow the slow ones are hardly counts."""
    speeds = np.fmin.reduce(latencies_us, initial=np.inf) / latencies_us
    return -(np.nan_to_num(speeds) ** SPEED_EXPONENT)
