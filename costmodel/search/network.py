"""A schedule for each of a network's tasks, as torch.compile needs them."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cache, cached_property, partial

from collectors.program import Source
from costmodel.backends.registry import backend_of
from costmodel.kernels.schedule import Schedule
from costmodel.models.registry import ModelLike
from costmodel.programs import catalog
from costmodel.search.budget import Budget
from costmodel.search.config import SearchConfig
from costmodel.search.database import Key, TuningDatabase
from costmodel.search.in_process import InProcessRunner
from costmodel.search.loop import TaskSearch, choose_winner, run_search
from costmodel.search.ranking import Ranking, default_models, model_id, rank_quickly
from costmodel.search.runners import open_runner
from costmodel.search.strategies.ranked import RankedSearch
from costmodel.search.tuner import Tuner
from costmodel.tasks.operators import Operator

# Shares of the network's predicted time.
MIN_SHARE_FOR_A_BINARY = 0.01  # to save less, a task makes do with a binary that is built anyway
MIN_SHARE_FOR_TIMING = 0.005
TIMED_SCHEDULES = 8  # of a task
METHOD_KNOBS = ("tile", "swap", "column_threads")  # with the family, they decide how a kernel uses memory
MAX_RIVAL_SLOWDOWN = 1.5  # as predicted

Counts = Mapping[Operator, int]  # how often the network runs each task
Layouts = Mapping[Operator, Hashable]  # as `catalog.packed_layout` gives them


class NetworkScheduler:
    """Takes each task's schedule from the first of these that has one.

    1. The winner of a search, whatever that search's settings were. With `trials`, one is run now if need be.
    2. What an earlier compilation chose.
    3. The cost model's ranking, whose first few are timed if that is asked for.
    """

    def __init__(
        self, runner: InProcessRunner, model: ModelLike | None = None, trials: int = 0, winograd: bool = True
    ) -> None:
        self._runner = runner
        self._device = runner.device
        self._model = model
        self._trials = trials
        self._winograd = winograd
        self._database = TuningDatabase()
        self._chosen: dict[Operator, Schedule] = {}
        self._layouts: Layouts = {}
        self._sources: set[Source] = set()  # of the schedules that have been chosen

    def choose(
        self, counts: Counts, timed: bool, layouts: Layouts | None = None, searched: bool = True
    ) -> dict[Operator, Schedule]:
        """A task that an earlier call has seen keeps its schedule.

        A task in `layouts` gets a schedule that packs its frozen operands in that layout, unless it has none or a
        search has found a winner. One that does not pack would keep a merged or folded weight beside the panels.
        """
        self._layouts = layouts or {}
        if self._trials and searched:
            self._search(self._undecided(counts))
        for task in self._undecided(counts):
            if schedule := self._stored_schedule(task, timed):
                self._take(task, schedule)
        undecided = self._undecided(counts)
        self._choose_by_model(undecided, timed)
        for task in undecided:
            self._database.add_choice(self._choice_key(task, timed, self._layouts.get(task)), self._chosen[task])
        return {task: self._chosen[task] for task in counts}

    def _undecided(self, counts: Counts) -> Counts:
        return {task: count for task, count in counts.items() if task not in self._chosen}

    def _take(self, task: Operator, schedule: Schedule) -> None:
        self._chosen[task] = schedule
        self._sources |= self._sources_of(task, schedule)

    def _search(self, counts: Counts) -> None:
        """Runs a full search in a worker, unless every task has a winner and their searches were as long."""
        budget = self._trials * len(counts)
        winners = [self._database.find_winners(task, self._device) for task in counts]
        if all(winners) and sum(max(winner.trials for winner in found) for found in winners) >= budget:
            return
        with open_runner(backend_of(self._device).target_name(self._runner.target)) as runner:
            config = SearchConfig(model=self._model, winograd=self._winograd)
            outcomes = Tuner(Budget(budget), config).search(counts, runner)
        for task, outcome in zip(counts, outcomes.values(), strict=True):
            # Another search may have found a faster one.
            self._take(task, self._first_legal(task, self._winners(task)) or outcome.record.winner.schedule)

    def _stored_schedule(self, task: Operator, timed: bool) -> Schedule | None:
        stored = self._winners(task)
        for layout in dict.fromkeys([None, self._layouts.get(task)]):
            choice = self._database.find_choice(self._choice_key(task, timed, layout))
            if not choice or not self._first_legal(task, [choice]):
                continue
            # A choice stored under the wanted layout lacks that layout only if no schedule has it.
            if layout or self._has_wanted_layout(task, choice):
                stored.append(choice)
        return self._first_legal(task, stored)

    def _has_wanted_layout(self, task: Operator, schedule: Schedule) -> bool:
        return task not in self._layouts or catalog.packed_layout(task, schedule) == self._layouts[task]

    def _candidates(self, task: Operator) -> list[Schedule]:
        space = catalog.space(task, self._device, self._winograd)
        if task not in self._layouts:
            return space
        suits = cache(partial(self._has_wanted_layout, task))
        return [schedule for schedule in space if suits(catalog.kernel_of(schedule))] or space

    def _winners(self, task: Operator) -> list[Schedule]:
        return [winner.trial.schedule for winner in self._database.find_winners(task, self._device)]

    def _first_legal(self, task: Operator, schedules: Sequence[Schedule]) -> Schedule | None:
        """A stored schedule will run in this process unchecked, so it must be one that the task's space offers."""
        if not schedules:
            return None
        space = set(catalog.space(task, self._device, self._winograd))
        for schedule in schedules:
            if schedule in space or (schedule.fixed and any(other.with_fixed_sizes() == schedule for other in space)):
                return schedule
        return None

    def _choose_by_model(self, counts: Counts, timed: bool) -> None:
        rankings = {task: rank_quickly(task, self._device, self._model, self._candidates(task)) for task in counts}
        times_us = {task: counts[task] * rankings[task].predicted_us[0] for task in counts}
        total_us = sum(times_us.values())
        for task in sorted(counts, key=lambda task: -times_us[task]):
            slack_us = MIN_SHARE_FOR_A_BINARY * total_us / counts[task]
            self._take(task, self._cheapest_to_build(task, rankings[task], slack_us))
        if not timed:
            return
        rivals = {
            task: self._rivals(task, rankings[task])
            for task in counts
            if times_us[task] >= MIN_SHARE_FOR_TIMING * total_us
        }
        # Everything is compiled together, and before anything is timed.
        pairs = [(task, schedule) for task, schedules in rivals.items() for schedule in schedules]
        self._runner.build([*self._chosen.items(), *pairs])
        for task, schedules in rivals.items():
            self._take(task, self._fastest(task, schedules))

    def _rivals(self, task: Operator, ranking: Ranking) -> list[Schedule]:
        """The model's first few, and the best of each other method, since it errs most between methods."""
        near_count = int((ranking.predicted_us <= MAX_RIVAL_SLOWDOWN * ranking.predicted_us[0]).sum())
        best_of_method: dict[Hashable, Schedule] = {}
        for schedule in ranking.schedules[:near_count]:
            best_of_method.setdefault((schedule.family, *map(schedule.get, METHOD_KNOBS)), schedule)
        first = ranking.schedules[: TIMED_SCHEDULES - 1]
        return list(dict.fromkeys([self._chosen[task], *first, *best_of_method.values()]))

    def _cheapest_to_build(self, task: Operator, ranking: Ranking, slack_us: float) -> Schedule:
        """The best schedule within the slack that needs no new binary, or else the best of all."""
        near_count = int((ranking.predicted_us <= ranking.predicted_us[0] + slack_us).sum())
        best_of_kernel: dict[Schedule, Schedule] = {}
        for schedule in ranking.schedules[:near_count]:
            best_of_kernel.setdefault(catalog.kernel_of(schedule), schedule)
        for schedule in list(best_of_kernel.values())[:TIMED_SCHEDULES]:
            if self._sources_of(task, schedule) <= self._sources:
                return schedule
        return ranking.schedules[0]

    def _fastest(self, task: Operator, schedules: list[Schedule]) -> Schedule:
        search = TaskSearch(task, RankedSearch.in_order(schedules), batch_size=lambda _: len(schedules))
        run_search([search], self._runner, Budget(len(schedules)))
        return choose_winner(task, search.history, self._runner).schedule

    def _sources_of(self, task: Operator, schedule: Schedule) -> set[Source]:
        return set(catalog.program(task, schedule, self._device).sources)

    def _choice_key(self, task: Operator, timed: bool, layout: Hashable) -> Key:
        key = [task.name, task.dtype, self._device.name, self._model_ids, timed, catalog.VERSIONS]
        if not self._winograd:
            key.append("without winograd")
        if layout:
            key.append(repr(layout))
        return key

    @cached_property
    def _model_ids(self) -> str:
        models = default_models(self._device) if self._model is None else [self._model]
        return "+".join(model_id(model, self._device) for model in models)
