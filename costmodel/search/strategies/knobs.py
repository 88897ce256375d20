"""Search among programs of which only the knobs are known, as other tuners' are."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from costmodel.kernels.schedule import Schedule
from costmodel.search.gaussian_process import Posterior, Relevance, squared_distances
from costmodel.search.strategies.interface import POOL, REMEMBERED, Latencies
from costmodel.search.strategies.random_search import ListedSearch

FIRST_DRAWS = 4
OPTIMISM = 3.0  # standard deviations
SHARPNESS = 2  # the power of relative speed that is modelled
ADVICE_PRIOR = 0.3
MOST_LEVELS = 32  # a knob with more values gets no indicator for each
MOST_PAIRED = 8
WEIGHTS = {"size": 1.0, "level": 0.5, "power": 0.5, "pair": 0.15, "hint": 2.0}

Hints = Mapping[str, np.ndarray]  # more that is known of each program, such as its grid or its problem's sizes


@dataclass(frozen=True)
class Lesson:
    """What was measured on another problem, with the same knobs."""

    schedules: Sequence[Schedule]
    latencies: Latencies
    hints: Hints = field(default_factory=dict)


class KnobSearch(ListedSearch):
    def __init__(
        self,
        candidates: Sequence[Schedule],
        random: np.random.Generator,
        hints: Hints | None = None,
        lessons: Sequence[Lesson] = (),
        advice_us: Sequence[np.ndarray] = (),
    ) -> None:
        """The most telling lessons come first, since only so many of their timings are used.

        Each piece of advice is a time for every candidate, such as a model predicts for some other device.
        """
        super().__init__(candidates, random)
        self._advice = np.array([_slowness(times) for times in advice_us]).reshape(-1, len(candidates)).T
        hints = {**(hints or {}), **{f"advice{at}": column for at, column in enumerate(self._advice.T)}}
        room = np.cumsum([0, *(len(lesson.schedules) for lesson in lessons)])[:-1] < REMEMBERED
        problems = [Lesson(candidates, (), hints), *itertools.compress(lessons, room)]
        blocks = list(_feature_blocks(problems)) or [("size", np.zeros((sum(len(p.schedules) for p in problems), 1)))]
        numbers = np.repeat(np.arange(len(problems)), [len(problem.schedules) for problem in problems])
        self._features = np.column_stack([numbers, *(block for _, block in blocks)])
        groups = np.repeat(np.arange(len(blocks)), [block.shape[1] for _, block in blocks])
        self._process = Relevance(groups, np.array([WEIGHTS[kind] for kind, _ in blocks]))
        self._taught = np.concatenate([[], *(_slowness(np.array(p.latencies, float)) for p in problems[1:])])

    def _choose(self, untried: np.ndarray, count: int) -> np.ndarray:
        if self._advice.size:
            untried = untried[np.argsort(self._advice[untried].mean(1), kind="stable")]
        if len(self._measured) + len(self._taught) < FIRST_DRAWS:
            if self._advice.size:  # each adviser's favourite, in turn
                turns = self._advice[untried].argsort(0, kind="stable")[:count]
                return untried[pd.unique(np.roll(turns, -int((~self._untried).sum()), 1).ravel())[:count]]
            return untried[:count]
        # Threads would gain nothing at this size, and would still be spinning when the next timing starts.
        with threadpool_limits(1, "blas"):
            pool, posterior = self._posterior(untried)
            return pool[posterior.most_promising(count, OPTIMISM)]

    def _posterior(self, untried: np.ndarray) -> tuple[np.ndarray, Posterior]:
        tried, latencies = self._remembered()
        rows = np.concatenate([tried, np.arange(len(self._candidates), len(self._features))])
        values = np.concatenate([_slowness(latencies), self._taught])
        if len(untried) > POOL and len(tried):
            best = self._process.scaled(self._features[tried[:3]])
            near = np.argsort(squared_distances(self._process.scaled(self._features[untried]), best).min(1))
            untried = np.union1d(untried[near[: POOL // 2]], untried[: POOL // 2])
        pool, seen = untried[:POOL], len(self._measured) + len(self._taught)
        expected = self._expected(tried, values[: len(tried)])
        values[: len(tried)] -= expected[tried]
        posterior = self._process.posterior(self._features[rows], values, self._features[pool], seen)
        posterior.mean += expected[pool]
        return pool, posterior

    def _expected(self, tried: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The blend of the advice that fits the measurements, drawn toward the plain mean."""
        if not self._advice.size:
            return np.zeros(len(self._candidates))
        count, seen = self._advice.shape[1], self._advice[tried] - self._advice[tried].mean(0)
        shares = np.linalg.solve(seen.T @ seen + ADVICE_PRIOR * np.eye(count), seen.T @ values + ADVICE_PRIOR / count)
        return self._advice @ shares.clip(0)


def _slowness(latencies: np.ndarray) -> np.ndarray:
    """Speed, negated, so that how slow the slow programs are hardly counts. A failure has no speed."""
    return -(np.nan_to_num(np.fmin.reduce(latencies, initial=np.inf) / latencies) ** SHARPNESS)


def _feature_blocks(problems: Sequence[Lesson]) -> Iterator[tuple[str, np.ndarray]]:
    schedules = [schedule for problem in problems for schedule in problem.schedules]
    table = pd.DataFrame([dict(schedule.knobs) for schedule in schedules])
    sizes = {}
    for name, column in [*table.items(), ("", pd.Series([schedule.family for schedule in schedules]))]:
        codes, levels = pd.factorize(column, use_na_sentinel=False)
        numeric = column.dtype.kind in "iuf"
        if numeric and len(levels) > 1:
            values = column.fillna(0).to_numpy(float)
            yield "size", _standard(np.sign(values) * np.log2(np.abs(values) + (np.abs(values).min() < 1)))
            yield from (("power", _standard(flag)) for flag in [np.frexp(values)[0] <= 0.5] if flag.std())
            if values.min() >= 1 and len(levels) > 2:
                sizes[name] = values
        if len(levels) > (2 if numeric else 1) and (len(levels) <= MOST_LEVELS or not numeric):
            yield "level", (codes[:, None] % (8 * MOST_LEVELS) == np.arange(min(len(levels), 8 * MOST_LEVELS))) * 1.0
    # Threads in a block, or values in a tile, are products of two knobs.
    for a, b in itertools.combinations(list(sizes.values())[:MOST_PAIRED], 2):
        if (product := np.log2(a * b)).std() > 1e-6:
            yield "pair", _standard(product)
    for name in problems[0].hints:
        hint = np.concatenate([problem.hints.get(name, np.zeros(len(problem.schedules))) for problem in problems])
        if hint.std() > 1e-6:
            yield "hint", _standard(hint)


def _standard(column: np.ndarray) -> np.ndarray:
    return ((column - column.mean()) / (column.std() + 1e-12) / np.sqrt(2))[:, None]
