"""Evolutionary search, which never needs the whole space."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from costmodel.kernels.schedule import Knob, Schedule
from costmodel.search.space import SearchSpace
from costmodel.search.strategies.interface import MAX_OBSERVATIONS, Latencies, SearchStrategy, diminishing_gain

PARENTS = 8
CHILDREN = 768  # of one generation, before those that are illegal or known are dropped
NEWCOMERS = 128  # random candidates that join each generation
PREDICTED_GENERATIONS = 3  # that a cost model breeds before anything is measured

# Probabilities.
BEST_PARENT = 0.35  # that the best parent is drawn; if it is not, the next has the same chance
CROSSOVER = 0.3  # that a child has a second parent
LAST_MUTATION = 0.5  # that no further knob mutates
NEIGHBOURING_VALUE = 0.6  # that a mutation takes the next value up or down, and not any


class EvolutionarySearch:
    """Breeds from the fastest programs so far.

    `strategy_among` makes the strategy that chooses which of a generation to measure. `predict` is a cost model's, and
    breeds the first generations, when nothing has been measured.
    """

    def __init__(
        self,
        space: SearchSpace,
        strategy_among: Callable[[Sequence[Schedule]], SearchStrategy],
        random: np.random.Generator,
        predict: Callable[[Sequence[Schedule]], np.ndarray] | None = None,
    ) -> None:
        self._space = space
        self._values = space.values()
        self._strategy_among = strategy_among
        self._random = random
        self._predict = predict
        self._measured_us: dict[Schedule, float | None] = {}
        self._given: set[Schedule] = set()

    def ask(self, count: int) -> list[Schedule]:
        measured = sorted(self._measured_us, key=lambda schedule: self._measured_us[schedule] or np.inf)
        measured = measured[: 2 * MAX_OBSERVATIONS]
        generation = self._generation(measured, count)
        if not generation:
            return []
        strategy = self._strategy_among(list(dict.fromkeys(measured + generation)))
        strategy.tell(measured, [self._measured_us[schedule] for schedule in measured])
        picks = strategy.ask(count)
        self._given.update(picks)
        return picks

    def tell(self, schedules: Sequence[Schedule], latencies_us: Latencies) -> None:
        self._measured_us.update(zip(schedules, latencies_us, strict=True))
        self._given.update(schedules)

    def expected_gain(self) -> float:
        return diminishing_gain(len(self._measured_us))

    def _generation(self, fastest_first: Sequence[Schedule], count: int) -> list[Schedule]:
        untried = [schedule for schedule in self._space.candidates if schedule not in self._given]
        generation = [untried[index] for index in self._random.permutation(len(untried))[: NEWCOMERS + count]]
        generation += self._children([parent for parent in fastest_first[:PARENTS] if self._measured_us[parent]])
        if self._predict and generation and not fastest_first:
            for _ in range(PREDICTED_GENERATIONS):
                generation = list(dict.fromkeys(generation))
                favourites = np.argsort(self._predict(generation))[:PARENTS]
                generation += self._children([generation[index] for index in favourites])
        return generation

    def _children(self, parents: Sequence[Schedule]) -> list[Schedule]:
        """The new and legal ones. The parents come best first."""
        if not parents:
            return []
        couples = (self._random.geometric(BEST_PARENT, (CHILDREN, 2)) - 1) % len(parents)
        children = dict.fromkeys(self._child(parents[first], parents[second]) for first, second in couples)
        return [child for child in children if child not in self._given and self._space.allows(child)]

    def _child(self, parent: Schedule, other: Schedule) -> Schedule:
        random = self._random
        knobs = dict(parent.knobs)
        if other.form == parent.form and random.random() < CROSSOVER:
            knobs |= {name: value for name, value in other.knobs if random.random() < 0.5}
        for index in random.permutation(len(knobs))[: random.geometric(LAST_MUTATION)]:
            name, _ = parent.knobs[index]
            knobs[name] = self._mutated(knobs[name], self._values[parent.family][name])
        return replace(parent, knobs=tuple(knobs.items()))

    def _mutated(self, value: Knob, values: Sequence[Knob]) -> Knob:
        step = 1 if self._random.random() < 0.5 else -1
        if self._random.random() < NEIGHBOURING_VALUE:
            return values[min(max(values.index(value) + step, 0), len(values) - 1)]
        return values[int(self._random.integers(len(values)))]
