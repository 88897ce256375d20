"""Evolutionary search, which never needs the whole space."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from costmodel.kernels.schedule import Schedule
from costmodel.search.space import SearchSpace
from costmodel.search.strategies.interface import BLIND_GAIN, REMEMBERED, Latencies, Strategy

PARENTS, CHILDREN, NEWCOMERS = 8, 768, 128
GENERATIONS = 3  # that a cost model breeds before anything is measured
CROSSOVER, STEP = 0.3, 0.6  # the chance of a second parent, and that a mutation goes to a neighbouring value


class Evolution:
    """Breeds from the fastest programs so far. `among` makes the strategy that chooses which children to measure."""

    def __init__(
        self,
        space: SearchSpace,
        among: Callable[[Sequence[Schedule]], Strategy],
        random: np.random.Generator,
        predict: Callable[[Sequence[Schedule]], np.ndarray] | None = None,
    ) -> None:
        self._space, self._values, self._among, self._random = space, space.values(), among, random
        self._predict = predict
        self._measured: dict[Schedule, float | None] = {}
        self._given: set[Schedule] = set()

    def tell(self, schedules: Sequence[Schedule], latencies_us: Latencies) -> None:
        self._measured.update(zip(schedules, latencies_us, strict=True))
        self._given.update(schedules)

    def expected_gain(self) -> float:
        return BLIND_GAIN / (1 + len(self._measured))

    def ask(self, count: int) -> list[Schedule]:
        ranked = sorted(self._measured, key=lambda schedule: self._measured[schedule] or np.inf)[: 2 * REMEMBERED]
        untried = [schedule for schedule in self._space.candidates if schedule not in self._given]
        pool = [untried[at] for at in self._random.permutation(len(untried))[: NEWCOMERS + count]]
        pool += self._children([schedule for schedule in ranked[:PARENTS] if self._measured[schedule]])
        for _ in range(0 if ranked or not pool else GENERATIONS):
            if self._predict:
                pool = list(dict.fromkeys(pool))
                pool += self._children([pool[at] for at in np.argsort(self._predict(pool))[:PARENTS]])
        if not pool:
            return []
        strategy = self._among(list(dict.fromkeys(ranked + pool)))
        strategy.tell(ranked, [self._measured[schedule] for schedule in ranked])
        picks = strategy.ask(count)
        self._given.update(picks)
        return picks

    def _children(self, parents: Sequence[Schedule]) -> list[Schedule]:
        random, children = self._random, []
        for first, second in (random.geometric(0.35, (CHILDREN, 2)) - 1) % len(parents) if parents else ():
            parent, other = parents[first], parents[second]
            knobs, values = dict(parent.knobs), self._values[parent.family]
            if other.form == parent.form and random.random() < CROSSOVER:
                knobs |= {name: value for name, value in other.knobs if random.random() < 0.5}
            for at in random.permutation(len(knobs))[: random.geometric(0.5)]:
                name = parent.knobs[at][0]
                near = values[name].index(knobs[name]) + (1 if random.random() < 0.5 else -1)
                place = near if random.random() < STEP else int(random.integers(len(values[name])))
                knobs[name] = values[name][min(max(place, 0), len(values[name]) - 1)]
            children.append(replace(parent, knobs=tuple(knobs.items())))
        return [child for child in dict.fromkeys(children) if child not in self._given and self._space.allows(child)]
